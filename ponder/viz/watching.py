"""Playing one evaluation episode under a callback that can see it rendered."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium.error import DependencyNotInstalled

from ponder.agents import AgentCallback, OnlineAgent
from ponder.agents.planning import PlanningAgent
from ponder.data import Episode
from ponder.data.observations import object_array
from ponder.envs.model_env import NO_LIMIT
from ponder.envs.rendering import default_render_mode, quiet_pygame
from ponder.errors import PonderError, install_hint
from ponder.runner.evaluation import Evaluator
from ponder.runner.parts import evaluation_seed


def watch_episode(
    evaluator: Evaluator, callback: AgentCallback, seed: int, search: bool
) -> Episode:
    """Play the episode that an evaluation with this seed begins with."""
    agent = evaluator.make_agent(search)
    if not isinstance(agent, OnlineAgent):
        raise PonderError(f"Only an OnlineAgent can be recorded, not {type(agent).__name__}.")
    callback.agent = agent
    agent.callbacks.append(callback)
    with evaluator.stepper(
        lambda: renderable(evaluator.make_env), lambda: agent, 1, evaluation_seed(seed)
    ) as stepper:
        return stepper.run_episode_batch(None, time_limit=evaluator.time_limit)[0]


@quiet_pygame()
def render(env: Any) -> Any:
    """Return the env's picture or text, or None if it draws neither."""
    try:
        return env.render() if hasattr(env, "render") else None
    except NotImplementedError:
        return None
    except DependencyNotInstalled:
        raise PonderError(f"This env draws with pygame. {install_hint('render')}") from None


@contextlib.contextmanager
def visiting(agent: PlanningAgent, states: Sequence[Any], observation: Any) -> Iterator[Any]:
    """Give an iterator that puts the agent's env in each imagined state in turn.

    It is empty for a learned model, and for a simulator whose picture a restore does not
    bring back.
    """
    assert agent._group is not None
    model, indices = agent._group.search.model, np.array([agent._env_index])
    stack = getattr(agent.env, "stack", None)
    if agent._is_learned or (stack and not stack.snapshots[-1].restores_picture):
        states = []
    with model.imagine(indices, [observation], [NO_LIMIT]) as root:
        yield (model.lend(root._replace(states=object_array([state])), 0, 0) for state in states)


@quiet_pygame()
def renderable(make_env: Callable[..., Any], modes: Sequence[str] = ("rgb_array", "ansi")) -> Any:
    """Make an env in the first of these render modes that it has, if any."""
    with contextlib.closing(make_env()) as plain:
        offered = getattr(plain, "metadata", {}).get("render_modes", ())
    for mode in modes:
        if mode in offered:
            with contextlib.suppress(TypeError):  # Its factory takes no render_mode.
                return make_env(render_mode=mode)
            default_render_mode(env := make_env(), mode)
            return env
    return make_env()
