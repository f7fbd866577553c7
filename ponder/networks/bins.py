"""Predicting a number as a distribution over bins, whose loss does not grow with its size."""

import dataclasses
import warnings
from typing import Any

import numpy as np

from ponder.errors import PonderWarning, require_count, require_range
from ponder.networks.inference.dense import Stage
from ponder.networks.inference.program import FROM_BINS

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
        moment = (masses * self._points()).sum(axis=-1, keepdims=True)
        return _unsquash(moment / masses.sum(axis=-1, keepdims=True)).astype(np.float32)

    def decoding(self) -> Stage:
        """Return what does `decode` in a dense model."""
        return Stage(FROM_BINS, (_SLOPE, *self._points().tolist()))

    def _points(self) -> np.ndarray:
        return (2 * np.arange(self.n) / (self.n - 1) - 1) * _squash(self.limit)
