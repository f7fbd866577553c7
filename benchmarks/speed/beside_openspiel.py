"""UCT with rollouts on Connect Four, beside OpenSpiel's C++ bot."""

import functools
import sys
from argparse import Namespace

from benchmarks.common import OpeningAgent, on_one_core, print_table
from benchmarks.speed.turns import HEADER, PEERS, take_turns
from ponder.batch_steppers import LocalBatchStepper
from ponder.envs import ConnectFour
from ponder.planners import uct

N_PASSES = 1000


def connect_four(arguments: Namespace) -> None:
    """Connect Four on one core, from the empty board, with one rollout a pass"""
    # OpenSpiel's constant of 2 is for returns from -1 to 1, and Ponder's qualities span 0 to 1.
    agent_class = functools.partial(
        OpeningAgent, N_PASSES, 1.0, selection_rule=uct, exploration_weight=1.0, reuse_subtree=False
    )
    stepper = LocalBatchStepper(ConnectFour, agent_class, None, 1, seed=0)
    stepper.run_episode_batch(None, n_moves=1)
    command = [sys.executable, PEERS / "openspiel_connect_four.py", N_PASSES]
    with on_one_core():
        turns = take_turns(stepper, command, 2 * arguments.turns - 1)
    print_table(["trees × passes", *HEADER], [[f"1 × {N_PASSES:,}", *turns.cells()]])
