"""Environments that planners can look ahead in."""

from ponder.envs.cartpole import CartPole
from ponder.envs.cloning import cloneable, make
from ponder.envs.compiled import CompiledEnv
from ponder.envs.model_env import ModelEnv
from ponder.envs.snapshots import Snapshot, register_snapshot

__all__ = [
    "CartPole",
    "CompiledEnv",
    "ModelEnv",
    "Snapshot",
    "cloneable",
    "make",
    "register_snapshot",
]
