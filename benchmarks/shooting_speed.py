"""MPPI beside pytorch-mppi on one core, and how rollouts and buffers scale."""

import argparse
import functools
import subprocess
import time
import timeit
import tracemalloc
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.common import print_table, use_one_core
from ponder import testing
from ponder.agents import MPPIAgent
from ponder.batch_steppers import LocalBatchStepper
from ponder.data import TensorSignature
from ponder.envs import Pendulum
from ponder.trainers import PrioritizedReplay, TransitionBuffer, UniformReplay

N_MOVES = 200


def compare(peer: subprocess.Popen[str], n_samples: int, horizon: int) -> list[str]:
    """Take turns at one whole episode each. Both add white noise of 1 N m, once a move."""
    agent_class = functools.partial(MPPIAgent, n_samples, horizon)
    stepper = LocalBatchStepper(Pendulum, agent_class, None, 1, seed=0)
    # Ponder does not roll out past the episode's end, and is credited only with its steps.
    n_steps = n_samples * sum(min(horizon, left) for left in range(1, N_MOVES + 1))
    turns = []
    for _ in range(8):
        start = time.perf_counter()
        stepper.run_episode_batch(None)
        ours = n_steps / (time.perf_counter() - start)
        print(n_samples, horizon, file=peer.stdin, flush=True)
        turns.append((ours, float(peer.stdout.readline())))
    ours, theirs = map(median, zip(*turns[1:], strict=True))
    return [
        f"{n_samples:,} × {horizon}",
        f"{ours / 1e6:.1f}",
        f"{theirs / 1e6:.1f}",
        f"{ours / theirs:.1f}×",
    ]


def rollout_memory(horizon: int) -> list[str]:
    """Measure what one move of 1,000 rollouts allocates at its peak."""
    agent, env = MPPIAgent(1000, horizon), Pendulum(None)
    observation, _ = env.reset(seed=0)
    testing.run_without_suspensions(agent.reset(env, observation))
    tracemalloc.start()
    testing.run_without_suspensions(agent.act(observation))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return [f"{horizon:,}", f"{peak / 1e6:.2f}", f"{peak / (1000 * horizon * 4):.1f}"]


def buffer_costs(capacity: int) -> list[str]:
    """Time adding 200 rows to a full buffer, and sampling 256."""
    rows = np.ones((200, 8))
    plain = TransitionBuffer(True, capacity, 0, 8, 8)
    batch = dict.fromkeys(plain._data_key, rows)
    operations = [(functools.partial(plain.add_data, batch), plain.get_data)]
    for replay_class in (UniformReplay, PrioritizedReplay):
        replay = replay_class(TensorSignature((8,)), capacity)
        operations.append((functools.partial(replay.add, rows), replay.sample))
    cells = [f"{capacity:,}"]
    for add, sample in operations:
        for _ in range(capacity // len(rows)):
            add()
        timers = add, functools.partial(sample, 256)
        costs = (min(timeit.repeat(timer, number=200, repeat=5)) / 200 for timer in timers)
        cells.append(" / ".join(f"{cost * 1e6:.0f}" for cost in costs))
    return cells


def main() -> None:
    """Print the tables."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", required=True, help="a Python that has pytorch-mppi")
    command = [parser.parse_args().peers, Path(__file__).parent / "peers/pytorch_mppi_pendulum.py"]
    use_one_core()
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as peer:
        print_table(
            ["samples × horizon", "Ponder, M steps/s", "pytorch-mppi, M steps/s", "ratio"],
            (compare(peer, *size) for size in ((100, 15), (500, 30), (1000, 30), (10_000, 30))),
        )
    print_table(
        ["horizon", "peak MB", "in copies of the action sequences"],
        map(rollout_memory, (30, 300, 3000)),
    )
    print_table(
        ["capacity", "`TransitionBuffer`, µs", "`UniformReplay`", "`PrioritizedReplay`"],
        map(buffer_costs, (10_000, 100_000, 1_000_000)),
    )


if __name__ == "__main__":
    main()
