"""The general route: a copy of every attribute of a plain Python env or wrapper."""

import io
import pickle
import sys
import types
from collections.abc import Iterable, Sequence
from typing import Any

import gymnasium
import numpy as np

from ponder.envs.randomness import GENERATOR_TYPES
from ponder.envs.snapshots.base import Snapshot
from ponder.errors import CloneError

_FRAMEWORK = {
    *("spec", "metadata", "render_mode", "_np_random", "_np_random_seed"),
    *("_cached_spec", "_metadata", "_saved_kwargs", "_ezpickle_args", "_ezpickle_kwargs"),
    *("action_space", "observation_space", "_action_space", "_observation_space"),
}
_IMMUTABLE = {type(None), bool, int, float, complex, str, bytes, range}
_PLAIN = {*_IMMUTABLE, tuple, list, dict, set, np.ndarray}
_DISPLAY_PACKAGES = {"matplotlib", "pygame", "pyglet", "tkinter"}
_LARGE_BYTES = 4096


class Attributes(Snapshot):
    """Pickles a layer's attributes, keeping the references between them.

    Each attribute is a separate piece of one pickle, and a piece that has not changed
    is shared with the last snapshot, so constant tables are stored once.

    Args:
        layers: The env's other layers. References to them are kept, not copied.
        constants: Attributes to leave alone.
        counters: Attributes to leave out of keys.
    """

    route = "attributes"

    def __init__(
        self,
        env: Any,
        layers: Sequence[Any],
        constants: Iterable[str] = (),
        counters: Iterable[str] = (),
    ) -> None:
        super().__init__(env)
        if getattr(type(env), "__slots__", ()):
            raise CloneError(_advice(f"{type(env).__name__} has __slots__"))
        self._skipped = _FRAMEWORK.union(constants, () if env is layers[-1] else ["env"])
        self._counters = set(counters)
        self._shared = list(layers)
        self._shared_index = {id(layer): index for index, layer in enumerate(layers)}
        self._large: dict[str, bytes] = {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._shared_index = {id(value): index for index, value in enumerate(self._shared)}

    def save(self) -> Any:
        scalars: dict[str, Any] = {}
        others: dict[str, Any] = {}
        for name, value in self.live().items():
            (scalars if type(value) in _IMMUTABLE else others)[name] = value
        pieces = self._dump(others)
        large = {name: data for name, data in pieces if len(data) > _LARGE_BYTES}
        if large.keys() != self._large.keys():
            self._large = large
            pieces = self._dump(others)
            large = {name: data for name, data in pieces if name in large}
        self._large = large
        return scalars, pieces

    def load(self, state: Any) -> None:
        scalars, pieces = state
        values = dict(scalars)
        if pieces:
            unpickler = pickle.Unpickler(io.BytesIO(b"".join(d for _, d in pieces)))
            unpickler.persistent_load = self._dereference  # type: ignore[method-assign]
            values |= {name: unpickler.load() for name, _ in pieces}
        attributes = vars(self.env)
        for name in self.live():
            del attributes[name]
        # What is left is skipped: a window that has since opened must stay.
        attributes |= {k: v for k, v in values.items() if k not in attributes}

    def key(self, state: Any) -> Any:
        # Equal values can pickle differently, so small ones are compared by content.
        large = {name: data for name, data in state[1] if len(data) > _LARGE_BYTES}
        return {
            name: large.get(name, value)
            for name, value in self.live().items()
            if name not in self._counters
        }

    def live(self) -> dict[str, Any]:
        """Return the attributes that make up the layer's state, uncopied."""
        return {
            name: value
            for name, value in vars(self.env).items()
            if name not in self._skipped and not _is_outside_state(value)
        }

    def _dump(self, values: dict[str, Any]) -> list[tuple[str, bytes]]:
        if not values:
            return []
        file = io.BytesIO()
        pickler = pickle.Pickler(file, pickle.HIGHEST_PROTOCOL)
        pickler.persistent_id = self._reference  # type: ignore[method-assign]
        pieces = []
        # Large pieces go first, where a change in a small one cannot renumber them.
        for name in sorted(values, key=lambda name: (name not in self._large, name)):
            try:
                pickler.dump(values[name])
            except Exception as error:
                part = f"{type(self.env).__name__}.{name}"
                raise CloneError(_advice(f"{part} cannot be copied ({error})")) from error
            data = file.getvalue()
            file.seek(0)
            file.truncate()
            pieces.append((name, self._large[name] if data == self._large.get(name) else data))
        return pieces

    def _reference(self, value: Any) -> int | str | None:
        """Name an object that a snapshot refers to and does not copy."""
        if type(value) in _PLAIN:
            return None
        if id(value) in self._shared_index:
            return self._shared_index[id(value)]
        if isinstance(value, np.dtype):
            return value.str if value.kind in "biufc" else None
        if isinstance(value, gymnasium.utils.EzPickle):
            raise TypeError(f"a copy of {type(value).__name__} would be a fresh env")
        if isinstance(value, type | types.FunctionType):
            if _is_importable(value):
                return None
        elif not (
            type(value) is object  # A sentinel, which is nothing but its identity.
            or isinstance(value, gymnasium.Space | types.ModuleType)
            or _is_outside_state(value)
        ):
            return None
        self._shared_index[id(value)] = len(self._shared)
        self._shared.append(value)
        return len(self._shared) - 1

    def _dereference(self, reference: int | str) -> Any:
        if isinstance(reference, str):
            return np.dtype(reference)
        if reference >= len(self._shared):
            raise CloneError("This state is from another env, and refers to its objects.")
        return self._shared[reference]


class Extended(Snapshot):
    """For a subclass of a known env: the known snapshot, and all other attributes."""

    def __init__(self, known: Snapshot, rest: Attributes) -> None:
        super().__init__(known.env)
        self.known, self.rest = known, rest
        self.route = f"{known.route} + {rest.route}"
        self.restores_picture = known.restores_picture
        self.resample_hidden = known.resample_hidden

    def save(self) -> Any:
        return self.known.save(), self.rest.save()

    def load(self, state: Any) -> None:
        self.known.load(state[0])
        self.rest.load(state[1])

    def key(self, state: Any) -> Any:
        return self.known.key(state[0]), self.rest.key(state[1])


def _is_outside_state(value: Any) -> bool:
    if type(value) in _PLAIN:
        return False
    package = type(value).__module__.partition(".")[0]
    return isinstance(value, GENERATOR_TYPES) or package in _DISPLAY_PACKAGES


def _is_importable(value: Any) -> bool:
    return getattr(sys.modules.get(value.__module__), value.__qualname__, None) is value


def _advice(problem: str) -> str:
    return (
        f"Cannot clone the env: {problem}. If steps never change it, name it in "
        "`constants=`. Otherwise give the env clone_state and restore_state, or see "
        "ponder.envs.register_snapshot."
    )
