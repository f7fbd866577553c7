"""A digest of everything that Numba can reach from a function, and so freeze into its code."""

import dis
import enum
import functools
import gc
import hashlib
import inspect
import operator
import sys
import sysconfig
import types
from collections import defaultdict
from typing import Any

import numba
import numpy as np
from numba.core import imputils
from numba.core.extending import _Intrinsic
from numba.core.typing import templates
from numba.experimental.jitclass.base import JitClassType
from numba.extending import is_jitted
from numba.np.ufunc.dufunc import DUFunc
from numba.np.ufunc.gufunc import GUFunc

_LIBRARIES = {"llvmlite", "numba", "numba_cuda", "numpy"}
_STDLIB = sysconfig.get_path("stdlib")
_LITERALS = int, float, complex, str, bytes, bytearray, range, slice, np.dtype, types.NoneType
# All that decides what code does. Where it stands in its file does not.
_CODE_FIELDS = (
    *("co_code", "co_consts", "co_names", "co_varnames", "co_freevars", "co_exceptiontable"),
    *("co_argcount", "co_posonlyargcount", "co_kwonlyargcount", "co_flags"),
)


def digest(*values: Any) -> str:
    """Hash the values, with all the code and constants that can be reached from them."""
    return hashlib.sha256("\n".join(_Description(values).words).encode()).hexdigest()


class _Description:
    """Spells out whatever Numba could freeze into machine code, alike in every process.

    A module, class or other object can be passed anywhere before an attribute is read from it.
    So each that is met is described by all its attributes that any code that is met names.
    """

    def __init__(self, values: tuple[Any, ...]) -> None:
        self.words: list[str] = []
        self._seen: dict[int, tuple[int, Any]] = {}  # Holding each value keeps its id from reuse.
        self._names = {"__call__", "__getattr__", "__init__", "__wrapped__"}
        self._owners: list[tuple[Any, set[str]]] = []  # Each with the names looked up so far.
        typing, lowering = templates.builtin_registry, imputils.builtin_registry
        self._extensions = _extensions(
            len(typing.globals), len(typing.attributes), len(lowering.functions)
        )
        self._add((values, self._extensions.get(operator)))
        while unread := [pair for pair in self._owners if len(pair[1]) < len(self._names)]:
            for owner, read in unread:
                names = sorted((self._names - read).intersection(dir(owner)))
                read |= self._names
                self._add(tuple((name, _attribute(owner, name)) for name in names))

    def _add(self, value: Any) -> None:
        parts: tuple[Any, ...] = ()
        if type(value) is tuple:
            word, parts = str(len(value)), value
        elif isinstance(value, np.ndarray | np.generic):
            word = f"{value.dtype}{value.shape}{hashlib.sha256(value.tobytes()).hexdigest()}"
        elif isinstance(value, _LITERALS) and not isinstance(value, enum.Enum):
            word = repr(value)
        elif id(value) in self._seen:
            word = f"#{self._seen[id(value)][0]}"
        else:
            self._seen[id(value)] = len(self._seen), value
            parts = *self._parts(value), *self._extensions.get(id(value), ())
            word = str(len(parts))
        self.words.append(f"{type(value).__name__} {word}")
        for part in parts:
            self._add(part)

    def _parts(self, value: Any) -> tuple[Any, ...]:
        """Return the values that decide what `value` means to Numba."""
        match value:
            case enum.Enum():
                return type(value), value.name, value.value
            case enum.EnumMeta():
                return tuple(value.__members__.items())
            case tuple():
                return type(value), *value
            case list():
                return tuple(value)
            case dict():
                return tuple(value.items())
            case set() | frozenset():
                return tuple(sorted(map(digest, value)))
            case types.CodeType():
                return self._code_parts(value)
            case staticmethod() | classmethod() | types.MethodType():
                return value.__func__, getattr(value, "__self__", None)
            case property():
                return value.fget, value.fset
            case functools.partial():
                return value.func, value.args, value.keywords
            case numba.types.Type():
                return _type_parts(value)
            case types.FunctionType() if not _is_library(value):
                return self._function_parts(value)
            case _ if compiled := _compiled_parts(value):
                return compiled
            case type() if hasattr(value, "_fields"):  # A named tuple.
                named: Any = value
                return named.__name__, named._fields, getattr(named.__new__, "__defaults__", None)
        is_named = isinstance(value, type | types.ModuleType | np.ufunc) or inspect.isroutine(value)
        if not (is_named and _is_library(value)):
            self._owners.append((value, set()))
        return (_module_of(value), getattr(value, "__name__", None)) if is_named else ()

    def _code_parts(self, code: types.CodeType) -> tuple[Any, ...]:
        names = _names_in(code)
        self._names |= names
        methods = [self._extensions[name] for name in sorted(names & self._extensions.keys())]
        return *(getattr(code, field) for field in _CODE_FIELDS), methods

    def _function_parts(self, function: types.FunctionType) -> tuple[Any, ...]:
        scope, code = function.__globals__, function.__code__
        used = {name: scope[name] for name in sorted(_globals_in(code) & scope.keys())}
        cells = [gc.get_referents(cell) for cell in function.__closure__ or ()]  # Some are empty.
        defaults = function.__defaults__, function.__kwdefaults__
        # Loading cached code imports the modules that it was compiled from, by name.
        return function.__module__, function.__qualname__, code, defaults, cells, used


