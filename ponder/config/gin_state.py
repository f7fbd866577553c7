"""Gin's global state. Its internals are used only here and in `_workers/pickling.py`."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from gin import config as internals

_STATE = ("_CONFIG", "_IMPORTS", "_OPERATIVE_CONFIG", "_SINGLETONS", "_CONFIG_IS_LOCKED")


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Start from no bindings, and put the caller's back afterwards."""
    with _replaced({name: type(getattr(internals, name))() for name in _STATE}):
        yield


@contextlib.contextmanager
def includes_read_by(reader: Callable[[str], Any]) -> Iterator[None]:
    """Open every included file with `reader`, which is given the name as written."""
    readers = [(reader, lambda name: True)]
    with _replaced({"_FILE_READERS": readers, "_LOCATION_PREFIXES": [""]}):
        yield


def configurable_names() -> list[str]:
    """List the shortest name of everything that a config can refer to."""
    registry = internals._REGISTRY
    return [registry.minimal_selector(name) for name, _ in registry.items()]


def parameter_names(selector: str) -> list[str]:
    """List the parameters of the configurable of that name."""
    configurable = internals._REGISTRY.get_match(selector)
    return list(inspect.signature(configurable.wrapped).parameters) if configurable else []


def module_of(selector: str) -> str:
    """Return the module that the configurable of that name is registered under."""
    return getattr(internals._REGISTRY.get_match(selector), "module", None) or ""


def is_constant(name: str) -> bool:
    """Tell whether `%name` was defined in Python, with `gin.constant`."""
    return bool(internals._CONSTANTS.matching_selectors(name))


@contextlib.contextmanager
def _replaced(values: dict[str, Any]) -> Iterator[None]:
    before = {name: getattr(internals, name) for name in values}
    vars(internals).update(values)
    try:
        yield
    finally:
        vars(internals).update(before)
