"""The network interface, and a network for tests."""

import abc
import copy
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import gin
import numpy as np

from ponder.data import NetworkSignature, nested
from ponder.data.nested import Nest
from ponder.data.signatures import zeros
from ponder.errors import PonderError

PathLike = str | os.PathLike[str]
Batch = tuple[Nest, ...]


class IndependentBatches(Iterator[Any]):
    """Batches that do not depend on the weights, so that many may be drawn before any step."""

    def __init__(self, batches: Iterator[Batch]) -> None:
        self._batches = batches

    def __next__(self) -> Batch:
        return next(self._batches)


class Network(abc.ABC):
    """Maps batches of inputs to batches of outputs.

    Attributes:
        params: What to copy into another instance to make it predict the same. The
            default `save` and `restore` take it to be a nest of arrays.
    """

    params: Any = None

    def __init__(self, network_signature: NetworkSignature | None) -> None:
        self.network_signature = network_signature

    @abc.abstractmethod
    def predict(self, inputs: Nest) -> Nest:
        """Return the outputs for a batch, as NumPy arrays."""

    def reseed(self, seed: int) -> None:  # noqa: B027
        """Set the seed of the initial weights. A runner calls this before any use."""

    def save(self, path: PathLike) -> None:
        """Write all that is needed to go on predicting and training."""
        save_arrays(path, nested.leaves(self.params))

    def restore(self, path: PathLike) -> None:
        """Read what `save` wrote."""
        self.params = nested.rebuild(self.params, load_arrays(path))


class TrainableNetwork(Network):
    """A network that can learn."""

    @abc.abstractmethod
    def train(self, batches: Iterable[Batch]) -> dict[str, float]:
        """Take one step on each `(inputs, targets)`, and return the mean losses.

        With prioritised replay a batch has a third part, each row's weight.
        """

    def clone(self) -> "Network":
        """Return an independent network that predicts the same."""
        return copy.deepcopy(self)


@gin.configurable
class DummyNetwork(TrainableNetwork):
    """Answers zeros for its signature, or echoes its input without one."""

    def __init__(self, network_signature: NetworkSignature | None = None) -> None:
        super().__init__(network_signature)

    def predict(self, inputs: Nest) -> Nest:
        if self.network_signature is None:
            return inputs
        return zeros(self.network_signature.output, nested.batch_size(inputs))

    def train(self, batches: Iterable[Batch]) -> dict[str, float]:
        for _ in batches:  # Drawn all the same, so that a dry run exercises the trainer.
            pass
        return {}


def save_arrays(path: PathLike, arrays: Sequence[Any], **named: Any) -> None:
    """Write arrays in NumPy's .npz format, at exactly `path`."""
    with Path(path).open("wb") as file:
        np.savez(file, *arrays, allow_pickle=False, **named)


def load_arrays(path: PathLike) -> list[np.ndarray]:
    """Read the unnamed arrays that `save_arrays` wrote, unpickling nothing."""
    with np.load(path, allow_pickle=False) as stored:
        return [stored[name] for name in stored.files if name.startswith("arr_")]


def require_shapes(arrays: Sequence[Any], expected: Sequence[Any], what: str) -> None:
    """Refuse weights that belong to another architecture."""
    given, needed = ([tuple(a.shape) for a in side] for side in (arrays, expected))
    if given != needed:
        raise PonderError(f"{what} have shapes {given}, but the model has {needed}.")
