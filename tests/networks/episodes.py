import numpy as np

from ponder.data import Episode, Transition


def random_episode(size, n=12):
    rng = np.random.default_rng(0)
    seen = rng.normal(size=(n + 1, size)).astype(np.float32)
    info = {"action_histogram": np.full((n, 2), 0.5)}
    ends = np.arange(n) == n - 1
    return Episode(
        Transition(seen[:-1], rng.integers(2, size=n), rng.random(n), ends, seen[1:], info), 0
    )
