"""Ponder's PUCT beside tuned mctx's, on CartPole and one core."""

import argparse
import json
import subprocess
from pathlib import Path
from statistics import median

from benchmarks.common import print_table, puct_stepper, time_stepper, use_one_core

N_TREES = 64


def run_mctx(python: str, n_passes: int) -> dict[str, float]:
    """Measure the peer in its own environment."""
    script = Path(__file__).parent / "peers" / "mctx_cartpole.py"
    command = [python, str(script), f"--batch={N_TREES}", f"--simulations={n_passes}"]
    return json.loads(subprocess.check_output(command))


def compare(python: str, n_passes: int, repeats: int) -> list[str]:
    """Take turns with the peer, and report medians."""
    stepper, ours, theirs = puct_stepper(N_TREES, n_passes), [], []
    for _ in range(repeats):
        ours.append(time_stepper(stepper, seconds=1.0))
        theirs.append(run_mctx(python, n_passes))
    passes = median(stats.n_passes / stats.seconds for stats in ours)
    rows = median(stats.network_rows / stats.seconds for stats in ours)
    peer = median(result["sims_per_wall_s"] for result in theirs)
    depth = ours[0].total_depth / ours[0].n_passes
    return [
        f"{N_TREES} × {n_passes}",
        *(f"{rate / 1000:,.0f}" for rate in (passes, rows, peer)),
        f"{passes / peer:.1f}×",
        f"{rows / peer:.1f}×",
        f"{depth:.1f} / {theirs[0]['mean_depth']}",
    ]


def main() -> None:
    """Print the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", required=True, help="a Python that has mctx")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    use_one_core()
    print_table(
        [
            *("trees × passes", "Ponder, k passes/s", "Ponder, k network rows/s"),
            *("mctx, k/s", "ratio by passes", "ratio by rows", "depth, Ponder / mctx"),
        ],
        (compare(arguments.peers, n, arguments.repeats) for n in (50, 200, 800)),
    )


if __name__ == "__main__":
    main()
