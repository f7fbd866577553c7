"""The random generators that an env holds, and the ones that planners lend it."""

import random
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

GENERATOR_TYPES = (np.random.Generator, np.random.RandomState, random.Random)


class Slot(NamedTuple):
    """An attribute of an env or wrapper that holds a generator."""

    owner: Any
    name: str
    generator: Any


def find_generators(layers: Sequence[Any]) -> list[Slot]:
    """List `np_random` and every other generator that is an attribute of a layer."""
    getattr(layers[-1], "np_random", None)  # Gymnasium makes it on first use.
    return [
        Slot(layer, name, value)
        for layer in layers
        for name, value in getattr(layer, "__dict__", {}).items()
        if isinstance(value, GENERATOR_TYPES)
    ]


def install(slots: Sequence[Slot]) -> None:
    """Put each generator in its attribute."""
    for owner, name, generator in slots:
        owner.__dict__[name] = generator


def get_state(generator: Any) -> Any:
    """Read the state of any of the three kinds of generator."""
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state()
    return generator.getstate()


def set_state(generator: Any, state: Any) -> None:
    """Undo the draws made since `get_state`."""
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.setstate(state)


class Draws:
    """Generators that stand in for an env's own, and tell whether it used them.

    Each restarts from `seed` when it is first touched, so an imagined step is a pure
    function of its seed, and an env that draws nothing pays nothing.
    """

    def __init__(self) -> None:
        self.seed = 0
        self.used: list[type] = []
        self._generators: dict[type, Any] = {}

    def restart(self, seed: int) -> None:
        """Make the next draws follow from `seed`."""
        self.seed = seed
        self.used.clear()

    def like(self, generator: Any) -> Any:
        """Return the stand-in for generators of this kind."""
        return self.of_kind(next(k for k in GENERATOR_TYPES if isinstance(generator, k)))

    def of_kind(self, kind: type) -> Any:
        """Return the stand-in that is an instance of one of `GENERATOR_TYPES`."""
        if kind not in self._generators:
            self._generators[kind] = self._make(kind)
        return self._generators[kind]

    def _make(self, kind: type) -> Any:
        used = self.used
        bits = np.random.PCG64(0)
        bits_state: Any = bits.state

        def touch(generator: Any, name: str) -> Any:
            if name[0] != "_" and kind not in used:
                used.append(kind)
                if kind is np.random.Generator:
                    bits_state["state"]["state"] = self.seed
                    bits.state = bits_state
                else:
                    generator.seed((self.seed + GENERATOR_TYPES.index(kind)) % 2**32)
            return object.__getattribute__(generator, name)

        watched = type(kind.__name__, (kind,), {"__getattribute__": touch})
        generator = watched(bits) if kind is np.random.Generator else watched(0)
        if kind in used:
            used.remove(kind)
        return generator
