"""Sokoban: its rules, level files and a level generator."""

from ponder.envs.builtin.sokoban.env import Sokoban
from ponder.envs.builtin.sokoban.files import read_sokoban_levels

__all__ = ["Sokoban", "read_sokoban_levels"]
