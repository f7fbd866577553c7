"""Keeping observations: envs may overwrite the arrays that they hand out."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from ponder.data import nested
from ponder.data.nested import Nest
from ponder.data.signatures import TensorSignature, space_signature


class ObservationStacker:
    """Copies the observations of one space, and stacks the copies into batches."""

    def __init__(self, space: spaces.Space[Any] | None) -> None:
        self._signature = None if space is None else space_signature(space)
        is_array = isinstance(self._signature, TensorSignature)
        self._is_array = is_array and self._signature.is_numeric  # type: ignore[union-attr]
        self.copy: Callable[[Any], Any] = np.array if self._is_array else copy.deepcopy

    def stack(self, copies: Sequence[Any]) -> Nest:
        """Stack along a new axis 0, keeping dtypes."""
        if self._is_array:
            return np.array(copies)
        if self._signature is None:
            return nested.stack(copies)
        return _stack(self._signature, copies)


def _stack(signature: Nest, rows: Sequence[Any]) -> Nest:
    if isinstance(signature, TensorSignature):
        return np.array(rows) if signature.is_numeric else object_array(rows)
    if isinstance(signature, dict):
        return {key: _stack(part, [row[key] for row in rows]) for key, part in signature.items()}
    return tuple(_stack(part, [row[i] for row in rows]) for i, part in enumerate(signature))


def object_array(items: Sequence[Any]) -> np.ndarray:
    """Hold each item whole in an array of shape [n], even if it is a sequence."""
    return np.fromiter(items, object, len(items))


def without_info(observation: Any, space: spaces.Space[Any] | None) -> Any:
    """Accept the `(observation, info)` of `env.reset()` in place of an observation."""
    match observation:
        case tuple((first, dict())) if not (
            isinstance(space, spaces.Tuple) and space.contains(observation)
        ):
            return first
    return observation
