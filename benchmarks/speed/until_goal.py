"""Train `cartpole_mcts` until its network, with no search, reaches a goal.

It is scored after every epoch, with the clock stopped. Prints one JSON line.
"""

import argparse
import contextlib
import json
import math
import tempfile
import time
from typing import Any

from ponder.config import Config
from ponder.runner import Logger, Runner


class GoalReached(Exception):
    """Ends the run."""


def main() -> None:
    """Run one seed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--goal", type=float, required=True)
    parser.add_argument("--episodes", type=int, required=True)
    arguments = parser.parse_args()
    result = {"ready_at": math.inf}

    class StopAtGoal(Logger):
        paused = 0.0

        def log(self, metrics: dict[str, Any]) -> None:
            start, result["env_steps"] = time.time(), metrics["env_steps"]
            if runner.evaluate(arguments.episodes, search=False).return_mean >= arguments.goal:
                result["ready_at"] = start - self.paused
                raise GoalReached
            self.paused += time.time() - start

    config = Config.load(["cartpole_mcts"], [])
    with config.applied(), tempfile.TemporaryDirectory() as folder:
        options = {"evaluate_every": None, "logger_classes": [StopAtGoal]}
        runner = Runner(folder, seed=arguments.seed, **options)
        with contextlib.suppress(GoalReached):
            runner.run(config, quiet=True)
    print(json.dumps(result))


if __name__ == "__main__":
    main()
