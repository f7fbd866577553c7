"""What decides a run's results, as recorded for a resume to match."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ponder.config import Config, gin_state
from ponder.config.gin_state import Key
from ponder.config.syntax import summarise
from ponder.config.writing import describe, write_bindings

# The Runner's arguments that cannot change a run's results. Seed and length are checked apart.
FREE_ARGUMENTS = (
    *("batch_stepper_class", "checkpoint_seconds", "logger_classes"),
    *("output_dir", "resume", "seed", "n_epochs"),
)


class Settings(NamedTuple):
    """A run's config, and all that a resume must match.

    Attributes:
        values: A description of each essential argument and binding, by name.
        python_bindings: The names of those that gin held as objects, which the config cannot.
        unrecorded: The names whose values a run.json without `python_bindings` lacks.
    """

    config: Config
    values: dict[str, str]
    python_bindings: list[str]
    unrecorded: list[str]

    @classmethod
    def of(cls, config: Config | None, arguments: Mapping[str, str]) -> "Settings":
        """Combine a Runner's described arguments with `config`, or else with gin's bindings."""
        if config is not None:
            return cls(config, {**arguments, **essential_bindings(config.text)}, [], [])
        bindings = gin_state.bound()
        passed_over = _passed_over(bindings, arguments)
        text, unwritten = write_bindings(without=passed_over)
        objects = {
            str(key): describe(bindings[key])
            for key in unwritten
            if key not in passed_over and _is_essential(str(key))
        }
        values = {**objects, **arguments, **essential_bindings(text)}
        lost = [k for k, v in bindings.items() if k in passed_over or not gin_state.can_write(v)]
        return cls(Config(text), values, sorted(objects), list(map(str, lost)))


def essential_bindings(config_text: str) -> dict[str, str]:
    """Return the bindings that decide what a run computes, seed and length apart."""
    return {name: value for name, value in summarise(config_text).items() if _is_essential(name)}


def describe_arguments(init: Callable[..., None], arguments: Mapping[str, Any]) -> dict[str, str]:
    """Describe a Runner's arguments that decide its results and are not defaults, as bindings.

    A script may pass them directly, and then the run's config does not hold them.
    """
    return {
        f"Runner.{name}": describe(arguments[name])
        for name, parameter in inspect.signature(init).parameters.items()
        if name not in ("self", *FREE_ARGUMENTS) and arguments[name] != parameter.default
    }


def _is_essential(name: str) -> bool:
    is_free = name in [f"Runner.{argument}" for argument in FREE_ARGUMENTS]
    return not (is_free or name.partition(".")[0].endswith(("BatchStepper", "Logger")))


def _passed_over(bindings: Mapping[Key, Any], arguments: Mapping[str, str]) -> list[Key]:
    """List the Runner's bindings in whose place the script passed another value."""
    asked = {str(call._replace(scope=())) for call in gin_state.asked()}
    return [
        key
        for key, value in bindings.items()
        if (name := str(key)).startswith("Runner.") and _is_essential(name) and name not in asked
        if arguments.get(name) != describe(getattr(value, "scoped_configurable_fn", value))
    ]