def _attribute(owner: Any, name: str) -> Any:
    """Read an attribute, running none of its owner's code."""
    value = inspect.getattr_static(owner, name, None)
    is_slot = isinstance(value, types.MemberDescriptorType)
    return getattr(owner, name, None) if is_slot else value


def _names_in(code: types.CodeType) -> set[str]:
    """Return the names that could be attributes, counting strings for the sake of `getattr`."""
    strings = (item for item in code.co_consts if isinstance(item, str) and item.isidentifier())
    return {*code.co_names, *strings}


@functools.cache
def _globals_in(code: types.CodeType) -> set[str]:
    loaded = {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}
    nested = (item for item in code.co_consts if isinstance(item, types.CodeType))
    return loaded.union(*map(_globals_in, nested))


def _type_parts(kind: Any) -> tuple[Any, ...]:
    """Return a Numba type's name, the Python class behind it, and the types inside it."""
    inner = [getattr(kind, name, None) for name in ("instance_class", "types", "dtype")]
    return kind.name, *inner


def _compiled_parts(value: Any) -> tuple[Any, ...]:
    """Return the code and options behind what one of Numba's decorators made, if `value` is."""
    if is_jitted(value):
        declared = [] if value._can_compile else value.nopython_signatures
        declared = [(*signature.args, signature.return_type) for signature in declared]
        return value.py_func, sorted(value.targetoptions.items()), value.locals, declared
    if isinstance(value, JitClassType):
        made = value.class_type
        return made.struct, made.jit_methods, made.jit_props, made.jit_static_methods
    if isinstance(value, DUFunc):
        options = sorted(value._dispatcher.targetoptions.items())
        return value._dispatcher.py_func, options, value._frozen and value.types
    if isinstance(value, GUFunc):
        return value.gufunc_builder.py_func, value.signature, value._frozen and value.types
    return (value._defn,) if isinstance(value, _Intrinsic) else ()


@functools.lru_cache(maxsize=1)
def _extensions(*registry_sizes: int) -> dict[Any, list[Any]]:
    """Find what users have registered with `overload` and its like, which no code refers to.

    Each is listed under its function's id or its attribute's name. Any code may use an operator,
    so those are all listed under the module `operator`.
    """
    typing = templates.builtin_registry
    found = [(target, lowering) for lowering, target, _ in imputils.builtin_registry.functions]
    for target, kind in typing.globals:
        for template in getattr(kind, "templates", ()):
            found.append((target, getattr(template, "_overload_func", None)))
    found += [
        (t._attr, t._overload_func) for t in typing.attributes if hasattr(t, "_overload_func")
    ]
    extensions = defaultdict(list)
    for target, function in found:
        if function and not _is_library(function):
            key: Any = operator if _module_of(target) == "_operator" else id(target)
            extensions[target if isinstance(target, str) else key].append(function)
    return dict(extensions)


def _module_of(value: Any) -> str:
    if isinstance(value, types.ModuleType):
        return value.__name__
    return getattr(value, "__module__", None) or type(value).__module__


def _is_library(value: Any) -> bool:
    """Tell whether `value` is Python's, NumPy's or Numba's, whose names say all about them."""
    # A wrapper may have taken the `__module__` of a library's function.
    is_function = isinstance(value, types.FunctionType)
    name = value.__globals__.get("__name__", "") if is_function else _module_of(value)
    package = name.partition(".")[0]
    if package in sys.stdlib_module_names:  # Unless a user's file has taken the name.
        return getattr(sys.modules.get(package), "__file__", _STDLIB).startswith(_STDLIB)
    return package in _LIBRARIES
