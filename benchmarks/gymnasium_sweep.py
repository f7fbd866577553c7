"""Tries every id that Gymnasium registers, and checks its snapshots by replay."""

import collections
import pickle
import warnings
from typing import Any

import gymnasium

from benchmarks.common import print_table
from ponder import envs
from ponder.errors import CloneError

N_TRIALS, N_STEPS = 5, 100


def transcript(env: Any, actions: list[Any]) -> list[bytes]:
    """Return each step's observation, reward and flags as bytes."""
    steps = []
    for action in actions:
        *result, _ = env.step(action)
        steps.append(pickle.dumps(result))
        if result[2] or result[3]:
            break
    return steps


def is_exact(env: Any) -> bool:
    """Clone mid-episode, play, wander off, restore and replay."""
    env.action_space.seed(0)
    for trial in range(N_TRIALS):
        env.reset(seed=trial)
        for _ in range(5 * trial):
            if any(env.step(env.action_space.sample())[2:4]):
                env.reset()
        state = env.clone_state()
        actions = [env.action_space.sample() for _ in range(N_STEPS)]
        original = transcript(env, actions)
        env.restore_state(state)
        transcript(env, actions[::-1][:10])
        env.restore_state(state)
        if transcript(env, actions) != original:
            return False
    return True


def verdict(id: str) -> tuple[str, str]:
    """Return how an id fares, and its snapshot route."""
    try:
        gymnasium.make(id).reset()
    except Exception:
        return "Gymnasium cannot make it here", "–"
    try:
        env = envs.make(id)
    except CloneError:
        return "refused", "–"
    return "exact" if is_exact(env) else "SILENTLY WRONG", env.stack.snapshots[-1].route


def main() -> None:
    """Print the table."""
    warnings.simplefilter("ignore")
    groups = collections.defaultdict(list)
    for id in list(gymnasium.registry):  # Copied before any plugin can add to it.
        groups[verdict(id)].append(id)
    print_table(
        ["result", "route", "count", "ids"],
        ([*key, len(ids), ", ".join(ids)] for key, ids in sorted(groups.items())),
    )


if __name__ == "__main__":
    main()
