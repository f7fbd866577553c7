"""The agent interface, and the episode loop."""

import collections
import copy
import inspect
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import Space

from ponder.agents.callbacks import hooks
from ponder.data import nested
from ponder.data.episodes import Episode, Transition, as_reward, sides
from ponder.data.observations import ObservationStacker
from ponder.data.requests import Coroutine
from ponder.data.signatures import NetworkSignature
from ponder.envs.layers import keeps_observations, layers_of, turn_reader
from ponder.envs.model_env import NO_LIMIT, checked_step, reset_env
from ponder.errors import PonderError, require_callables, require_count

CallbackClasses = Sequence[Callable[[], Any]]
_CONTAINERS = (list, dict, tuple, set, bytearray, collections.deque)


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
        require_callables("callback_classes", callback_classes)
        self.env: Any = None
        self._given_action_space = action_space
        self.action_space: Any = action_space
        self.rng = _generator_from(seed)
        self.callbacks = [callback_class() for callback_class in callback_classes]
        for callback in self.callbacks:
            callback.agent = self

    def reseed(self, seed: int) -> None:
        """Restart the agent's random stream."""
        self.rng = _generator_from(seed)

    def network_signature(
        self, observation_space: Space[Any], action_space: Space[Any]
    ) -> NetworkSignature | None:
        """Describe the network that the agent asks, or return None if it asks none."""
        return None

    def model_network_signature(
        self, observation_space: Space[Any], action_space: Space[Any]
    ) -> Any:
        """Describe the network that answers its `MODEL_PREDICTION` requests, if it makes any."""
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
        if not hasattr(self, "callbacks"):
            raise PonderError(f"{type(self).__name__}.__init__ must call super().__init__().")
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
    _env_seed: int | None = None  # From a stepper, for the next episode's reset.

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
        observation = self._reset_env(env)
        if init_state is not None:
            observation = _restore(env, init_state)
        observations, steps = [stacker.copy(observation)], []
        yield from self._generator("reset", self.reset(env, observation))
        for hook in hooks(self.callbacks, "on_episode_begin"):
            hook(env, _copy(observation), epoch)

        step_hooks = hooks(self.callbacks, "on_real_step")
        to_play = turn_reader(env)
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
                # Copied first: a step may change its action, and buffers that these refer to.
                action, kept_info = _copy(action), _copy_info(agent_info or {})
                shown_infos = [agent_info and _copy_info(agent_info) for _ in step_hooks]
                mover, start = to_play and to_play(), time.perf_counter()
                observation, reward, terminated, truncated, info = checked_step(env, _copy(action))
                self.env_seconds += time.perf_counter() - start
                if not math.isfinite(reward := as_reward(reward)):
                    raise PonderError(f"The env returned a NaN or infinite reward: {reward}.")
                self._steps_left -= 1
                done = bool(terminated or truncated or not self._steps_left)
                observations.append(stacker.copy(observation))
                if to_play:
                    kept_info["to_play"] = mover
                    kept_info["next_to_play"] = mover if terminated else to_play()
                steps.append((action, reward, done, kept_info))
                for hook in step_hooks:
                    hook(shown_infos.pop(), _copy(action), _copy(observation), reward, done)
        finally:
            self._steps_left = NO_LIMIT
        batch = _stack_steps(stacker.stack(observations), steps)
        episode = finished_episode(batch, info, terminated)  # Before a callback can change info.
        for hook in hooks(self.callbacks, "on_episode_end"):
            hook()
        return episode

    def _reset_env(self, env: Any) -> Any:
        seed, self._env_seed = self._env_seed, None
        return reset_env(env, seed)

    def _generator(self, name: str, called: Any) -> Coroutine[Any]:
        if not inspect.isgenerator(called):
            raise PonderError(
                f"{type(self).__name__}.{name} must be a generator. If it needs no "
                "network, give it a `yield from ()`."
            )
        return called


def finished_episode(batch: Transition, last_info: dict[str, Any], terminated: bool) -> Episode:
    """Sum up an episode from its steps and how the last of them ended."""
    solved = last_info.get("solved", last_info.get("is_success"))
    return_ = float((batch.reward * sides(batch)[0]).sum())
    return Episode(batch, return_, None if solved is None else bool(solved), not terminated)


def _restore(env: Any, state: Any) -> Any:
    for layer in layers_of(env):
        if hasattr(layer, "restore_state"):
            return layer.restore_state(state)
        if not keeps_observations(layer):
            break
    raise PonderError("init_state needs an env with restore_state: see ponder.envs.cloneable.")


def _generator_from(seed: Any) -> np.random.Generator:
    try:
        return np.random.default_rng(seed)
    except (TypeError, ValueError):
        raise PonderError(f"seed must be an integer of at least 0, not {seed!r:.80}.") from None


def _copy_info(agent_info: dict[str, Any]) -> dict[str, Any]:
    return {key: _copy(value) for key, value in agent_info.items()}


def _copy(value: Any) -> Any:
    """Keep a value safe from later changes by the agent, the env or a callback."""
    if isinstance(value, np.ndarray):
        return value.copy()
    return copy.deepcopy(value) if isinstance(value, _CONTAINERS) else value


def _stack_steps(observations: Any, steps: list[tuple[Any, ...]]) -> Transition:
    actions, rewards, dones, infos = zip(*steps, strict=True)
    if any(info.keys() != infos[0].keys() for info in infos):
        raise PonderError("agent_info must have the same keys at every step.")
    for batch in nested.leaves(observations):
        if batch.dtype.kind == "f" and np.isnan(batch).any():
            raise PonderError("The env returned NaN in an observation.")
    return Transition(
        observation=nested.take(observations, slice(None, -1)),
        action=_stack("action", actions),
        reward=np.array(rewards),
        done=np.array(dones),
        next_observation=nested.take(observations, np.arange(1, len(steps) + 1)),
        agent_info={
            key: _stack(f"agent_info[{key!r}]", [i[key] for i in infos]) for key in infos[0]
        },
    )


def _stack(name: str, rows: Sequence[Any]) -> Any:
    try:
        return nested.stack(rows) if isinstance(rows[0], dict | tuple) else np.array(rows)
    except ValueError:
        raise PonderError(f"{name} must have the same shape at every step.") from None
