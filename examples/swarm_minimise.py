"""A swarm finds the lowest of the Rastrigin function's many valleys."""

import numpy as np

from ponder.planners.swarm import FunctionSwarm


def rastrigin(points):
    """Map [n, n_axes] to [n]."""
    return (10 + points**2 - 10 * np.cos(2 * np.pi * points)).sum(axis=1)


swarm = FunctionSwarm(rastrigin, bounds=[(-5.12, 5.12)] * 5, target_reward=1e-3, seed=0)
best = swarm.run(progress=True)
print(f"{best.reward:.1e} at {best.state.round(3)}, after {swarm.n_steps:,} evaluations")
