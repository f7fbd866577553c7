"""Environments that planners can look ahead in."""

from ponder.envs.cartpole import CartPole
from ponder.envs.cloning import cloneable
from ponder.envs.compiled import CompiledEnv
from ponder.envs.gym_adapter import GymAdapter
from ponder.envs.making import make
from ponder.envs.model_env import ModelEnv
from ponder.envs.mountain_car import MountainCar
from ponder.envs.parallel import ParallelWrapperDummy, ParallelWrapperSubProc
from ponder.envs.pendulum import Pendulum
from ponder.envs.snapshots import Snapshot, register_snapshot

__all__ = [
    "CartPole",
    "CompiledEnv",
    "GymAdapter",
    "ModelEnv",
    "MountainCar",
    "ParallelWrapperDummy",
    "ParallelWrapperSubProc",
    "Pendulum",
    "Snapshot",
    "cloneable",
    "make",
    "register_snapshot",
]
