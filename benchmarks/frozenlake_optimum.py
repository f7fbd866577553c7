"""The best success rate on the slippery FrozenLake within its time limit."""

import gymnasium
import numpy as np


def main() -> None:
    """Solve the finite-horizon problem by dynamic programming."""
    env = gymnasium.make("FrozenLake-v1")
    table, limit = env.unwrapped.P, env.spec.max_episode_steps
    values = np.zeros(len(table))
    for _ in range(limit):
        values = np.array(
            [
                max(
                    sum(p * (reward + values[to] * (not done)) for p, to, reward, done in outcomes)
                    for outcomes in table[state].values()
                )
                for state in table
            ]
        )
    print(f"optimal success rate within {limit} steps: {values[0]:.4f}")


if __name__ == "__main__":
    main()
