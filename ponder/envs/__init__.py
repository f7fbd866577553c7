"""Environments that planners can look ahead in."""

from ponder.envs.cartpole import CartPole
from ponder.envs.cloning import cloneable
from ponder.envs.compiled import CompiledEnv, CompiledGame
from ponder.envs.connect import ConnectFour, TicTacToe
from ponder.envs.gym_adapter import GymAdapter
from ponder.envs.making import make
from ponder.envs.model_env import ModelEnv
from ponder.envs.mountain_car import MountainCar
from ponder.envs.open_spiel import OpenSpielEnv
from ponder.envs.parallel import ParallelWrapperDummy, ParallelWrapperSubProc
from ponder.envs.pendulum import Pendulum
from ponder.envs.snapshots import Snapshot, register_snapshot
from ponder.envs.sokoban import Sokoban, read_sokoban_levels

__all__ = [
    "CartPole",
    "CompiledEnv",
    "CompiledGame",
    "ConnectFour",
    "GymAdapter",
    "ModelEnv",
    "MountainCar",
    "OpenSpielEnv",
    "ParallelWrapperDummy",
    "ParallelWrapperSubProc",
    "Pendulum",
    "Snapshot",
    "Sokoban",
    "TicTacToe",
    "cloneable",
    "make",
    "read_sokoban_levels",
    "register_snapshot",
]
