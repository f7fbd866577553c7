"""The agent interface, and the episode loop."""

import inspect
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import Space

from ponder.agents.callbacks import hooks
from ponder.data import nested
from ponder.data.episodes import Episode, Transition, as_reward
from ponder.data.observations import ObservationStacker
from ponder.data.requests import Coroutine
from ponder.data.signatures import NetworkSignature
from ponder.envs.imagination import NO_LIMIT
from ponder.errors import PonderError, require_count

CallbackClasses = Sequence[Callable[[], Any]]


class Agent:
    """Plays episodes. Its methods are generators, which yield requests to a network.

    Args:
        action_space: Read from the env at `reset` if not given.
        seed: Starts `rng`, from which all of the agent's randomness should come.
        callback_classes: Zero-argument factories of `AgentCallback`.
    """

    def __init__(
        self,
        action_space: Space[Any] | None = None,
        seed: int | None = None,
        callback_classes: CallbackClasses = (),
    ) -> None:
        self.env: Any = None
        self._given_action_space = action_space
        self.action_space: Any = action_space
        self.rng = np.random.default_rng(seed)
        self.callbacks = [callback_class() for callback_class in callback_classes]
        for callback in self.callbacks:
            callback.agent = self

    def reseed(self, seed: int) -> None:
        """Restart the agent's random stream."""
        self.rng = np.random.default_rng(seed)

    def network_signature(
        self, observation_space: Space[Any], action_space: Space[Any]
    ) -> NetworkSignature | None:
        """Describe the network that the agent asks, or return None if it asks none."""
        return None

    def for_evaluation(self, search: bool = True) -> "Agent":
        """Return an agent that plays its best, with no exploration.

        It may be this one, changed. Without `search` it acts from the network alone.
        """
        if not search:
            raise PonderError(f"{type(self).__name__} cannot act from a network alone.")
        return self

    def reset(self, env: Any, observation: Any) -> Coroutine[None]:
        """Get ready for an episode in `env`."""
        self.env = env
        given = self._given_action_space
        self.action_space = env.action_space if given is None else given
        yield from ()

    def act(self, observation: Any) -> Coroutine[tuple[Any, dict[str, Any]]]:
        """Return `(action, agent_info)`, leaving the env as it is."""
        raise NotImplementedError(f"{type(self).__name__} does not define act.")

    def solve(
        self,
        env: Any,
        epoch: int | None = None,
        init_state: Any = None,
        time_limit: int | None = None,
    ) -> Coroutine[Episode]:
        """Play one episode, from `init_state` if given, of at most `time_limit` steps."""
        raise NotImplementedError(
            f"{type(self).__name__} does not define solve. OnlineAgent supplies one."
        )


class OnlineAgent(Agent):
    """Plays an episode by calling `act` at each step, so a subclass writes only that.

    Attributes:
        env_seconds: The time spent so far in the real env's `step`.
    """

    env_seconds = 0.0
    _steps_left = NO_LIMIT

    def solve(
        self,
        env: Any,
        epoch: int | None = None,
        init_state: Any = None,
        time_limit: int | None = None,
    ) -> Coroutine[Episode]:
        if time_limit is not None:
            require_count("time_limit", time_limit)
        stacker = ObservationStacker(getattr(env, "observation_space", None))
        observation, _ = env.reset()
        if init_state is not None:
            observation = env.restore_state(init_state)
        observations, steps = [stacker.copy(observation)], []
        yield from self._generator("reset", self.reset(env, observation))
        for hook in hooks(self.callbacks, "on_episode_begin"):
            hook(env, observation, epoch)

        step_hooks = hooks(self.callbacks, "on_real_step")
        self._steps_left, done = time_limit or NO_LIMIT, False
        try:
            while not done:
                decision = yield from self._generator("act", self.act(observation))
                if type(decision) is not tuple or len(decision) != 2:
                    raise PonderError(
                        f"{type(self).__name__}.act must return (action, agent_info), "
                        f"not {decision!r:.200}."
                    )
                action, agent_info = decision
                start = time.perf_counter()
                observation, reward, terminated, truncated, info = env.step(action)
                self.env_seconds += time.perf_counter() - start
                if not math.isfinite(reward := as_reward(reward)):
                    raise PonderError(f"The env returned a NaN or infinite reward: {reward}.")
                self._steps_left -= 1
                done = bool(terminated or truncated or not self._steps_left)
                observations.append(stacker.copy(observation))
                steps.append((action, reward, done, agent_info or {}))
                for hook in step_hooks:
                    hook(agent_info, action, observation, reward, done)
        finally:
            self._steps_left = NO_LIMIT
        for hook in hooks(self.callbacks, "on_episode_end"):
            hook()

        batch = _stack_steps(stacker.stack(observations), steps)
        solved = info.get("solved", info.get("is_success"))
        return Episode(
            batch,
            float(batch.reward.sum()),
            None if solved is None else bool(solved),
            not terminated,
        )

    def _generator(self, name: str, called: Any) -> Coroutine[Any]:
        if not inspect.isgenerator(called):
            raise PonderError(
                f"{type(self).__name__}.{name} must be a generator. If it needs no "
                "network, give it a `yield from ()`."
            )
        return called


def _stack_steps(observations: Any, steps: list[tuple[Any, ...]]) -> Transition:
    actions, rewards, dones, infos = zip(*steps, strict=True)
    if any(info.keys() != infos[0].keys() for info in infos):
        raise PonderError("agent_info must have the same keys at every step.")
    return Transition(
        observation=nested.take(observations, slice(None, -1)),
        action=_stack(actions),
        reward=np.array(rewards),
        done=np.array(dones),
        next_observation=nested.take(observations, np.arange(1, len(steps) + 1)),
        agent_info={key: _stack([info[key] for info in infos]) for key in infos[0]},
    )


def _stack(rows: Sequence[Any]) -> Any:
    return nested.stack(rows) if isinstance(rows[0], dict | tuple) else np.array(rows)
