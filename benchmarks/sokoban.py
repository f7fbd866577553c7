"""Sokoban on generated levels, and on Boxoban's."""

import argparse
import functools
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import ponder
from benchmarks.common import print_table, trained
from ponder import viz
from ponder.batch_steppers import LocalBatchStepper
from ponder.envs import read_sokoban_levels
from ponder.networks import DummyNetwork
from ponder.runner.runs import open_runner

IMAGES = Path(__file__).parents[1] / "docs" / "images"
BUDGET, N_ENVS, N_GENERATED = 10_000, 50, 1000
STEPS = {0: (-1, 0), 1: (1, 0), 2: (0, -1), 3: (0, 1)}


def solves(text: str, actions: list[int]) -> bool:
    """Replay actions on a level's text, by rules that share no code with the env's."""
    cells = {(y, x): c for y, row in enumerate(text.splitlines()) for x, c in enumerate(row)}
    walls, goals, boxes, (player,) = (
        {place for place, cell in cells.items() if cell in kinds}
        for kinds in ("#", ".*+", "$*", "@+")
    )
    for down, right in map(STEPS.get, actions):
        ahead, beyond = ((player[0] + n * down, player[1] + n * right) for n in (1, 2))
        if ahead in boxes and beyond not in walls | boxes:
            boxes = boxes - {ahead} | {beyond}
        if ahead not in walls | boxes:
            player = ahead
    return boxes == goals


def generated(folder: Path) -> None:
    """Compare trained and untrained agents on the same unseen levels."""

    def row(config: str, seed: int) -> list[object]:
        run, usage = trained(config, folder, seed)
        rates = (ponder.evaluate(source, N_GENERATED, seed=seed) for source in (config, run))
        failed = (f"{1 - result.solved_rate:.1%}" for result in rates)
        return [f"`{config}`", seed, f"{usage.seconds:.0f}", *failed]

    cases = [("sokoban_mcts", seed) for seed in range(3)] + [("sokoban_sts", 0)]
    print_table(
        ["config", "seed", "seconds", "failed untrained", "failed trained"],
        (row(*case) for case in cases),
    )


def attempt_all(evaluator: Any, file: Path, network: Any, **settings: Any) -> list[object]:
    """Play each level of a Boxoban file once."""
    levels = read_sokoban_levels(file)
    texts = [part.partition("\n")[2] for part in file.read_text().split(";")[1:]]
    expansions, lengths, peak = [], [], 0
    for start in range(0, len(levels), N_ENVS):
        envs = [
            evaluator.make_env(levels=[level], **settings)
            for level in levels[start : start + N_ENVS]
        ]
        factories = iter(envs).__next__, evaluator.make_agent, lambda: network
        with LocalBatchStepper(*factories, len(envs), seed=start) as stepper:
            episodes = stepper.run_episode_batch(None)
            peak = max(peak, psutil.Process().memory_info().rss)
        for text, episode in zip(texts[start:], episodes, strict=False):
            steps = episode.transition_batch
            expansions.append(steps.agent_info["expansions"].sum())
            assert solves(text, steps.action.tolist()) == episode.solved
            assert expansions[-1] <= BUDGET
            lengths += [len(steps.action)] * episode.solved
    means = (f"{np.mean(values):,.0f}" for values in (expansions, lengths))
    return [f"{len(lengths):,}", *means, f"{peak / 1e9:.1f}"]


def boxoban(folder: Path, levels: Path, part: str) -> None:
    """Train on train/, and play the first file of `part`."""
    bindings = (
        f"Sokoban.levels = {str(levels / 'train')!r}",
        f"evaluation/Sokoban.levels = {str(levels / 'valid' / '000.txt')!r}",
    )
    run, usage = trained("boxoban_mcts", folder, 0, *bindings)
    print(f"Trained in {usage.seconds / 60:.1f} minutes and {usage.peak_bytes / 1e9:.1f} GB\n")
    viz.video(run, IMAGES / "sokoban.gif", bindings=["evaluation/Sokoban.levels = None"], seed=1)
    with open_runner(run, (), seed=0) as runner:
        # As the untrained network, whose heads are zero.
        blank = DummyNetwork(runner.network.network_signature)
        attempt = functools.partial(attempt_all, runner.evaluator, levels / part / "000.txt")
        print_table(
            ["network", "deadlock masks", "solved", "mean expansions", "mean solution", "peak GB"],
            (
                [name, "on" if masks else "off", *attempt(own, masks_deadlocks=masks)]
                for name, own in (("trained", runner.network), ("untrained", blank))
                for masks in (True, False)
            ),
        )


def main() -> None:
    """Train what is missing, and print the tables."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--boxoban", type=Path, help="the folder with train/, valid/ and test/")
    parser.add_argument("--part", choices=["valid", "test"], default="test")
    parser.add_argument("--runs", type=Path, default=Path("runs/benchmarks"))
    arguments = parser.parse_args()
    if arguments.boxoban:
        boxoban(arguments.runs, arguments.boxoban.resolve(), arguments.part)
    else:
        generated(arguments.runs)


if __name__ == "__main__":
    main()
