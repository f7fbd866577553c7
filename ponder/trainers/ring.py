"""The ring of preallocated arrays under every replay buffer."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ponder.data import TensorSignature
from ponder.errors import PonderError, require_memory


class Ring:
    """Keeps the latest `capacity` rows of several arrays, each in its own dtype.

    Attributes:
        cursor: Where the next row goes.
        size: How many rows are filled.
    """

    def __init__(self, columns: Sequence[TensorSignature], capacity: int) -> None:
        self.arrays = [np.zeros((capacity, *c.shape), c.dtype) for c in columns]
        self.capacity = capacity
        self.cursor = self.size = 0

    def add(self, batches: Sequence[np.ndarray]) -> None:
        """Write rows at the cursor, wrapping around. A bad batch changes nothing."""
        n = len(batches[0])
        expected = [(n, *array.shape[1:]) for array in self.arrays]
        if (shapes := [np.shape(batch) for batch in batches]) != expected:
            raise PonderError(f"The buffer takes arrays of shapes {expected}, not {shapes}.")
        kept = np.arange(max(0, n - self.capacity), n)
        rows = (self.cursor + kept) % self.capacity
        cast = [np.asarray(b, a.dtype) for a, b in zip(self.arrays, batches, strict=True)]
        for array, batch in zip(self.arrays, cast, strict=True):
            array[rows] = batch[n - len(kept) :]
        self.cursor = (self.cursor + n) % self.capacity
        self.size = min(self.size + n, self.capacity)

    def take(self, rows: np.ndarray) -> list[np.ndarray]:
        """Copy out some rows."""
        return [array.take(rows, axis=0) for array in self.arrays]

    def get_state(self) -> dict[str, Any]:
        """Return the filled rows, uncopied, and the cursor."""
        return {"arrays": [a[: self.size] for a in self.arrays], "cursor": self.cursor}

    def set_state(self, state: dict[str, Any]) -> None:
        """Take over what `get_state` returned."""
        self.cursor = self.size = 0
        self.add(state["arrays"])
        self.cursor = state["cursor"]


def require_room(columns: Sequence[TensorSignature], capacity: int) -> None:
    """Refuse a buffer that could never be filled."""
    row_bytes = sum(math.prod(c.shape) * c.dtype.itemsize for c in columns)
    require_memory(
        f"A replay buffer of {capacity:,} rows", capacity * row_bytes, "Lower its capacity."
    )
