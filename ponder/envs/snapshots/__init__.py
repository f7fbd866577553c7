"""How each layer of an env, be it the simulator or a wrapper, is saved and restored."""

from ponder.envs.snapshots.base import Snapshot
from ponder.envs.snapshots.registry import register_snapshot

__all__ = ["Snapshot", "register_snapshot"]
