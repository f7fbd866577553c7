"""Model-based reinforcement learning: plain Python agents on a compiled search core."""

import importlib
from typing import Any

__all__ = ["arena", "evaluate", "load_run", "train"]


def __getattr__(name: str) -> Any:
    # On demand, so that importing one part of Ponder does not import the rest.
    if name in __all__:
        return getattr(importlib.import_module("ponder.runner"), name)
    raise AttributeError(f"module 'ponder' has no attribute {name!r}")
