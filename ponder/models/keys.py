"""Keys for states that are rows of numbers."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ponder._jit import inlined, kernel
from ponder.streams import scramble


@inlined
def hash_row(state: NDArray[Any]) -> np.int64:
    """Return 64 bits that are equal for equal rows."""
    key = np.uint64(0)
    for index in range(len(state)):
        if isinstance(state[index], (np.float32, np.float64)):
            bits = np.float64(state[index]).view(np.uint64)
        else:
            bits = np.uint64(state[index])
        key = scramble(key ^ bits) + np.uint64(1)
    return np.int64(key)


def hash_rows(states: NDArray[Any]) -> NDArray[np.int64]:
    """Return the key of each row of [n, size]."""
    keys = np.empty(len(states), np.int64)
    _fill_keys(states, keys)
    return keys


@kernel
def _fill_keys(states: NDArray[Any], keys: NDArray[np.int64]) -> None:
    for row in range(len(keys)):
        keys[row] = hash_row(states[row])
