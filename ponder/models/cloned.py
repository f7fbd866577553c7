"""The model of any Python env: a state is a snapshot of it."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import gin
import numpy as np
from numpy.typing import NDArray

from ponder.data import nested
from ponder.data.actions import Actions
from ponder.data.episodes import as_reward
from ponder.data.observations import ObservationStacker, object_array, without_info
from ponder.data.requests import Coroutine, returning
from ponder.envs.cloning import Cloneable, plannable
from ponder.envs.cloning.imagination import Imagination
from ponder.envs.cloning.snapshots.registry import has_own_methods
from ponder.envs.cloning.stack import Stack
from ponder.envs.layers import keeps_observations, layers_of, turn_reader
from ponder.envs.masks import MaskReader
from ponder.envs.model_env import is_old_step, old_step_error
from ponder.errors import PonderError, blame
from ponder.models.base import (
    OPEN,
    TERMINATED,
    TRUNCATED,
    Floats,
    Ints,
    Model,
    Policy,
    Positions,
    Rollouts,
    Seeds,
    env_fault,
)
from ponder.streams import legal_action, new_seed


class _Seat:
    """One env, and where its root observation and its masks come from."""

    def __init__(self, env: Any, actions: Actions) -> None:
        self.env = plannable(env)
        wrapped = isinstance(self.env, Cloneable)
        self.mind = Imagination(self.env.stack if wrapped else Stack(env))
        self.masks = MaskReader(layers := layers_of(env), actions)
        self.to_play = turn_reader(env)
        # The layer that knows the real observation, unless a wrapper outside it changes that.
        source = next(
            layer
            for layer in layers
            if isinstance(layer, Cloneable)
            or has_own_methods(layer)
            or not keeps_observations(layer)
        )
        self._source = source if isinstance(source, Cloneable) or has_own_methods(source) else None
        self._sees_real_masks = self.masks.witness in (None, env) or self.masks.hook

    def root(self, state: Any, given_observation: Any) -> tuple[Any, Any]:
        """Return the real state's observation and mask."""
        observation = None
        if isinstance(self._source, Cloneable):
            observation = self._source.latest[0]
        elif self._source is not None and (observation := self.mind.observe(state)) is None:
            raise PonderError(
                f"{type(self._source).__name__}.restore_state returned None. It must "
                "return the state's observation, and the env must have been reset."
            )
        if observation is None:
            observation = without_info(given_observation, self.env.observation_space)
        self._root_mask = self.masks.current(observation)
        return observation, self._root_mask

    def mask(self, observation: Any, info: dict[str, Any]) -> NDArray[np.bool_] | None:
        """Return the legal actions after a step that gave these, or None for all."""
        mask = self.masks.read(observation, info.get("action_mask"))
        if mask is not None and self._root_mask is None and not self._sees_real_masks:
            raise PonderError(
                'A wrapper outside cloneable adds info["action_mask"], where the real '
                "state's mask cannot be seen. Apply cloneable last, or use make(wrappers=...)."
            )
        return mask


