"""Ponder's own envs, all of them compiled."""
