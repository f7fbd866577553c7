"""Trains shipped configs on several seeds, and evaluates each on fresh episodes."""

import argparse
import tempfile
from pathlib import Path

import ponder
from benchmarks.common import print_table, run_ponder

CONFIGS = ("cartpole_mcts", "cartpole_deterministic_mcts", "cartpole_shooting")


def measure(config: str, seed: int, episodes: int) -> list[object]:
    """Train in a new process, timed from start to exit, and then evaluate."""
    with tempfile.TemporaryDirectory() as folder:
        usage = run_ponder("train", config, "--seed", seed, "--output-dir", Path(folder))
        run = ponder.load_run(folder)
        modes = (True,) if run.network() is None else (True, False)
        results = [run.evaluate(episodes, seed=seed, search=search) for search in modes]
        steps = run.metrics[-1]["env_steps"]
    returns = [f"{result.return_mean:.4g}" for result in results]
    return [f"`{config}`", seed, f"{steps:,}", f"{usage.seconds:.0f}", *[*returns, "–"][:2]]


def main() -> None:
    """Print the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", nargs="*", default=CONFIGS)
    parser.add_argument("--seeds", type=int, default=5, help="how many, counting from 0")
    parser.add_argument("--episodes", type=int, default=100)
    arguments = parser.parse_args()
    print_table(
        ["config", "seed", "env steps", "seconds", "with search", "network alone"],
        (
            measure(config, seed, arguments.episodes)
            for config in arguments.configs
            for seed in range(arguments.seeds)
        ),
    )


if __name__ == "__main__":
    main()
