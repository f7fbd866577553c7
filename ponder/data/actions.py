"""Action spaces as planners see them: numbers from 0, or flat rows within bounds."""

import contextlib
import math
import operator
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from ponder import streams
from ponder.data.signatures import TensorSignature
from ponder.errors import PonderError

MAX_ACTIONS = 2**16


class DiscreteActions:
    """Numbers the actions of a `Discrete`, `MultiDiscrete` or `MultiBinary` space.

    Planners, masks and network outputs all go by these numbers. Joint actions are
    numbered in row-major order, so the last component changes fastest.
    """

    is_continuous = False
    are_played_exactly = True

    def __init__(self, space: spaces.Space[Any]) -> None:
        self.space = space
        self._start: Any = getattr(space, "start", 0)
        match space:
            case spaces.Discrete():
                self.shape = [int(space.n)]
                self._start = int(space.start)
            case spaces.MultiDiscrete():
                self.shape = space.nvec.ravel().tolist()
            case spaces.MultiBinary():
                self.shape = [2] * math.prod(space.shape)
            case _:
                raise PonderError(
                    f"This agent cannot handle the action space {space}: it needs "
                    "Discrete, MultiDiscrete or MultiBinary."
                )
        self._is_scalar = isinstance(space, spaces.Discrete)
        self.n = math.prod(self.shape)
        if self.n > MAX_ACTIONS:
            raise PonderError(
                f"The action space {space} has {self.n:,} joint actions; "
                f"the limit is {MAX_ACTIONS:,}."
            )
        self.signature = TensorSignature((), np.int64, categories=range(self.n))

    def decode(self, index: Any) -> Any:
        """Return the env's action of that number."""
        if self._is_scalar:
            return self._start + index
        parts = np.reshape(np.unravel_index(index, self.shape), self.space.shape or ())
        return (parts + self._start).astype(self.space.dtype)

    def decode_all(self, indices: NDArray[Any]) -> NDArray[Any]:
        """Return the env's actions for [n] numbers, stacked."""
        if self._is_scalar:
            return self._start + indices
        parts = np.stack(np.unravel_index(indices, self.shape), axis=1)
        return (parts.reshape(-1, *self.space.shape or ()) + self._start).astype(self.space.dtype)

    def encode(self, action: Any) -> int:
        """Return the number of one of the env's actions."""
        try:
            if not self._is_scalar:
                parts = np.ravel(np.asarray(action) - self._start)
                return int(np.ravel_multi_index(tuple(parts), self.shape))
            if 0 <= (index := operator.index(action) - self._start) < self.n:
                return index
        except (TypeError, ValueError):
            pass
        raise PonderError(f"{action!r} is not an action of {self.space}.")

    def mask(self, given: Any) -> NDArray[np.bool_]:
        """Turn an env's mask into one flag for each action number, [n].

        For joint actions an env may instead mask each component: a list of masks, or
        those masks end to end. For two components of two choices both flat forms have
        four entries; that is read by component, and a joint mask must have `shape`.
        """
        in_parts = isinstance(given, tuple | list) and len(given) and np.ndim(given[0]) > 0
        flags = np.array(np.concatenate(given) if in_parts else given, bool)
        by_component = flags.shape == (sum(self.shape),) and len(self.shape) > 1
        flags = flags.reshape(-1)
        if by_component:
            joint = np.ones(1, bool)
            for part in np.split(flags, np.cumsum(self.shape)[:-1]):
                joint = np.outer(joint, part).ravel()
            return joint
        if len(flags) != self.n:
            raise PonderError(
                f"The env's action mask has {len(flags)} entries, but its action "
                f"space {self.space} has {self.n} actions."
            )
        return flags

    def blank(self, *shape: int) -> NDArray[Any]:
        """Allocate an array of action numbers."""
        return np.zeros(shape, np.int64)

    def draw(self, rngs: NDArray[np.uint64], owners: NDArray[np.int64], masks: Any) -> NDArray[Any]:
        """Draw a legal action for each of `owners`."""
        actions = self.blank(len(owners))
        streams.fill_legal_actions(rngs, owners, masks, actions)
        return actions

    def for_network(self, actions: NDArray[Any]) -> NDArray[Any]:
        """Put a batch in the form that `signature` describes."""
        return actions


