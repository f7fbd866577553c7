"""Discrete action spaces, with their actions numbered from 0."""

import math
import operator
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from ponder.errors import PonderError

MAX_ACTIONS = 2**16


class DiscreteActions:
    """Numbers the actions of a `Discrete`, `MultiDiscrete` or `MultiBinary` space.

    Planners, masks and network outputs all go by these numbers. Joint actions are
    numbered in row-major order, so the last component changes fastest.
    """

    def __init__(self, space: spaces.Space[Any]) -> None:
        self._space = space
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

    def decode(self, index: int) -> Any:
        """Return the env's action of that number."""
        if self._is_scalar:
            return self._start + index
        parts = np.reshape(np.unravel_index(index, self.shape), self._space.shape or ())
        return (parts + self._start).astype(self._space.dtype)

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
        raise PonderError(f"{action!r} is not an action of {self._space}.")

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
                f"space {self._space} has {self.n} actions."
            )
        return flags


def can_number(space: spaces.Space[Any]) -> bool:
    """Tell whether `DiscreteActions` takes this space."""
    try:
        DiscreteActions(space)
    except PonderError:
        return False
    return True
