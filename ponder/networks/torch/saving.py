"""Writing the whole state of PyTorch networks to one file, and reading it back.

The file holds every network's weights, then any other arrays, and last each one's optimiser.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ponder.networks.base import PathLike, load_arrays, require_shapes, save_arrays


def save_networks(path: PathLike, networks: Sequence[Any], others: Sequence[Any]) -> None:
    """Write each `TorchNetwork`, and the other arrays."""
    weights = [array for each in networks for array in each._current_model().read_weights()]
    save_arrays(path, [*weights, *others, *(each._descent.get_state() for each in networks)])


def restore_networks(
    path: PathLike, networks: Sequence[Any], others: Sequence[Any]
) -> list[np.ndarray]:
    """Read what `save_networks` wrote, and return the arrays that stand for `others`."""
    arrays, n = load_arrays(path), len(networks)
    tensors = [list(network._current_model().tensors().values()) for network in networks]
    expected = [*(tensor for own in tensors for tensor in own), *others]
    require_shapes(arrays[:-n], expected, f"The arrays in {path}")
    rest = iter(arrays[:-n])
    for network, own, state in zip(networks, tensors, arrays[-n:], strict=True):
        with network._changing():
            network._descent.set_state(state)
            network._write_weights([next(rest) for _ in own])
    return list(rest)
