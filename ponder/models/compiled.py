"""The model of a `CompiledEnv`: a state is a row of an array."""

import contextlib
import functools
import math
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import gin
import numpy as np
from numpy.typing import NDArray

from ponder._jit import accessor, inlined, kernel
from ponder.data.actions import Actions, ContinuousActions
from ponder.data.requests import Coroutine, returning
from ponder.envs.compiled import CompiledEnv, dynamics_of, runs_compiled
from ponder.envs.imagination import Imagination
from ponder.envs.stack import Stack
from ponder.errors import PonderError
from ponder.models.base import (
    OPEN,
    TERMINATED,
    Ints,
    Model,
    Policy,
    Positions,
    Rollouts,
    Seeds,
    env_fault,
)
from ponder.models.keys import hash_row
from ponder.streams import fill_point, legal_action, new_seed


@gin.configurable
class CompiledModel(Model):
    """Steps the dynamics of a `CompiledEnv` without touching the env."""

    def __init__(self, envs: Sequence[Any], actions: Actions) -> None:
        super().__init__(envs, actions)
        if not all(map(runs_compiled, envs)):
            raise PonderError(
                "CompiledModel needs a CompiledEnv that is not wrapped and does not "
                f"override step, and {envs[0]} is not one."
            )
        self.kernels = _kernels_for(envs[0].__class__, actions.is_continuous)
        # What a rollout needs to choose an action: a mask to fill, or a box and a point in it.
        self._choosing: Any = np.empty(actions.n, bool)
        if isinstance(actions, ContinuousActions):
            self._choosing = actions.low, actions.high, actions.blank()
        space = envs[0].observation_space
        self._observation_shape, self._observation_dtype = space.shape, space.dtype
        self._lent: dict[int, tuple[Imagination, Any]] = {}

    @classmethod
    def batch_key(cls, env: Any) -> Any:
        return super().batch_key(env), pickle.dumps(getattr(env, "params", None))

    @contextlib.contextmanager
    def imagine(
        self, seats: Ints, observations: Sequence[Any], steps_left: Sequence[int]
    ) -> Iterator[Positions]:
        envs = [self.envs[seat] for seat in seats.tolist()]
        self.params = envs[0].params
        if any(env.params is not self.params for env in envs):
            self._require_equal_params(envs)
        self.horizons[seats] = [
            left
            if env.max_episode_steps is None
            else max(1, min(left, env.max_episode_steps - env.elapsed_steps))
            for env, left in zip(envs, steps_left, strict=True)
        ]
        states = np.array([env.state for env in envs])
        roots = self.blank(seats, np.zeros_like(seats), states)
        self._check(self.kernels.describe(self.params, roots[2:]), roots)
        try:
            yield roots
        finally:
            while self._lent:
                self._lent.popitem()[1][0].leave()

    def step(
        self,
        seats: Ints,
        depths: Ints,
        states: NDArray[Any],
        actions: Ints,
        seeds: Seeds,
        keyed: bool = False,
    ) -> Coroutine[Positions]:
        reached = self.blank(seats, depths + 1, states.copy())
        fault = self.kernels.step(self.params, actions, seeds.copy(), reached[2:])
        self._check(fault, reached)
        return returning(reached)

    def roll_out(
        self,
        starts: Positions,
        rows: Ints,
        plans: Ints,
        length: int,
        discount: float,
        seeds: Seeds,
        policy: Policy | None = None,
        observe: bool = False,
    ) -> Coroutine[Rollouts]:
        if policy:
            return super().roll_out(starts, rows, plans, length, discount, seeds, policy, observe)
        n = len(rows)
        result = Rollouts(np.zeros(n), np.ones(n), self._blank_observations(n * observe))
        row = self.kernels.roll_out(
            self.params,
            starts.states[rows],
            np.minimum(self.steps_left(starts), length)[rows],
            plans,
            float(discount),
            seeds.copy(),
            self._choosing,
            np.empty(1, np.uint64),
            *result,
        )
        if row >= 0:
            raise env_fault("NaN or an infinite reward", starts.seats[rows[row]])
        return returning(result)

    def lend(self, positions: Positions, row: int, seed: int) -> Any:
        seat = int(positions.seats[row])
        env = self.envs[seat]
        if seat not in self._lent:
            imagination = Imagination(Stack(env))
            self._lent[seat] = imagination, imagination.enter()
        imagination, root = self._lent[seat]
        imagination.load(root, int(positions.depths[row]), seed)
        env.state = positions.states[row]
        return env

    def _require_equal_params(self, envs: Sequence[CompiledEnv]) -> None:
        if len({pickle.dumps(env.params) for env in envs}) > 1:
            raise PonderError(
                "The params of a CompiledEnv are constants, but these changed after the "
                "env was made. Keep what varies between episodes in the state."
            )

    def blank(self, seats: Ints, depths: Ints, states: NDArray[Any]) -> Positions:
        """Allocate positions around `states`, for the kernels to fill."""
        n = len(seats)
        return Positions(
            seats,
            depths,
            states,
            self._blank_observations(n),
            np.empty((n, self.actions.n), bool),
            np.empty(n, np.int64),
            np.zeros(n),
            np.zeros(n, np.int8),
            np.zeros(n, bool),
            np.zeros(n, np.int8),
        )

    def _blank_observations(self, n: int) -> NDArray[Any]:
        return np.zeros((n, *self._observation_shape), self._observation_dtype)

    @staticmethod
    def _check(row: int, positions: Positions) -> None:
        if row >= 0:
            raise env_fault("NaN or an infinite reward", positions.seats[row])


