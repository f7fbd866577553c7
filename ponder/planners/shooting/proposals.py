"""Distributions over action sequences, which an optimiser samples and refits.

Sums go through `einsum`, since BLAS would round them differently on more threads.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ponder._jit import kernel
from ponder.data.actions import ContinuousActions
from ponder.models.base import Floats, Ints

Sequences = NDArray[Any]  # [n, horizon, ...]


@kernel
def _prepare_pairs(words: NDArray[np.uint32], pairs: NDArray[np.float32]) -> None:
    """Turn random words into uniforms in (0, 1], and angles. Both arrays are [2, n]."""
    one, turn, unit = np.float32(1), np.float32(2 * np.pi), np.float32(2.0**-24)
    for index in range(words.shape[1]):
        pairs[0, index] = one - np.float32(np.int32(words[0, index] >> 8)) * unit
    for index in range(words.shape[1]):
        pairs[1, index] = turn * (np.float32(np.int32(words[1, index] >> 8)) * unit)


@kernel
def _finish_pairs(
    logs: NDArray[np.float32], cosines: NDArray[np.float32], sines: NDArray[np.float32]
) -> None:
    """Scale points on the unit circle to their radii, and leave the cosines' in `logs`."""
    for index in range(len(logs)):
        radius = np.sqrt(np.float32(-2) * logs[index])
        logs[index] = radius * cosines[index]
        sines[index] *= radius


@kernel
def _spread(samples: Sequences, mean: Sequences, deviation: Sequences) -> None:
    """Move standard normals, [n, size], to this mean and deviation, and clip them to [-1, 1]."""
    one = np.float32(1)
    for row in range(len(samples)):
        for index in range(len(mean)):
            samples[row, index] = min(
                max(samples[row, index] * deviation[index] + mean[index], -one), one
            )


@kernel
def _add_rows(shares: Floats, rows: Sequences, total: Sequences) -> None:
    """Add a share of each of `rows`, [n, size], to `total`."""
    for row in range(len(rows)):
        share = shares[row]
        if share != 0:
            for index in range(len(total)):
                total[index] += np.float32(share * rows[row, index])


def _white_noise(rng: np.random.Generator, n: int) -> NDArray[np.float32]:
    """Box and Muller's method, with NumPy's vector logarithm and sines, and few arrays made."""
    words = rng.bit_generator.random_raw((n + 1) // 2).view(np.uint32).reshape(2, -1)
    pairs = np.empty(words.shape, np.float32)
    _prepare_pairs(words, pairs)
    uniforms, angles = pairs
    cosines = np.cos(angles, out=words[0].view(np.float32))
    _finish_pairs(np.log(uniforms, out=uniforms), cosines, np.sin(angles, out=angles))
    return pairs.reshape(-1)[:n]


def coloured_noise(rng: np.random.Generator, shape: tuple[int, int, int], beta: float) -> Any:
    """Draw standard normals whose power along axis 1 falls as 1 / frequency^beta."""
    white = _white_noise(rng, math.prod(shape)).reshape(shape)
    if not beta or (length := shape[1]) == 1:
        return white
    gains = np.maximum(np.abs(np.fft.fftfreq(length)), 1 / length) ** (-beta / 2)
    gains = (gains / np.sqrt(np.mean(gains**2)))[: length // 2 + 1, None].astype(np.float32)
    return np.fft.irfft(np.fft.rfft(white, axis=1) * gains, length, axis=1)


class Gaussian:
    """Normal noise around a mean sequence, with the bounds scaled to [-1, 1]."""

    def __init__(self, actions: ContinuousActions, horizon: int, scale: float, beta: float) -> None:
        self._actions, self._scale, self._beta = actions, scale, beta
        self._mean = np.zeros((horizon, actions.size), np.float32)

    def begin_move(self, mask: NDArray[np.bool_]) -> None:
        """Widen the noise to its full scale again."""
        self._deviation = np.full_like(self._mean, self._scale)

    def sample(self, rng: np.random.Generator, n: int) -> Sequences:
        """Draw n sequences."""
        samples = coloured_noise(rng, (n, *self._mean.shape), self._beta)
        rows = samples.reshape(n, -1)
        _spread(rows, self._mean.ravel(), self._deviation.ravel())
        return rows.reshape(samples.shape)

    def fit(self, samples: Sequences, weights: Floats, momentum: float, narrow: bool) -> None:
        """Move toward the weighted samples. `narrow` refits the noise too."""
        shares = weights.astype(np.float32)
        mean = np.zeros_like(self._mean)
        # Many shares are subnormal in single precision, where multiplying them is slow.
        _add_rows(shares.astype(np.float64), samples.reshape(len(samples), -1), mean.ravel())
        if narrow:
            deviation = np.sqrt(np.einsum("n,nha->ha", shares, (samples - mean) ** 2))
            self._deviation += (1 - momentum) * (deviation - self._deviation)
        self._mean += (1 - momentum) * (mean - self._mean)

    def centre(self) -> Any:
        """Return the likeliest sequence."""
        return self._mean

    def advance(self) -> None:
        """Drop the first step, and repeat the last."""
        self._mean[:-1] = self._mean[1:]

    def as_actions(self, samples: Sequences) -> Sequences:
        """Convert to what a model takes."""
        return self._actions.from_unit(samples)

    def info(self) -> dict[str, Any]:
        """Return what `agent_info` should say of the first step."""
        return {}


class Categorical:
    """A distribution for each step. A share of the draws, the noise, is uniform instead."""

    def __init__(self, n_actions: int, horizon: int, scale: float) -> None:
        self._scale = min(scale, 1.0)
        self._shares = np.full((horizon, n_actions), 1 / n_actions)

    def begin_move(self, mask: NDArray[np.bool_]) -> None:
        self._noise = self._scale
        self._uniform = np.full_like(self._shares, 1 / len(mask))
        self._uniform[0] = mask / mask.sum()
        first = self._shares[0] * mask
        self._shares[0] = first / first.sum() if first.sum() else self._uniform[0]
        self._ties = np.zeros_like(self._shares)

    def sample(self, rng: np.random.Generator, n: int) -> Ints:
        self._ties = 1e-9 * rng.random(self._shares.shape) * self._uniform
        totals = (self._shares + self._noise * (self._uniform - self._shares)).cumsum(axis=1)
        steps = [step.searchsorted(rng.random(n) * step[-1], "right") for step in totals]
        return np.stack(steps, axis=1)

    def fit(self, samples: Ints, weights: Floats, momentum: float, narrow: bool) -> None:
        shares = [np.bincount(step, weights, self._shares.shape[1]) for step in samples.T]
        self._shares += (1 - momentum) * (np.array(shares) - self._shares)
        self._noise *= momentum if narrow else 1

    def centre(self) -> Any:
        return (self._shares + self._ties).argmax(axis=1)

    def advance(self) -> None:
        self._shares[:-1] = self._shares[1:]
        self._shares[-1] = 1 / self._shares.shape[1]

    def as_actions(self, samples: Sequences) -> Sequences:
        return samples

    def info(self) -> dict[str, Any]:
        return {"action_histogram": self._shares[0].copy()}
