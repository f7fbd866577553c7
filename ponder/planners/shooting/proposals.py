"""Distributions over action sequences, which an optimiser samples and refits.

Sums go through `einsum`, since BLAS would round them differently on more threads.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ponder.data.actions import ContinuousActions
from ponder.models.base import Floats, Ints

Sequences = NDArray[Any]  # [n, horizon, ...]


def _white_noise(rng: np.random.Generator, n: int) -> NDArray[np.float32]:
    """Box and Muller's method: on whole arrays it takes a third of `standard_normal`'s time."""
    radii, angles = rng.random((2, (n + 1) // 2), np.float32)
    radii, angles = np.sqrt(-2 * np.log(1 - radii)), np.float32(2 * np.pi) * angles
    return np.concatenate([radii * np.cos(angles), radii * np.sin(angles)])[:n]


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
        samples *= self._deviation
        samples += self._mean
        return samples.clip(-1, 1, out=samples)

    def fit(self, samples: Sequences, weights: Floats, momentum: float, narrow: bool) -> None:
        """Move toward the weighted samples. `narrow` refits the noise too."""
        shares = weights.astype(np.float32)
        mean = np.einsum("n,nha->ha", shares, samples)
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
