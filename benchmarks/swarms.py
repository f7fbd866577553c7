"""Swarms beside random shooting, differential evolution and tree search, and on Ray."""

import argparse
import functools
import time
import tracemalloc
from statistics import mean, median

import numpy as np
from scipy.optimize import differential_evolution

import ponder
from benchmarks.common import print_table, puct_stepper, time_stepper, use_one_core
from ponder import envs
from ponder.agents import ShootingAgent, SwarmAgent
from ponder.batch_steppers import LocalBatchStepper
from ponder.planners.swarm import DistributedExport, FunctionSwarm, Swarm

PACMAN = functools.partial(envs.make, "ALE/MsPacman-v5", obs_type="ram")
RASTRIGIN_BOUNDS = (-5.12, 5.12)


def control() -> None:
    """Evaluate the configs, and random shooting with as many imagined steps a move."""
    shooting = ["Runner.agent_class = @ShootingAgent", "ShootingAgent.n_rollouts = 200"]
    shooting += ["ShootingAgent.rollout_time_limit = 200"]
    cases = [
        ("`cartpole_swarm`", "cartpole_swarm", 100, []),
        ("`mountaincar_swarm`", "mountaincar_swarm", 10, []),
        ("random shooting there", "mountaincar_swarm", 10, shooting),
    ]
    results = ((n, ponder.evaluate(config, k, bindings=b)) for n, config, k, b in cases)
    print_table(
        ["agent", "episodes", "mean return", "solved"],
        ([n, r.episodes, f"{r.return_mean:.1f}", f"{r.solved_rate:.0%}"] for n, r in results),
    )


def pacman() -> None:
    """Play 400 moves with 180 imagined steps for each."""
    shooting = functools.partial(ShootingAgent, 18, 10)
    agents = {
        "`SwarmAgent`, 18 walkers × 10 epochs": functools.partial(SwarmAgent, 18, 10),
        "`ShootingAgent`, 18 rollouts × 10 steps": shooting,
    }

    def row(name: str) -> list[object]:
        scores = []
        for seed in range(3):
            with LocalBatchStepper(PACMAN, agents[name], None, 1, seed=seed) as stepper:
                scores.append(stepper.run_episode_batch(None, time_limit=400)[0].return_)
        return [name, *(f"{score:,.0f}" for score in (*scores, mean(scores)))]

    print_table(["agent", "seed 0", "1", "2", "mean"], map(row, agents))


def rastrigin(points: np.ndarray) -> np.ndarray:
    """Map [n, n_axes] to [n]. The least value is 0, at the origin."""
    return (10 + points**2 - 10 * np.cos(2 * np.pi * points)).sum(axis=1)