class ContinuousActions:
    """Flattens the actions of a bounded `Box`, keeping their units and dtype.

    To masks, the whole box is one action that is always legal.
    """

    is_continuous = True
    n, shape = 1, (1,)

    def __init__(self, space: spaces.Box) -> None:
        if not np.issubdtype(space.dtype, np.floating):
            raise PonderError(f"A Box of actions must hold floats. For {space}, use MultiDiscrete.")
        if not space.is_bounded():
            raise PonderError(
                f"The action space {space} is unbounded. Planners sample actions, so give the "
                "env finite bounds, or give the agent a bounded action_space."
            )
        self.space, self.size = space, space.low.size
        self.dtype = np.promote_types(space.dtype, np.float32)
        self.are_played_exactly = self.dtype == space.dtype  # Else `decode` rounds.
        self.low, self.high = (np.array(end, np.float64).ravel() for end in (space.low, space.high))
        self.signature = TensorSignature((self.size,))
        self._middle, self._radius = (self.high + self.low) / 2, (self.high - self.low) / 2

    def decode(self, row: Any) -> Any:
        """Return the env's action for a row."""
        return np.array(row, self.space.dtype).reshape(self.space.shape)

    def decode_all(self, rows: NDArray[Any]) -> NDArray[Any]:
        """Return the env's actions for [n, size], stacked."""
        return rows.astype(self.space.dtype).reshape(len(rows), *self.space.shape or ())

    def encode(self, action: Any) -> NDArray[Any]:
        """Return the row, [size], of one of the env's actions."""
        with contextlib.suppress(TypeError, ValueError):
            row = np.array(action, self.dtype).reshape(self.size)
            if np.isfinite(row).all():
                return row
        raise PonderError(f"{action!r} is not an action of {self.space}.")

    def mask(self, given: Any) -> NDArray[np.bool_]:
        """Return the one flag."""
        return np.ones(1, bool)

    def blank(self, *shape: int) -> NDArray[Any]:
        """Allocate an array of rows."""
        return np.zeros((*shape, self.size), self.dtype)

    def draw(self, rngs: NDArray[np.uint64], owners: NDArray[np.int64], masks: Any) -> NDArray[Any]:
        """Draw a row for each of `owners`, as `streams.fill_point` would."""
        shares = streams.draw_uniforms(rngs, owners.repeat(self.size)).reshape(-1, self.size)
        return (self.low + (self.high - self.low) * shares).astype(self.dtype)

    def from_unit(self, units: NDArray[Any]) -> NDArray[Any]:
        """Map [-1, 1] to the bounds, along the last axis."""
        rows = units * self._radius.astype(self.dtype) + self._middle.astype(self.dtype)
        return rows.clip(self.low.astype(self.dtype), self.high.astype(self.dtype)).astype(
            self.dtype, copy=False
        )

    def for_network(self, actions: NDArray[Any]) -> NDArray[Any]:
        """Map the bounds to [-1, 1], along the last axis."""
        radius = np.where(self._radius > 0, self._radius, 1)
        return ((actions - self._middle) / radius).astype(np.float32)


Actions = DiscreteActions | ContinuousActions


def actions_of(space: spaces.Space[Any]) -> Actions:
    """Describe any action space that planners can search."""
    if isinstance(space, spaces.Box):
        return ContinuousActions(space)
    if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        raise PonderError(
            f"This agent cannot handle the action space {space}: it needs Box, Discrete, "
            "MultiDiscrete or MultiBinary."
        )
    return DiscreteActions(space)


def can_number(space: spaces.Space[Any]) -> bool:
    """Tell whether `DiscreteActions` takes this space."""
    try:
        DiscreteActions(space)
    except PonderError:
        return False
    return True
