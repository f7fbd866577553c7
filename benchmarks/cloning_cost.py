"""What a simulation costs on Gymnasium's own CartPole-v1, beside a bare step."""

import functools
import time
from statistics import median

import gymnasium

from benchmarks.common import puct_stepper, time_stepper, use_one_core
from ponder import envs


def bare_step_seconds(n_episodes: int = 1000) -> float:
    """Time `step` on `gymnasium.make("CartPole-v1")`, leaving the resets out."""
    env, total = gymnasium.make("CartPole-v1"), 0.0
    actions = (0, 1) * 8
    for episode in range(n_episodes):
        env.reset(seed=episode % 2)
        start = time.perf_counter()
        for action in actions:
            env.step(action)
        total += time.perf_counter() - start
    return total / (n_episodes * len(actions))


def main() -> None:
    """Print the figures, each the median of five turns."""
    use_one_core()
    stepper = puct_stepper(64, 50, functools.partial(envs.make, "CartPole-v1"))
    turns = [(time_stepper(stepper, seconds=1), bare_step_seconds()) for _ in range(5)]
    step = median(seconds for _, seconds in turns)
    row = median(stats.network_seconds / stats.network_rows for stats, _ in turns)
    print(f"bare step {step * 1e6:.1f} µs, network row {row * 1e6:.2f} µs")
    for name, count in (("pass", "n_passes"), ("network row", "network_rows")):
        cost = median(stats.seconds / getattr(stats, count) for stats, _ in turns)
        print(f"search, per {name}: {cost * 1e6:.1f} µs, or {cost / (step + row):.2f}× their sum")


if __name__ == "__main__":
    main()