def minimiser() -> None:
    """Give both methods the same number of function values, on seeds 0 to 9."""

    def rows(n_axes: int, budget: int) -> list[list[object]]:
        bounds, epochs = [RASTRIGIN_BOUNDS] * n_axes, budget // 100 - 1
        ours = [
            FunctionSwarm(rastrigin, bounds, max_epochs=epochs, seed=seed).run().reward
            for seed in range(10)
        ]
        settings = {"maxiter": budget // (15 * n_axes) - 1, "tol": 0, "polish": False}
        theirs = [
            differential_evolution(lambda x: rastrigin(x[None])[0], bounds, rng=s, **settings).fun
            for s in range(10)
        ]
        return [
            [n_axes, f"{budget:,}", name, f"{median(v):.2g}", f"{sum(np.less(v, 0.01))} of 10"]
            for name, v in (("`FunctionSwarm`", ours), ("differential evolution", theirs))
        ]

    print_table(
        ["axes", "evaluations", "method", "median", "below 0.01"],
        (row for size in ((2, 20_000), (10, 100_000)) for row in rows(*size)),
    )


def speed() -> None:
    """Take turns with the fastest tree search: 64 trees × 50 passes, in one kernel."""
    use_one_core()
    trees, sizes = puct_stepper(64, 50), (1000, 3000, 10_000)
    swarms = {n: Swarm(envs.CartPole, n, max_epochs=300, seed=0) for n in sizes}
    rates: dict[int, list[float]] = {n: [] for n in sizes}
    tree_rates = []
    for _ in range(8):
        stats = time_stepper(trees, 0.3)
        tree_rates.append(stats.n_passes / stats.seconds)
        for n, swarm in swarms.items():
            swarm.reset()
            start = time.perf_counter()
            swarm.run()
            rates[n].append(swarm.n_steps / (time.perf_counter() - start))

    def row(n: int) -> list[str]:
        tracemalloc.start()
        swarms[n].reset()
        swarms[n].run()
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        rate = median(rates[n][1:])
        cells = f"{1e6 * n / rate:,.0f}", f"{peak / 1e6:.1f}", f"{rate / 1e6:.1f}"
        return [f"{n:,}", *cells, f"{rate / median(tree_rates[1:]):.1f}×"]

    print(f"Tree search: {median(tree_rates[1:]) / 1e6:.2f} M simulations/s\n")
    print_table(
        ["walkers", "µs an epoch", "peak MB", "M steps/s", "for each simulation"], map(row, sizes)
    )


def scaling() -> None:
    """Time one Ray swarm and two on Ms. Pac-Man, in turns, once their actors have started."""
    swarm_fn = functools.partial(Swarm, PACMAN, 32, max_epochs=60, action_repeat=4, seed=0)
    rates: dict[int, list[float]] = {1: [], 2: []}
    for n_swarms in (1, 2) * 3:
        with DistributedExport(swarm_fn, n_swarms) as swarms:
            start = time.perf_counter()
            swarms.run()
            rates[n_swarms].append(swarms.n_steps / (time.perf_counter() - start))
    one, two = map(median, rates.values())
    print_table(
        ["one swarm, steps/s", "two", "ratio"],
        [[f"{one:,.0f}", f"{two:,.0f}", f"{two / one:.2f}×"]],
    )


def exchange() -> None:
    """Run two Ray swarms with and without exchange, on seeds 0 to 9."""
    tasks = {
        "Rastrigin, 10 axes, 300 epochs (lower wins)": (
            functools.partial(FunctionSwarm, rastrigin, [RASTRIGIN_BOUNDS] * 10, max_epochs=300),
            -1,
        ),
        "Ms. Pac-Man, 16 walkers, 60 epochs of 4 steps": (
            functools.partial(Swarm, PACMAN, 16, max_epochs=60, action_repeat=4),
            1,
        ),
    }

    def best(swarm_fn: functools.partial, seed: int, **settings: object) -> float:
        with DistributedExport(functools.partial(swarm_fn, seed=seed), 2, **settings) as swarms:
            return swarms.run().reward

    def row(name: str) -> list[object]:
        swarm_fn, sign = tasks[name]
        together = np.array([best(swarm_fn, seed) for seed in range(10)])
        apart = np.array([best(swarm_fn, s, n_import=0, import_best=False) for s in range(10)])
        leads = sign * (together - apart)
        return [
            name,
            f"{together.mean():,.4g}",
            f"{apart.mean():,.4g}",
            sum(leads > 0),
            sum(leads < 0),
        ]

    # An idle one keeps Ray up between the others.
    with DistributedExport(tasks[next(iter(tasks))][0], 1, num_cpus=0):
        print_table(["task", "exchanging", "isolated", "wins", "losses"], map(row, tasks))


PARTS = {part.__name__: part for part in (control, pacman, minimiser, scaling, exchange, speed)}


def main() -> None:
    """Print the tables."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=PARTS, help=f"some of {', '.join(PARTS)}")
    # In this order, because `speed` pins the process to one core.
    for part in sorted(parser.parse_args().parts, key=list(PARTS).index):
        PARTS[part]()


if __name__ == "__main__":
    main()
