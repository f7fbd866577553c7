"""Writing the bindings in force as a config, and telling which ones text cannot hold."""

import math
import re
from collections.abc import Collection
from typing import Any

import gin
import numpy as np

from ponder.config import gin_state
from ponder.config.gin_state import Key


def write_bindings(without: Collection[Key] = ()) -> tuple[str, list[Key]]:
    """Return the text, and the bindings that are not in it.

    `gin.config_str` alone drops, with no notice, each value whose `repr` it cannot read.
    """
    bindings = {key: _as_literal(value) for key, value in gin_state.bound().items()}
    kept = {k: v for k, v in bindings.items() if k not in without and gin_state.can_write(v)}
    with gin_state.rebound(kept):
        return gin.config_str(), [key for key in bindings if key not in kept]


def describe(value: Any) -> str:
    """Describe a Python object in words that are the same in the next process."""
    return re.sub(r" at 0x\w+", "", repr(value))


class _Infinity(float):
    def __repr__(self) -> str:
        return "1e999" if self > 0 else "-1e999"


def _as_literal(value: Any) -> Any:
    if isinstance(value, np.number | np.bool_ | np.str_):
        value = value.item()
    if isinstance(value, float) and math.isinf(value):
        return _Infinity(value)
    if type(value) in (list, tuple):
        return type(value)(map(_as_literal, value))
    if type(value) is dict:
        return dict(map(_as_literal, value.items()))
    # A user's class may be in a script, where a config could not find it.
    if callable(value) and (selector := gin_state.selector_of(value) or "").startswith("ponder."):
        name = selector.rpartition(".")[2]
        return gin_state.Reference(
            name if gin_state.full_selector(name) == selector else selector, False
        )
    return value
