"""Trainers: they turn episodes into targets, keep them, and train a network on them."""

from ponder.trainers import targets
from ponder.trainers.base import Trainer
from ponder.trainers.replay import BalancedReplay, UniformReplay
from ponder.trainers.supervised import SupervisedTrainer
from ponder.trainers.td import TDTrainer

__all__ = [
    "BalancedReplay",
    "SupervisedTrainer",
    "TDTrainer",
    "Trainer",
    "UniformReplay",
    "targets",
]
