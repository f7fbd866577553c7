"""Hooks for watching an agent at work."""

from collections.abc import Callable, Sequence
from typing import Any


class AgentCallback:
    """Override the hooks that you need. The others cost nothing.

    Attributes:
        agent: The agent being watched, which sets this once the callback is made.
    """

    agent: Any = None

    def on_episode_begin(self, env: Any, observation: Any, epoch: int | None) -> None:
        """Called in `solve`, after the env and the agent are reset."""

    def on_episode_end(self) -> None:
        """Called in `solve`, after the last step."""

    def on_real_step(
        self, agent_info: dict[str, Any], action: Any, observation: Any, reward: float, done: bool
    ) -> None:
        """Called in `solve` after each step, with the observation that it gave."""

    def on_pass_begin(self) -> None:
        """Called before each pass of a search."""

    def on_pass_end(self) -> None:
        """Called after each pass of a search."""

    def on_model_step(self, action: Any, observation: Any, reward: float, done: bool) -> None:
        """Called after each imagined step, those of rollouts included."""


def hooks(callbacks: Sequence[Any], name: str) -> list[Callable[..., None]]:
    """List the callbacks' methods of that name that do something."""
    unused = getattr(AgentCallback, name)
    return [
        getattr(callback, name)
        for callback in callbacks
        if getattr(type(callback), name, unused) is not unused
    ]
