"""Checking bound values against the annotations of Ponder's classes and functions.

Users' own annotations are not enforced, nor are their classes checked: those need not inherit.
"""

import inspect
import numbers
import types
from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import Any, Literal, Union, get_args, get_origin

from ponder.config import gin_state
from ponder.config.gin_state import MACRO, Key, Reference
from ponder.data import Episode, nested
from ponder.errors import suggestion

# The factories that are annotated to make anything, and a method that their product needs.
_METHODS = {
    "env_class": "render",
    "agent_class": "solve",
    "network_class": "predict",
    "model_network_class": "predict",
    "trainer_class": "train_epoch",
    "model_trainer_class": "train_epoch",
    "batch_stepper_class": "run_episode_batch",
    "callback_classes": "on_real_step",
}
# The parameters that take a nest, and what each of its leaves is.
_LEAVES: dict[str, Any] = {
    "target": Callable[[Episode], Any] | None,
    "other_targets": Callable[[Episode], Any] | None,
    "loss_weights": float | None,
}
_WORDS: dict[Any, str] = {
    bool: "True or False",
    int: "an integer",
    float: "a number",
    str: "text in quotes",
    types.NoneType: "None",
    Callable: "a class or a function (@Name, with no quotes and no parentheses)",
    Mapping: "a dict",
}
_NUMBERS = {int: numbers.Integral, float: numbers.Real}


def find_mismatch(key: Key, bindings: Mapping[Key, Any]) -> str | None:
    """Say why a binding does not suit its parameter, if it does not."""
    if not gin_state.is_built_in(key.selector):
        return None
    parameters, name = _parameters(key.selector), key.selector.rpartition(".")[2]
    if key.parameter not in parameters:
        # Gin lets any name through to **kwargs, which only a function can have a use for.
        if not inspect.isclass(gin_state.configurable(key.selector)):
            return None
        return f"{name} has no parameter {key.parameter!r}.{suggestion(key.parameter, parameters)}"
    parameter, value = parameters[key.parameter], _expanded(bindings[key], bindings)
    if repr(value).startswith("@torch.optim.") and value.evaluate:
        return f"{key} takes no parentheses after {repr(value)[:-2]}, since the network calls that."
    if key.parameter == "seed" and isinstance(value, int) and value < 0:
        return f"{key} must be at least 0, not {value}."
    annotation, parts = parameter.annotation, [value]
    if annotation is Any and key.parameter in _LEAVES:
        annotation, parts = _LEAVES[key.parameter], nested.leaves(value)
    elif annotation is parameter.empty and type(parameter.default) is float:
        # Keras has no annotations. It takes schedules for some numbers, but never text.
        annotation = float if isinstance(value, str) else Any
    misfits = (part for part in parts if not _fits(part, annotation, key.parameter))
    return next((_explain(key, part, annotation) for part in misfits), None)


def _explain(key: Key, value: Any, annotation: Any) -> str:
    problem = f"{key} must be {_in_words(annotation)}, not {value!r:.80}."
    if not _takes_references(annotation):
        return problem
    if _fits(_as_users(value), annotation, key.parameter):
        problem = f"{value!r:.80} is the wrong kind of thing for {key}."
    choices = [
        repr(reference)
        for reference in (Reference(name, False) for name in gin_state.configurable_names())
        if _is_built_in(reference)
        and any(_fits(form, annotation, key.parameter) for form in (reference, [reference]))
    ]
    return f"{problem} Ponder has {', '.join(sorted(choices))}." if choices else problem


def _parameters(selector: str) -> dict[str, inspect.Parameter]:
    """List a configurable's named parameters, with those that it hands to its base class."""
    found = gin_state.configurable(selector)
    parameters: dict[str, inspect.Parameter] = {}
    is_own_class = inspect.isclass(found) and selector.startswith("ponder.")
    for owner in found.__mro__[:-1] if is_own_class else [found]:
        own = inspect.signature(owner).parameters.values()
        named = {p.name: p for p in own if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        parameters = named | parameters
        if len(named) == len(own):
            break
    return parameters


def _expanded(value: Any, bindings: Mapping[Key, Any]) -> Any:
    if isinstance(value, Reference) and value.configurable.selector == MACRO:
        key = Key(tuple(value.scopes), MACRO, "value")
        return _expanded(bindings[key], bindings) if key in bindings else value
    if type(value) in (list, tuple):
        return type(value)(_expanded(part, bindings) for part in value)
    return value


def _as_users(value: Any) -> Any:
    """Put a callable that suits any role in place of each uncalled reference."""
    if type(value) in (list, tuple):
        return list(map(_as_users, value))
    return callable if isinstance(value, Reference) and not value.evaluate else value


def _fits(value: Any, annotation: Any, parameter: str) -> bool:
    kind, arguments = get_origin(annotation) or annotation, get_args(annotation)
    if kind in (Union, types.UnionType):
        return any(_fits(value, option, parameter) for option in arguments)
    if kind is not Literal and not _is_class(kind):
        return True
    if isinstance(value, Reference):
        target, is_built_in = value.configurable.wrapped, _is_built_in(value)
        if not value.evaluate:
            return kind is Callable and (not is_built_in or _suits(target, arguments, parameter))
        if not (is_built_in and inspect.isclass(target)):
            return True  # Only the call can tell what it returns.
        return kind is not Literal and issubclass(target, kind)
    if kind is Literal:
        return value in arguments
    if kind is bool:
        return value in (True, False)
    if kind in (Sequence, tuple):
        return (
            isinstance(value, list | tuple)
            and (kind is Sequence or ... in arguments or len(value) == len(arguments))
            and all(_fits(part, arguments[0], parameter) for part in value)
        )
    return isinstance(value, _NUMBERS.get(kind, kind))


def _suits(target: Any, callable_arguments: tuple[Any, ...], parameter: str) -> bool:
    """Tell whether a built-in class or function can fill a `Callable[inputs, result]`."""
    inputs, result = callable_arguments or (..., Any)
    if inspect.isclass(target):
        if parameter in _METHODS:
            return hasattr(target, _METHODS[parameter])
        return _is_class(result) and issubclass(target, result)
    if parameter.endswith(("_class", "_classes")):
        return parameter == "env_class" and target.__module__.startswith("ponder.envs")
    if inputs is ...:
        return True
    needed = [p for p in inspect.signature(target).parameters.values() if p.default is p.empty]
    return [_bare(p.annotation) for p in needed] == list(map(_bare, inputs))


def _bare(annotation: Any) -> Any:
    return get_origin(annotation) or annotation


def _is_class(annotation: Any) -> bool:
    return inspect.isclass(annotation) and annotation not in (Any, inspect.Parameter.empty)


def _is_built_in(reference: Reference) -> bool:
    return gin_state.is_built_in(reference.configurable.selector)


def _takes_references(annotation: Any) -> bool:
    return _bare(annotation) is Callable or any(map(_takes_references, get_args(annotation)))


def _in_words(annotation: Any) -> str:
    kind, arguments = _bare(annotation), get_args(annotation)
    if kind in (Union, types.UnionType):
        return " or ".join(
            _in_words(option) for option in arguments if _bare(option) is not PathLike
        )
    if kind is Literal:
        return " or ".join(map(repr, arguments))
    if kind in (Sequence, tuple):
        length = "" if kind is Sequence or ... in arguments else f" of {len(arguments)}"
        return f"a list{length}, each item {_in_words(arguments[0])}"
    return _WORDS.get(kind, f"of type {getattr(kind, '__name__', kind)}")
