"""Sokoban: its rules, level files and a level generator."""

from ponder.envs.sokoban.env import Sokoban
from ponder.envs.sokoban.files import read_sokoban_levels

__all__ = ["Sokoban", "read_sokoban_levels"]
