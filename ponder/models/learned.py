"""What the models that ask a network have in common. They never clone or step an env."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium import Space
from numpy.typing import NDArray

from ponder.data.actions import Actions, ContinuousActions, actions_of
from ponder.data.observations import ObservationStacker, without_info
from ponder.data.outputs import read_output
from ponder.data.requests import Coroutine, Request, RequestType, returning
from ponder.envs.layers import layers_of
from ponder.envs.masks import MaskReader
from ponder.errors import PonderError, in_envs
from ponder.models.base import Floats, Ints, Model, Policy, Positions, Rollouts, Seeds, errors_of
from ponder.models.compiled_steps import Choosing
from ponder.models.keys import hash_rows
from ponder.models.learned_steps import (
    DenseNetworks,
    Stepping,
    dense_dynamics,
    learned_steps,
    rollouts_kernel,
)
from ponder.networks.inference import Dynamics, dynamics_of


class StandInEnv:
    """All that a learned model reads of an env, for when there is none.

    Attributes:
        mask: A flag for each action number, in any shape, or None to allow every action.
    """

    def __init__(self, observation_space: Space[Any], action_space: Space[Any]) -> None:
        self.observation_space, self.action_space = observation_space, action_space
        self.mask: Any = None


class LearnedModel(Model):
    """Starts from the real observation and mask. Past the root, every action is legal.

    Attributes:
        network_signature: Describes the network that answers its `MODEL_PREDICTION`s.
        observation_space: What it shows planners, and so what the agent's network reads.
        state_size: The length of a state's row, in a model that kernels can step.
    """

    network_signature: Any
    observation_space: Space[Any]
    state_size: int
    # Declares that kernels can step it: the `take` of `Steps`, over `Stepping`.
    _compiled_take: Any = None
    # `(representation, observation, activations, state)` fills a root. False for a stray label.
    _compiled_root: Any = None
    _needs_representation = _is_noisy = False
    _fault = "The model's network returned NaN or an infinite value."

    def __init__(self, envs: Sequence[Any], actions: Actions) -> None:
        super().__init__(envs, actions)
        if self.is_game:
            raise PonderError("This env has to_play, but learned models are for one player.")
        self._real_space = envs[0].observation_space
        self._stacker = ObservationStacker(self._real_space)
        self._masks = [MaskReader(layers_of(env), actions) for env in envs]
        self._network: Callable[[], Any] | None = None
        self._dense = Dynamics(())

    @contextlib.contextmanager
    def imagine(
        self, seats: Ints, observations: Sequence[Any], steps_left: Sequence[int]
    ) -> Iterator[Positions]:
        self.horizons[seats] = steps_left
        batch = self._stacker.stack([without_info(o, self._real_space) for o in observations])
        roots = self._positions(seats, np.zeros_like(seats), np.empty((len(seats), 0)), batch)
        for row, (index, observation) in enumerate(zip(seats, observations, strict=True)):
            env = self.envs[index]
            with errors_of(index):
                is_real = not isinstance(env, StandInEnv)
                mask = self._masks[index].current(observation) if is_real else env.mask
            if mask is not None:
                roots.masks[row] = mask.ravel()
        yield roots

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
        if policy or not self._network:
            return super().roll_out(starts, rows, plans, length, discount, seeds, policy, observe)
        states, lengths = starts.states[rows], np.minimum(self.steps_left(starts), length)[rows]
        dynamics = self.dense_networks().dynamics
        params = Stepping(dynamics, np.empty(self.scratch_size, np.float32), np.zeros(1, np.int64))
        returns, weights = np.empty((2, len(rows)))
        row = rollouts_kernel(self.steps)(
            params,
            (states, starts.masks[rows], lengths),
            plans,
            float(discount),
            seeds.copy(),
            np.empty(1, np.uint64),
            _choosing(self.actions),
            returns,
            weights,
        )
        self.count_steps(int(params.n_rows[0]), 1)
        if row >= 0:
            raise self.fault(starts.env_indices[rows[row]])
        return returning(
            Rollouts(returns, weights, self._observations(states) if observe else None)
        )

    def why_not_compiled(self) -> str | None:
        """Say what in its settings only Python can run, and what to change."""
        return None

    def run_in_kernels(self, network: Callable[[], Any]) -> None:
        """From now on roll out without yielding, in the dense dynamics of what `network` gives."""
        self._network = network
        self.steps = learned_steps(self._compiled_take, self.actions.is_continuous)

    def dense_networks(self, with_representation: bool = False) -> DenseNetworks:
        """Return the network's present weights, and bring `scratch_size` up to date."""
        representation = self._current().representation
        if not (with_representation and self._needs_representation):
            return DenseNetworks(self._dynamics, ())
        if representation is None:
            raise PonderError(
                "The representation changed in mid-episode, to one that is not dense."
            )
        return DenseNetworks(self._dynamics, representation.arrays)

    def count_steps(self, n_rows: int, overlap: float) -> None:
        """Note the steps that a kernel took, `overlap` at a time."""
        example = self.example.reshape(1, -1), self.actions.blank(1)
        self._dense.members[0].count_use(n_rows, overlap, example)

    def count_roots(self, n_rows: int, overlap: float, observations: Any) -> None:
        """Likewise note the observations that it represented."""
        if self._dense.representation:
            self._dense.representation.count_use(n_rows, overlap, observations)

    def take_network_use(self) -> tuple[int, float]:
        used = [*self._dense.members[:1], self._dense.representation]
        uses = [dense.take_use() for dense in used if dense]
        return sum(rows for rows, _ in uses), sum(seconds for _, seconds in uses)

    def fault(self, env_index: int) -> BaseException:
        """Make the error for a compiled step that gave an unusable number."""
        return in_envs(PonderError(self._fault), env_index)

    @functools.cached_property
    def example(self) -> NDArray[np.float32]:
        """A batch of one imagined observation, to time networks on."""
        return np.ones((1, *(self.observation_space.shape or ())), np.float32)

    def _current(self) -> Dynamics:
        """Read the network's dense models, and stack their weights if those are new."""
        dense = dynamics_of(self._network and self._network())
        if dense.reason:
            raise PonderError(f"The model's network changed in mid-episode. {dense.reason}")
        if dense != self._dense:
            self._dense, self._dynamics = (
                dense,
                dense_dynamics(dense.members, self.actions, self._is_noisy),
            )
            parts = dense.members[0], dense.representation
            self.scratch_size = max(part.scratch_size for part in parts if part)
        return dense

    def _observations(self, states: NDArray[Any]) -> NDArray[Any]:
        """Return the observations that states [n, size] begin with."""
        shape = self.observation_space.shape or ()
        return states[:, : math.prod(shape)].reshape(len(states), *shape)

    def _positions(
        self,
        env_indices: Ints,
        depths: Ints,
        states: NDArray[Any],
        observations: Any,
        keyed: bool = False,
    ) -> Positions:
        """Make open positions in which every action is legal."""
        positions = self._blank(env_indices, depths, states, observations)
        positions.masks.fill(True)
        if keyed:
            positions.keys[:] = hash_rows(states)
        return positions

    def _predict(self, inputs: dict[str, Any], env_indices: Ints) -> Coroutine[dict[str, Floats]]:
        output = yield Request(RequestType.MODEL_PREDICTION, inputs)
        if not isinstance(output, dict) or output.keys() != self._heads.keys():
            raise PonderError(f"The model's network must return a dict of {list(self._heads)}.")
        return {
            name: read_output(output[name], head, env_indices, "The model's network")
            for name, head in self._heads.items()
        }

    @functools.cached_property
    def _heads(self) -> dict[str, Any]:
        return self.network_signature.output


def _choosing(actions: Actions) -> Choosing:
    mask, nothing = np.empty(actions.n, bool), np.empty(0)
    if isinstance(actions, ContinuousActions):
        return Choosing(mask, actions.blank(), actions.low, actions.high)
    return Choosing(mask, nothing, nothing, nothing)


def class_behind(model_class: Callable[..., Model]) -> Any:
    """Look through `functools.partial`, and refuse what is not a model's class."""
    found: Any = model_class
    while isinstance(found, functools.partial):
        found = found.func
    if not (isinstance(found, type) and issubclass(found, Model)):
        raise PonderError(
            f"model_class must be a subclass of Model, or a functools.partial of one, "
            f"not {model_class!r:.80}."
        )
    return found


def is_learned(model_class: Callable[..., Model] | None) -> bool:
    """Tell whether an agent's `model_class` makes a `LearnedModel`."""
    return model_class is not None and issubclass(class_behind(model_class), LearnedModel)


def for_spaces(model_class: Any, observation_space: Space[Any], action_space: Space[Any]) -> Any:
    """Make a learned model with no real env."""
    return model_class([StandInEnv(observation_space, action_space)], actions_of(action_space))