class _Kernels(NamedTuple):
    """Each returns the first row whose numbers are unusable, or -1."""

    describe: Callable[..., int]
    step: Callable[..., int]
    roll_out: Callable[..., int]


@inlined
def _has_nan(values: NDArray[Any]) -> bool:
    found = False
    for index in range(len(values)):
        found |= values[index] != values[index]
    return found


@functools.cache
def _kernels_for(env_class: type[CompiledEnv], continuous: bool) -> _Kernels:
    transition, observe, mask_actions, player_to_move = dynamics_of(env_class)

    @inlined
    def fill_mask(state: NDArray[Any], params: Any, mask: NDArray[np.bool_]) -> None:
        for action in range(len(mask)):
            mask[action] = True
        mask_actions(state, params, mask)

    @accessor
    def next_number(
        state: Any, params: Any, plan: Ints, depth: int, stream: Seeds, mask: Any
    ) -> Any:
        fill_mask(state, params, mask)
        is_planned = depth < len(plan) and mask[plan[depth]]
        action = plan[depth] if is_planned else legal_action(stream, mask)
        return action, action >= 0

    @accessor
    def next_row(state: Any, params: Any, plan: Any, depth: int, stream: Seeds, box: Any) -> Any:
        low, high, point = box
        if depth < len(plan):
            for axis in range(len(point)):
                point[axis] = plan[depth, axis]
        else:
            fill_point(stream, low, high, point)
        return point, True

    next_action = next_row if continuous else next_number

    @kernel
    def describe(params: Any, fields: tuple[Any, ...]) -> int:
        states, observations, masks, keys, rewards, _, _, players = fields
        flat = observations.reshape(len(states), observations.size // len(states))
        for row in range(len(states)):
            observation = flat[row]
            observe(states[row], params, observation)
            fill_mask(states[row], params, masks[row])
            keys[row], players[row] = hash_row(states[row]), player_to_move(states[row], params)
            if _has_nan(observation) or not math.isfinite(rewards[row]):
                return row
        return -1

    @kernel
    def step(params: Any, actions: Ints, seeds: Seeds, fields: tuple[Any, ...]) -> int:
        states, _, _, _, rewards, status, by_chance, _ = fields
        for row in range(len(states)):
            seed = seeds[row]
            stream = seeds[row : row + 1]
            rewards[row], ended = transition(states[row], actions[row], params, stream)
            status[row] = TERMINATED if ended else OPEN
            by_chance[row] = stream[0] != seed
        return describe(params, fields)

    @kernel
    def roll_out(
        params: Any,
        states: NDArray[Any],
        lengths: Ints,
        plans: Ints,
        discount: float,
        seeds: Seeds,
        choosing: Any,
        step_stream: Seeds,
        *result: Any,
    ) -> int:
        returns, weights, observations = result
        for row in range(len(states)):
            state, stream = states[row], seeds[row : row + 1]
            total, weight, player = 0.0, 1.0, player_to_move(state, params)
            for depth in range(lengths[row]):
                action, found = next_action(state, params, plans[row], depth, stream, choosing)
                if not found:
                    break
                step_stream[0] = new_seed(stream)
                reward, ended = transition(state, action, params, step_stream)
                total += weight * reward
                weight *= discount
                if ended:
                    weight = 0.0
                    break
                if player_to_move(state, params) != player:
                    player, weight = 1 - player, -weight
            returns[row], weights[row] = total, weight
            if len(observations):
                observe(state, params, observations[row : row + 1].reshape(-1))
            if _has_nan(state) or not math.isfinite(total):
                return row
        return -1

    return _Kernels(describe, step, roll_out)
