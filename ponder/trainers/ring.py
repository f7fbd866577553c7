"""The ring of preallocated arrays under every replay buffer."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ponder.data import TensorSignature
from ponder.errors import PonderError, require_memory


class Ring:
    """Keeps the latest rows that it was given in `arrays`, which have one length.

    Attributes:
        cursor: Where the next row goes.
        size: How many rows are filled.
    """

    def __init__(self, arrays: Sequence[np.ndarray]) -> None:
        self.arrays, self.capacity = arrays, len(arrays[0])
        self.cursor = self.size = 0

    def add(self, batches: Sequence[np.ndarray]) -> np.ndarray:
        """Write rows at the cursor, wrapping, and say where. A bad batch changes nothing."""
        n = len(np.atleast_1d(batches[0]))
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
        return rows

    def get_state(self) -> dict[str, Any]:
        """Return the filled rows, uncopied, and the cursor."""
        return {"arrays": [a[: self.size] for a in self.arrays], "cursor": self.cursor}

    def set_state(self, state: dict[str, Any]) -> None:
        """Take over what `get_state` returned."""
        self.cursor = self.size = 0
        self.add(state["arrays"])
        self.cursor = state["cursor"]


def allocate(columns: Sequence[TensorSignature], capacity: int) -> list[np.ndarray]:
    """Make a buffer's arrays, or refuse one that could never be filled."""
    row_bytes = sum(math.prod(c.shape) * c.dtype.itemsize for c in columns)
    require_memory(
        f"A replay buffer of {capacity:,} rows", capacity * row_bytes, "Lower its capacity."
    )
    return [np.zeros((capacity, *column.shape), column.dtype) for column in columns]
