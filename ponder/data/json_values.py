"""Writing arrays and Python's containers as JSON, exactly, so that loading unpickles nothing."""

import base64
from typing import Any

import numpy as np
from gymnasium.spaces import GraphInstance

from ponder.errors import PonderError

_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}


def to_json(value: Any) -> Any:
    """Return a copy made of JSON values. All but scalars become `[kind, *contents]`.

    A subclass of a container is written as its base class.
    """
    match value:
        case np.ndarray() | np.generic() if value.dtype.kind in "biufcSUMm" and value.itemsize:
            kind = "array" if isinstance(value, np.ndarray) else "scalar"
            return [kind, value.dtype.str, value.shape, base64.b64encode(value.tobytes()).decode()]
        case None | int() | float() | str():
            return value
        case bytes():
            return ["bytes", base64.b64encode(value).decode()]
        case dict():
            return ["dict", *map(to_json, value.items())]
        case GraphInstance():
            return ["graph", *map(to_json, value)]
    for kind, container in _SEQUENCES.items():
        if isinstance(value, container):
            return [kind, *map(to_json, value)]
    raise PonderError(
        "A checkpoint holds numbers, text, arrays, and tuples, lists, sets and dicts of them, "
        f"but not {type(value).__name__}."
    )


def from_json(value: Any) -> Any:
    """Rebuild what `to_json` was given."""
    match value:
        case ["array" | "scalar" as kind, dtype, shape, data]:
            array = np.frombuffer(base64.b64decode(data), dtype).reshape(shape).copy()
            return array if kind == "array" else array[()]
        case ["bytes", data]:
            return base64.b64decode(data)
        case ["dict", *items]:
            return dict(map(from_json, items))
        case ["graph", *parts]:
            return GraphInstance(*map(from_json, parts))
        case [kind, *items]:
            return _SEQUENCES[kind](map(from_json, items))
    return value
