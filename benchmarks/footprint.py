"""Peak memory, memory over a long episode, and how time grows with the trees."""

import functools
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

import psutil

from benchmarks.common import print_table, puct_stepper, run_ponder, time_stepper, use_one_core
from ponder import testing
from ponder.agents import DeterministicMCTSAgent, StochasticMCTSAgent
from ponder.envs import CartPole
from ponder.models import ClonedModel, CompiledModel
from ponder.planners import ValueNetworkNewLeafRater

N_STEPS = 5000


class EndlessCartPole(CartPole):
    """Never falls, so that any agent lasts, and no state repeats."""

    @staticmethod
    def transition(state: Any, action: int, params: Any, stream: Any) -> tuple[float, bool]:
        state[0] = 0.5 * state[0] + action
        state[1] += 1e-4
        return 1.0, False


def episode_memory(name: str, agent: Any) -> list[str]:
    """Return the resident megabytes at every thousandth step of one episode."""
    env = EndlessCartPole(max_episode_steps=None)
    observation, _ = env.reset(seed=0)
    testing.run_without_suspensions(agent.reset(env, observation))
    row = [name]
    for step in range(1, N_STEPS + 1):
        action, _ = testing.run_with_dummy_network(agent.act(observation))
        observation, *_ = env.step(action)
        if step % 1000 == 0:
            row.append(f"{psutil.Process().memory_info().rss / 1e6:.1f}")
    return row


def batch_seconds(n_trees: int) -> float:
    """Return the median time of a batch at 50 passes."""
    stepper = puct_stepper(n_trees, 50)
    runs = [time_stepper(stepper, seconds=0.5) for _ in range(5)]
    return median(n_trees * stats.seconds / stats.n_passes for stats in runs)


def main() -> None:
    """Print the figures."""
    with tempfile.TemporaryDirectory() as folder:
        usage = run_ponder("train", "cartpole_mcts", "--seed=0", "--output-dir", Path(folder))
    print(f"Peak memory of cartpole_mcts: {usage.peak_bytes / 1e9:.2f} GB\n")

    use_one_core()
    stochastic = functools.partial(
        StochasticMCTSAgent, new_leaf_rater_class=ValueNetworkNewLeafRater
    )
    agents = {
        "deterministic": DeterministicMCTSAgent,
        "stochastic": stochastic,
        "stochastic graph": functools.partial(stochastic, graph_mode=True),
    }
    print_table(
        ["MB at step", *(f"{step:,}" for step in range(1000, N_STEPS + 1, 1000))],
        (
            episode_memory(f"{name}, {model.__name__}", agent(20, model_class=model, seed=0))
            for name, agent in agents.items()
            for model in (CompiledModel, ClonedModel)
        ),
    )
    print(f"640 trees take {batch_seconds(640) / batch_seconds(64):.1f}× the time of 64")


if __name__ == "__main__":
    main()
