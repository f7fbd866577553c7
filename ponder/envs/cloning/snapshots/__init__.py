"""How each layer of an env, be it the simulator or a wrapper, is saved and restored."""

from ponder.envs.cloning.snapshots.base import Snapshot
from ponder.envs.cloning.snapshots.registry import register_snapshot

__all__ = ["Snapshot", "register_snapshot"]
