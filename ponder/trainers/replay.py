"""Replay buffers over nests of arrays."""

from collections.abc import Callable
from typing import Any

import gin
import numpy as np

from ponder.data import Episode, nested
from ponder.data.nested import Nest
from ponder.errors import PonderError, require_count
from ponder.trainers.ring import Ring, require_room


class Replay:
    """Keeps rows in buckets of equal capacity, and samples each bucket equally.

    Args:
        signature: A nest of `TensorSignature` for one row. Text is not kept, and is
            sampled as None.
    """

    def __init__(self, signature: Nest, capacity: int, n_buckets: int, seed: int | None) -> None:
        require_count("n_buckets", n_buckets)
        require_count("capacity", capacity, minimum=n_buckets)
        self._signature = signature
        self._kept = [tensor.is_numeric for tensor in nested.leaves(signature)]
        columns = [tensor for tensor in nested.leaves(signature) if tensor.is_numeric]
        require_room(columns, capacity)
        self._rings = [Ring(columns, capacity // n_buckets) for _ in range(n_buckets)]
        self._rng = np.random.default_rng(seed)

    def __len__(self) -> int:
        return sum(ring.size for ring in self._rings)

    def reseed(self, seed: int) -> None:
        """Restart the stream that samples."""
        self._rng = np.random.default_rng(seed)

    def add(self, rows: Nest, episode: Episode | None = None) -> None:
        """Add a batch of rows that were made from `episode`."""
        batches = nested.leaves_like(self._signature, rows)
        kept = [batch for batch, keep in zip(batches, self._kept, strict=True) if keep]
        self._rings[self._bucket(episode)].add(kept)

    def sample(self, batch_size: int) -> Nest:
        """Draw rows with replacement."""
        if not (filled := [ring for ring in self._rings if ring.size]):
            raise PonderError("Cannot sample from an empty replay buffer.")
        turns = np.arange(batch_size) + self._rng.integers(len(filled))
        counts = np.bincount(turns % len(filled), minlength=len(filled))
        parts = [
            ring.take(self._rng.integers(ring.size, size=count))
            for ring, count in zip(filled, counts, strict=True)
        ]
        columns = map(np.concatenate, zip(*parts, strict=True))
        leaves = [next(columns) if keep else None for keep in self._kept]
        return nested.rebuild(self._signature, leaves)

    def get_state(self) -> dict[str, Any]:
        """Return the rows and the random state, for a checkpoint."""
        rings = [ring.get_state() for ring in self._rings]
        return {"rings": rings, "rng": self._rng.bit_generator.state}

    def set_state(self, state: dict[str, Any]) -> None:
        """Take over what `get_state` returned."""
        for ring, ring_state in zip(self._rings, state["rings"], strict=True):
            ring.set_state(ring_state)
        self._rng.bit_generator.state = state["rng"]

    def _bucket(self, episode: Episode | None) -> int:
        return 0


@gin.configurable
class UniformReplay(Replay):
    """Samples uniformly from the latest `capacity` rows."""

    def __init__(self, signature: Nest, capacity: int = 100_000, seed: int | None = None) -> None:
        super().__init__(signature, capacity, 1, seed)


def _by_solved(episode: Episode) -> int:
    if episode.solved is None:
        raise PonderError(
            'BalancedReplay needs a bucket_fn, or an env that reports info["solved"].'
        )
    return int(episode.solved)


@gin.configurable
class BalancedReplay(Replay):
    """Samples equally from kinds of episode, so that a rare kind is not drowned out.

    Args:
        capacity: Shared equally among the buckets.
        bucket_fn: Maps an episode to a bucket below `n_buckets`. By default, to
            whether it was solved.
    """

    def __init__(
        self,
        signature: Nest,
        capacity: int = 100_000,
        bucket_fn: Callable[[Episode], int] = _by_solved,
        n_buckets: int = 2,
        seed: int | None = None,
    ) -> None:
        super().__init__(signature, capacity, n_buckets, seed)
        self._bucket_fn = bucket_fn

    def _bucket(self, episode: Episode | None) -> int:
        if episode is None:
            raise PonderError("BalancedReplay.add needs the episode, to pick a bucket.")
        if (bucket := self._bucket_fn(episode)) not in range(len(self._rings)):
            raise PonderError(
                f"bucket_fn returned {bucket!r}, but n_buckets is {len(self._rings)}."
            )
        return int(bucket)
