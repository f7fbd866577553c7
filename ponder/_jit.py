"""Numba compilation with a disk cache that is never stale.

Numba's own cache watches only a kernel's file, so an edited callee elsewhere would
silently run old code. It also never hits for a kernel that closes over other kernels.
Here the cache key is a digest of all the code and constants that a kernel can reach.
"""

import hashlib
import types
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import Any, TypeVar, cast

import filelock
import numba
import numpy as np
from numba.core.caching import FunctionCache
from numba.extending import is_jitted

from ponder._notice import note_compilation

F = TypeVar("F", bound=Callable[..., Any])

_LIBRARIES = {"llvmlite", "numba", "numpy"}
_OPTIONS = {"nogil": True, "error_model": "numpy"}
_specialised: dict[Any, Callable[..., Any]] = {}


def kernel(function: F) -> F:
    """Compile a function that allocates nothing and is called from Python.

    Without Numba's runtime, handing arrays around costs no reference counting.
    """
    return _cached(function)


def inlined(function: F) -> F:
    """Compile a function that allocates nothing and only kernels call."""
    return _cached(function, forceinline=True, no_cpython_wrapper=True)


def accessor(function: F) -> F:
    """Paste a function into its callers, as one that returns records must be: a call copies them.

    A large function with one caller also compiles faster this way.
    """
    return cast(F, numba.njit(function, _nrt=False, inline="always", **_OPTIONS))


def user_function(function: F) -> F:
    """Compile a user's function for kernels to call. It may allocate."""
    plain = getattr(function, "py_func", function)
    # Indexing past an array is an error in Python, and must not corrupt a search.
    options = {"boundscheck": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(F, numba.njit(_renamed(plain), _nrt=True, forceinline=True, **options, **_OPTIONS))


def specialised(
    function: Any, example: tuple[Any, ...], params: Any, variant: Hashable
) -> Callable[..., Any]:
    """Return a kernel's code for arguments of exactly the example's types, which it won't check.

    Working out the types of dozens of nested arrays takes longer than a small search. So it is
    done once for each `variant` and type of `params`, which must decide all the rest.
    """
    key = function, numba.typeof(params), variant
    if key not in _specialised:
        _specialised[key] = function.compile(tuple(map(numba.typeof, example)))
    return _specialised[key]


def _cached(function: F, **options: bool) -> F:
    if function.__closure__:
        function = _renamed(function)
    dispatcher = numba.njit(function, _nrt=False, no_cfunc_wrapper=True, **options, **_OPTIONS)
    if Path(function.__code__.co_filename).is_file():
        dispatcher._cache = _ReachableCodeCache(function)
    return cast(F, dispatcher)


class _ReachableCodeCache(FunctionCache):
    """Locked, or two processes could each file their own code under one number."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        with self._lock():
            loaded = super().load_overload(sig, target_context)
        if loaded is None:
            note_compilation()
        return loaded

    def save_overload(self, sig: Any, data: Any) -> None:
        with self._lock():
            super().save_overload(sig, data)

    def _lock(self) -> filelock.BaseFileLock:
        return filelock.FileLock(Path(self.cache_path, "kernels.lock"))

    def _index_key(self, sig: Any, codegen: Any) -> tuple[Any, ...]:
        return sig, codegen.magic_tuple(), _digest(self._py_func)


def _renamed(function: Any) -> Any:
    """Copy a function under a name that holds its digest.

    Cached machine code is linked by name, so two variants must never share one.
    """
    copy = types.FunctionType(
        function.__code__,
        function.__globals__,
        function.__name__,
        function.__defaults__,
        function.__closure__,
    )
    copy.__qualname__ = f"{function.__name__}_{_digest(function)[:16]}"
    return copy


def _digest(function: Any) -> str:
    parts = _describe(function, set())
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()


def _describe(value: Any, seen: set[int]) -> Iterator[str]:
    """Spell out whatever about `value` Numba would freeze into machine code."""
    if is_jitted(value):
        yield repr(sorted(value.targetoptions.items()))
        value = value.py_func
    value = getattr(value, "_defn", value)  # The generator behind an intrinsic.
    if isinstance(value, types.FunctionType):
        yield value.__name__
        library = (value.__module__ or "").partition(".")[0]
        if id(value) not in seen and library not in _LIBRARIES:
            seen.add(id(value))
            yield from _describe_function(value, seen)
    elif isinstance(value, types.CodeType):
        yield value.co_code.hex()
        yield from _describe((value.co_names, value.co_consts), seen)
    elif isinstance(value, tuple):
        for item in value:
            yield from _describe(item, seen)
    elif isinstance(value, np.ndarray):
        yield f"{value.dtype}{value.shape}{hashlib.sha256(value.tobytes()).hexdigest()}"
    elif isinstance(value, int | float | complex | str | np.generic | np.dtype):
        yield repr(value)
    else:
        yield repr(getattr(value, "_fields", type(value).__name__))


def _describe_function(function: types.FunctionType, seen: set[int]) -> Iterator[str]:
    cells = tuple(cell.cell_contents for cell in function.__closure__ or ())
    yield from _describe((function.__code__, function.__defaults__, cells), seen)
    names = sorted(_names_in(function.__code__))
    scopes = [function.__globals__]
    scopes += [vars(cell) for cell in cells if isinstance(cell, types.ModuleType)]
    for scope in scopes:  # Grows as modules are met: `package.module.function`.
        for name in names:
            value = scope.get(name)
            if not isinstance(value, types.ModuleType):
                if value is not None:
                    yield from _describe((name, value), seen)
            elif value.__name__.partition(".")[0] not in _LIBRARIES and not any(
                vars(value) is known for known in scopes
            ):
                scopes.append(vars(value))


def _names_in(code: types.CodeType) -> set[str]:
    nested = (item for item in code.co_consts if isinstance(item, types.CodeType))
    return set(code.co_names).union(*map(_names_in, nested))
