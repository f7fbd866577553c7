"""Reducing any state to 64 bits that are equal for equal states."""

import enum
import random
import types
from collections import deque
from typing import Any

import gymnasium
import numpy as np

GENERATOR_TYPES = (np.random.Generator, np.random.RandomState, random.Random)
_BY_IDENTITY = (
    type,
    enum.Enum,
    types.FunctionType,
    types.MethodType,
    types.ModuleType,
    gymnasium.Env,
    gymnasium.Space,
)


def fingerprint(value: Any, _open: tuple[int, ...] = ()) -> int:
    """Hash a state by content, leaving out random generators.

    The result holds within one process. Numbers are hashed as text because Python's
    own hashes collide on small ones: `hash(-1) == hash(-2)`.
    """
    if isinstance(value, np.ndarray):
        if value.dtype.hasobject:
            return fingerprint(value.tolist(), _open)
        return hash((value.shape, value.tobytes()))
    if value is None or isinstance(value, bytes | str):
        return hash((value,))
    if isinstance(value, int | np.integer | np.bool_):
        return hash(str(int(value)))
    if isinstance(value, float | np.floating):
        return hash(str(int(value)) if value.is_integer() else float(value).hex())
    if isinstance(value, tuple):
        return hash(tuple([fingerprint(item, _open) for item in value]))
    if id(value) in _open:
        return _open.index(id(value))
    return _fingerprint_container(value, (*_open, id(value)))


def _fingerprint_container(value: Any, open_ids: tuple[int, ...]) -> int:
    if isinstance(value, list | deque):
        return fingerprint(tuple(value), open_ids)
    if isinstance(value, set | frozenset):
        return hash(frozenset(fingerprint(item, open_ids) for item in value))
    if isinstance(value, dict):
        if "bit_generator" in value:
            return 0
        return hash(frozenset(fingerprint(item, open_ids) for item in value.items()))
    if isinstance(value, GENERATOR_TYPES):
        return 0
    if isinstance(value, _BY_IDENTITY):
        return id(value)
    try:
        # What pickle would store: the class, its arguments, its fields and its items.
        recipe = value.__reduce_ex__(4)
    except TypeError:
        return hash(value)
    if isinstance(recipe, str):
        return hash(recipe)
    items = [tuple(part or ()) for part in recipe[3:5]]
    return fingerprint((type(value), *recipe[1:3], *items), open_ids)
