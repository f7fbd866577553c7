"""Ponder's Gumbel search and mctx's, given the same noise, on random tabular worlds."""

import argparse
import json
import subprocess
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.common import print_table
from ponder import testing
from ponder.agents import GumbelMCTSAgent
from ponder.networks import Network

N_WORLDS, N_STATES, DISCOUNT = 200, 50, 0.95


class TableNetwork(Network):
    """Looks up each state's value and logits."""

    def __init__(self, values: np.ndarray, logits: np.ndarray) -> None:
        super().__init__(None)
        self._values, self._logits = values, logits

    def predict(self, inputs: np.ndarray) -> Any:
        return self._values[inputs, None], self._logits[inputs]


def search(tables: dict[str, np.ndarray], world: int, n_passes: int) -> tuple[Any, ...]:
    """Return the action, the improved policy, the root's visits and the noise that was drawn."""
    successors, rewards, values, logits = (table[world] for table in tables.values())
    transitions = {
        state: {a: (int(to), rewards[state, a], False) for a, to in enumerate(successors[state])}
        for state in range(N_STATES)
    }
    env = testing.TabularEnv(0, logits.shape[1], transitions)
    agent = GumbelMCTSAgent(n_passes, DISCOUNT, seed=world)
    testing.run_without_suspensions(agent.reset(env, 0))
    action, info = testing.run_with_network(agent.act(0), TableNetwork(values, logits))
    visits = [edge.visits for edge in agent.last_tree.root.edges]
    noise = np.float32([edge.statistics["gumbel"] for edge in agent.last_tree.root.edges])
    return action, info["action_histogram"], visits, noise


def compare(python: str, n_actions: int, n_passes: int) -> list[str]:
    """Count the worlds on which the two agree."""
    rng, shape = np.random.default_rng(0), (N_WORLDS, N_STATES, n_actions)
    tables = {
        "successors": rng.integers(N_STATES, size=shape),
        "rewards": rng.normal(size=shape),
        "values": rng.normal(size=shape[:2]),
        "logits": rng.normal(size=shape),
    }
    results = [search(tables, world, n_passes) for world in range(N_WORLDS)]
    actions, policies, visits, noise = map(np.array, zip(*results, strict=True))
    problem = {name: table.tolist() for name, table in (tables | {"noise": noise}).items()}
    problem |= {"discount": DISCOUNT, "n_passes": n_passes}
    command = [python, Path(__file__).parent / "peers/mctx_gumbel.py"]
    theirs = json.loads(subprocess.check_output(command, input=json.dumps(problem), text=True))
    return [
        f"{n_actions} × {n_passes}",
        f"{np.sum(actions == theirs['actions'])} of {N_WORLDS}",
        f"{np.all(visits == theirs['visits'], axis=1).sum()} of {N_WORLDS}",
        f"{np.abs(policies - theirs['policies']).max():.0e}",
    ]


def main() -> None:
    """Print the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", required=True, help="a Python that has mctx")
    python = parser.parse_args().peers
    print_table(
        ["actions × passes", "same action", "same visits", "largest gap in the improved policy"],
        (compare(python, *size) for size in ((2, 4), (5, 16), (7, 50), (24, 200))),
    )


if __name__ == "__main__":
    main()
