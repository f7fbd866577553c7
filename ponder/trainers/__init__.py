"""Trainers: they turn episodes into targets, keep them, and train a network on them."""

from ponder.trainers import targets
from ponder.trainers.base import Trainer
from ponder.trainers.dynamics import DynamicsTrainer
from ponder.trainers.muzero import MuZeroTrainer
from ponder.trainers.prioritized import PrioritizedReplay
from ponder.trainers.replay import BalancedReplay, UniformReplay
from ponder.trainers.replay_buffer import TransitionBuffer
from ponder.trainers.supervised import SupervisedTrainer
from ponder.trainers.symmetries import Symmetry, grid_symmetries
from ponder.trainers.td import TDTrainer

__all__ = [
    "BalancedReplay",
    "DynamicsTrainer",
    "MuZeroTrainer",
    "PrioritizedReplay",
    "SupervisedTrainer",
    "Symmetry",
    "TDTrainer",
    "Trainer",
    "TransitionBuffer",
    "UniformReplay",
    "grid_symmetries",
    "targets",
]
