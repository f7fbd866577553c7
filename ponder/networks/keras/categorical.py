"""Predicting a number as a distribution over bins, whose loss does not grow with its size."""

import dataclasses
import warnings
from typing import Any

import gin
import numpy as np

from ponder.data import NetworkSignature, TensorSignature, nested
from ponder.data.nested import Nest
from ponder.data.signatures import VALUE
from ponder.errors import PonderWarning, require_count, require_range
from ponder.networks.keras.network import KerasNetwork

_SLOPE = 0.001  # Keeps the inverse from magnifying errors without bound (Pohlen et al., 2018).


def _squash(x: Any) -> Any:
    return np.sign(x) * (np.sqrt(np.abs(x) + 1) - 1) + _SLOPE * x


def _unsquash(y: Any) -> Any:
    root = (np.sqrt(1 + 4 * _SLOPE * (np.abs(y) + 1 + _SLOPE)) - 1) / (2 * _SLOPE)
    return np.sign(y) * (root**2 - 1)


@dataclasses.dataclass(frozen=True)
class Bins:
    """`n` points from -limit to limit, evenly spaced after a square-root-like squashing."""

    n: int
    limit: float

    def __post_init__(self) -> None:
        require_count("n_bins", self.n, minimum=2)
        require_range("limit", self.limit, 1e-6)

    def encode(self, numbers: np.ndarray) -> np.ndarray:
        """Share each number of [..., 1] between its two nearest bins, [..., n]."""
        if np.abs(numbers).max(initial=0) > 1.1 * self.limit:
            message = f"Targets beyond ±{self.limit:g} are cut off. Raise the network's limit."
            warnings.warn(message, PonderWarning, stacklevel=1)
        shares = _squash(np.clip(numbers, -self.limit, self.limit)) / _squash(self.limit)
        places = (shares + 1) / 2 * (self.n - 1)
        return np.maximum(0, 1 - np.abs(places - np.arange(self.n))).astype(np.float32)

    def decode(self, logits: np.ndarray) -> np.ndarray:
        """Return the number, [..., 1], that logits [..., n] stand for."""
        masses = np.exp(logits - logits.max(axis=-1, keepdims=True))
        points = (2 * np.arange(self.n) / (self.n - 1) - 1) * _squash(self.limit)
        mean = (masses * points).sum(axis=-1, keepdims=True) / masses.sum(axis=-1, keepdims=True)
        return _unsquash(mean).astype(np.float32)


@gin.configurable
class CategoricalNetwork(KerasNetwork):
    """A `KerasNetwork` that predicts each value as logits over bins, as MuZero does.

    Agents and trainers still see one number. `model_fn` is asked for the logits.

    Args:
        limit: The largest magnitude that a value can have.
        kwargs: As for `KerasNetwork`.
    """

    __module__ = "ponder.networks.categorical"  # Its released name.

    def __init__(
        self,
        network_signature: NetworkSignature,
        n_bins: int = 51,
        limit: float = 300.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(network_signature, **kwargs)
        self._bins = Bins(n_bins, limit)
        self._is_binned = [head == VALUE and not head.logits for head in self._outputs]
        self._outputs = self._where_binned(
            self._outputs, lambda _: TensorSignature((n_bins,), logits=True)
        )

    def predict(self, inputs: Nest) -> Nest:
        outputs = super().predict(inputs)
        return nested.rebuild(
            outputs, self._where_binned(nested.leaves(outputs), self._bins.decode)
        )

    def _labels(self, targets: list[Any]) -> list[np.ndarray]:
        return self._where_binned(super()._labels(targets), self._bins.encode)

    def _where_binned(self, heads: list[Any], convert: Any) -> list[Any]:
        pairs = zip(heads, self._is_binned, strict=True)
        return [convert(head) if is_binned else head for head, is_binned in pairs]