@gin.configurable
class ClonedModel(Model):
    """Plans in the env itself: restore a snapshot, step, and take another."""

    def __init__(self, envs: Sequence[Any], actions: Actions) -> None:
        super().__init__(envs, actions)
        self._seats = []
        for seat, env in enumerate(envs):
            try:
                self._seats.append(_Seat(env, actions))
            except Exception as error:
                blame(error, seat)
                raise
        self._stacker = ObservationStacker(self.observation_space)
        self._all_legal = np.ones(actions.n, bool)

    @contextlib.contextmanager
    def imagine(
        self, seats: Ints, observations: Sequence[Any], steps_left: Sequence[int]
    ) -> Iterator[Positions]:
        with contextlib.ExitStack() as exits:
            rows = []
            for index, given, left in zip(seats.tolist(), observations, steps_left, strict=True):
                seat = self._seats[index]
                try:
                    if isinstance(seat.env, Cloneable):
                        seat.env.prove()
                    state = seat.mind.enter()
                    exits.callback(self._leave, index)
                    observation, mask = seat.root(state, given)
                    key = seat.mind.key(state)
                    player = seat.to_play() if seat.to_play else 0
                except Exception as error:
                    blame(error, index)
                    raise
                self.horizons[index] = max(1, min(left, seat.mind.steps_left))
                observation = self._stacker.copy(observation)
                rows.append((state, observation, mask, key, 0.0, OPEN, False, player))
            yield self._positions(seats, np.zeros_like(seats), rows)

    def step(
        self,
        seats: Ints,
        depths: Ints,
        states: NDArray[Any],
        actions: Ints,
        seeds: Seeds,
        keyed: bool = False,
    ) -> Coroutine[Positions]:
        rows = []
        decode, keep = self.actions.decode, self._stacker.copy
        jobs = seats.tolist(), depths.tolist(), states, actions.tolist(), seeds.tolist()
        try:
            for index, depth, state, action, seed in zip(*jobs, strict=True):
                seat = self._seats[index]
                mind = seat.mind
                mind.load(state, depth, seed)
                observation, reward, ended, cut, info = mind.head.step(decode(action))
                drew = bool(mind.draws.used)
                if ended:
                    status, mask = TERMINATED, None
                else:
                    on_time = not cut or depth + 1 >= mind.steps_left
                    status, mask = OPEN if on_time else TRUNCATED, seat.mask(observation, info)
                observation = keep(observation)
                state = mind.save()
                key = mind.key(state) if keyed or drew else 0
                player = seat.to_play() if seat.to_play and not ended else 0
                rows.append((state, observation, mask, key, reward, status, drew, player))
        except Exception as error:
            _raise_in_seat(error, index)
        return returning(self._positions(seats, depths + 1, rows))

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
        lengths = np.minimum(self.steps_left(starts), length).tolist()
        results = []
        for row, plan, seed in zip(rows.tolist(), plans, seeds, strict=True):
            try:
                total, weight, last = self._play(
                    starts, row, plan.tolist(), lengths[row], discount, np.array([seed])
                )
                results.append((total, weight, self._stacker.copy(last) if observe else 0))
            except Exception as error:
                _raise_in_seat(error, starts.seats[row])
        returns, weights, observations = zip(*results, strict=True)
        batch = self._stacker.stack(observations) if observe else None
        result = Rollouts(np.array(returns), np.array(weights), batch)
        _check(starts.seats[rows], result.returns, result.observations)
        return returning(result)

    def lend(self, positions: Positions, row: int, seed: int) -> Any:
        seat = self._seats[positions.seats[row]]
        seat.mind.load(positions.states[row], int(positions.depths[row]), seed)
        if isinstance(seat.env, Cloneable):
            observation = nested.take(positions.observations, row)
            seat.env.latest = observation, self.actions.as_joint(positions.masks[row])
        return seat.env

    def _leave(self, seat: int) -> None:
        try:
            self._seats[seat].mind.leave()
        except Exception as error:
            blame(error, seat)
            raise

    def _play(
        self,
        starts: Positions,
        row: int,
        plan: list[Any],
        length: int,
        discount: float,
        stream: Seeds,
    ) -> tuple[float, float, Any]:
        """Play one rollout straight through, with no snapshots on the way."""
        seat = self._seats[starts.seats[row]]
        mind = seat.mind
        observation = nested.take(starts.observations, row)
        mask: Any = starts.masks[row]
        player = starts.players[row]
        total, weight, continuous = 0.0, 1.0, self.actions.is_continuous
        for depth in range(length):
            if depth < len(plan) and (continuous or mask[plan[depth]]):
                action = plan[depth]
            elif continuous:
                (action,) = self.actions.draw(stream, np.zeros(1, np.int64), None)
            elif (action := legal_action(stream, mask)) < 0:
                break
            seed = new_seed(stream)
            if depth == 0:
                mind.load(starts.states[row], int(starts.depths[row]), seed)
            observation, reward, ended, cut, info = mind.head.step(self.actions.decode(action))
            total += weight * as_reward(reward)
            weight *= 0.0 if ended else discount
            if seat.to_play and not ended and seat.to_play() != player:
                player, weight = 1 - player, -weight
            if ended or cut:
                break
            if (mask := seat.mask(observation, info)) is None:
                mask = self._all_legal
        return total, weight, observation

    def _positions(self, seats: Ints, depths: Ints, rows: list[Any]) -> Positions:
        states, observations, given, keys, rewards, status, drew, players = zip(*rows, strict=True)
        masks = np.ones((len(rows), self.actions.n), bool)
        for row, mask in enumerate(given):
            if mask is not None:
                masks[row] = mask
        positions = Positions(
            seats,
            depths,
            object_array(states),
            self._stacker.stack(observations),
            masks,
            np.array(keys, np.int64),
            np.array([as_reward(reward) for reward in rewards]),
            np.array(status, np.int8),
            np.array(drew),
            np.array(players, np.int8),
        )
        _check(seats, positions.rewards, positions.observations)
        return positions


def _raise_in_seat(error: Exception, seat: int) -> NoReturn:
    """Raise the error of an imagined step, blamed on its env."""
    if is_old_step(error):
        raise blame(old_step_error(), seat) from error
    raise blame(error, seat)


def _check(seats: Ints, rewards: Floats, observations: Any) -> None:
    if not math.isfinite(rewards.sum()):
        row = np.isfinite(rewards).argmin()
        name = "NaN" if np.isnan(rewards[row]) else "infinity"
        raise env_fault(f"a reward of {name}", seats[row])
    for batch in nested.leaves(observations):
        if batch.dtype.kind == "f" and (nans := np.isnan(batch)).any():
            raise env_fault("NaN in an observation", seats[nans.nonzero()[0][0]])
