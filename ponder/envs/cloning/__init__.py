"""Saving and restoring any env, and proving that this is exact."""

from ponder.envs.cloning.wrapper import Cloneable, EnvState, cloneable, plannable

__all__ = ["Cloneable", "EnvState", "cloneable", "plannable"]
