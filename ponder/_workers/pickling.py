"""Pickling that carries gin along: its bindings, and the wrappers that read them.

Gin's own text form drops bound objects that are not literals, and cannot name classes
from a script or a notebook. So the bindings travel as objects.
"""

import copy
import importlib
import inspect
import io
import pickle
import sys
import types
from typing import Any, NamedTuple

import cloudpickle
import gin
from gin import config as internals

from ponder.errors import PonderError


def dumps(value: Any, what: str) -> bytes:
    """Pickle anything that a worker may need, lambdas and local classes included."""
    file = io.BytesIO()
    try:
        _Pickler(file, pickle.HIGHEST_PROTOCOL).dump(value)
    except (TypeError, pickle.PicklingError, AttributeError, ValueError) as error:
        raise PonderError(
            f"{what} cannot be pickled to cross to or from a worker: {error}"
        ) from error
    return file.getvalue()


class GinState(NamedTuple):
    """A process's gin bindings, each pickled by itself, with its imports and its scope."""

    modules: list[str]
    bindings: dict[tuple[str, str], dict[str, Any]]
    scope: list[str]

    @classmethod
    def capture(cls) -> "GinState":
        """Take the bindings that are in force now."""
        imports = sorted(statement.module for statement in internals._IMPORTS)
        bindings = {
            key: {
                name: _portable(value, f"The binding {key[1]}.{name}")
                for name, value in own.items()
            }
            for key, own in internals._CONFIG.items()
        }
        return cls([name for name in imports if name in sys.modules], bindings, gin.current_scope())

    def install(self) -> None:
        """Put them in force for the rest of this process's life."""
        for module in self.modules:
            importlib.import_module(module)
        internals._CONFIG.update(self.bindings)


def gin_calls() -> list[tuple[str, str, str]]:
    """List the scope, configurable and parameter of each argument that gin was left to give."""
    return [(*key, name) for key, own in internals._OPERATIVE_CONFIG.items() for name in own]


def n_gin_calls() -> int:
    """Count them, which is quick enough for every env step."""
    return sum(map(len, internals._OPERATIVE_CONFIG.values()))


def note_gin_calls(calls: list[tuple[str, str, str]]) -> None:
    """Add the bindings that a worker used to this process's operative config."""
    for scope, selector, name in calls:
        if name in (bound := internals._get_bindings(selector, scope.split("/"))):
            internals._OPERATIVE_CONFIG.setdefault((scope, selector), {})[name] = bound[name]


def _portable(value: Any, what: str) -> Any:
    if _is_literal(value):
        return value
    try:
        return _Deferred(dumps(value, what))
    except PonderError as error:
        return _Deferred(error)  # It matters only if a worker uses it.


def _is_literal(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return all(map(_is_literal, value.items() if type(value) is dict else value))
    return value is None or type(value) in (bool, int, float, str)


class _Deferred:
    """A binding that is unpickled on first use, so that workers import only what they need.

    Gin hands out a bound value by deep-copying it.
    """

    def __init__(self, pickled: bytes | PonderError) -> None:
        self._pickled = pickled

    def __deepcopy__(self, memo: Any) -> Any:
        if isinstance(self._pickled, PonderError):
            raise self._pickled
        if not hasattr(self, "_value"):
            self._value = pickle.loads(self._pickled)
        return copy.deepcopy(self._value, memo)


class _Reference:
    """`@function` or `@function()`, with no need for the function to be registered."""

    def __init__(self, function: Any, evaluate: bool) -> None:
        self._function, self._evaluate = function, evaluate

    def __deepcopy__(self, memo: Any) -> Any:
        return self._function() if self._evaluate else self._function


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, internals.ConfigurableReference):
            if value.configurable.wrapped is internals._retrieve_constant:
                return copy.copy, (copy.deepcopy(value),)
            return _Reference, (value.scoped_configurable_fn, value.evaluate)
        if _is_unimportable_gin_wrapper(value):
            # By value, it would bring along its own dead copy of gin's globals.
            held = inspect.getclosurevars(value).nonlocals
            if value.__code__.co_name == "scoping_wrapper":
                return _scoped, (held["fn_or_cls"], held["scope_components"])
            names = ("fn", "name", "selector", "allowlist", "denylist")
            return _configurable, tuple(held.get(name) for name in names)
        return super().reducer_override(value)


def _is_unimportable_gin_wrapper(value: Any) -> bool:
    if not isinstance(value, types.FunctionType) or value.__globals__ is not vars(internals):
        return False
    if value.__code__.co_name not in ("gin_wrapper", "scoping_wrapper"):
        return False
    found: Any = None if value.__module__ == "__main__" else sys.modules.get(value.__module__)
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is not value


def _scoped(function: Any, scope: list[str]) -> Any:
    configurable = types.SimpleNamespace(wrapper=function, selector=None)
    return internals._decorate_with_scope(configurable, scope)


def _configurable(function: Any, *details: Any) -> Any:
    return internals._make_gin_wrapper(function, function, *details)
