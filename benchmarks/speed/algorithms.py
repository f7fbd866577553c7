"""The algorithms in examples/, beside the built-in PUCT."""

import functools
from argparse import Namespace
from collections.abc import Iterator
from statistics import median
from typing import Any

from benchmarks.common import on_one_core, print_table, time_stepper, with_spread
from benchmarks.speed.beside_mctx import trained_cartpole
from benchmarks.speed.turns import SECONDS_A_TURN
from examples.ments import MENTS
from examples.ucb_v import UCBV
from ponder.agents import MCTSAgent
from ponder.batch_steppers import LocalBatchStepper
from ponder.envs import CartPole, ConnectFour
from ponder.planners import PUCT, PolicyValueNewLeafRater, RolloutNewLeafRater

N_TREES, N_PASSES = 16, 200


def users_algorithms(arguments: Namespace) -> None:
    """Whole episodes by users' algorithms, fused, on one core"""
    network = trained_cartpole()
    jobs = {
        "CartPole, trained network": (CartPole, PolicyValueNewLeafRater, 100.0),
        "Connect Four, rollouts": (ConnectFour, RolloutNewLeafRater, 2.0),
    }

    def stepper(env_class: Any, rater_class: Any, algorithm: Any) -> LocalBatchStepper:
        agent_class = functools.partial(MCTSAgent, algorithm, N_PASSES, 0.99, rater_class)
        made = LocalBatchStepper(
            env_class, agent_class, lambda: network, N_TREES, seed=0, n_threads=1
        )
        assert made.explain().search == "fused"
        made.run_episode_batch(None, time_limit=2)  # Compiles.
        return made

    def rows() -> Iterator[list[str]]:
        for job, (env_class, rater_class, return_range) in jobs.items():
            algorithms = PUCT(), UCBV(return_range), MENTS(temperature=return_range / 20)
            steppers = [stepper(env_class, rater_class, each) for each in algorithms]
            turns = [
                [time_stepper(s, SECONDS_A_TURN) for s in steppers] for _ in range(arguments.turns)
            ]
            rates = [[stats.n_passes / stats.seconds for stats in turn] for turn in turns]
            for column, (algorithm, stats) in enumerate(zip(algorithms, turns[0], strict=True)):
                yield [
                    job,
                    type(algorithm).__name__,
                    f"{median(turn[column] for turn in rates) / 1000:,.0f}",
                    with_spread((turn[column] / turn[0] for turn in rates), ".0%"),
                    f"{stats.total_depth / stats.n_passes:.1f}",
                ]

    with on_one_core():
        print_table(["job", "algorithm", "k passes/s", "of PUCT's rate", "depth"], rows())
