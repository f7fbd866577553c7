"""An env seen as a stack of layers: its wrappers, outermost first, then the simulator."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium

from ponder.envs.gym_adapter import GymAdapter
from ponder.envs.snapshots.base import Clock, OwnMethods, Snapshot
from ponder.envs.snapshots.registry import snapshot_for
from ponder.errors import PonderError, require_range

# Gymnasium's wrappers that may step the env inside them more or less than once.
_UNEVEN = {"AtariPreprocessing", "Autoreset", "MaxAndSkipObservation", "RepeatAction"}
_TRANSPARENT = {
    *("Wrapper", "ActionWrapper", "RewardWrapper", "NormalizeReward", "TimeLimit"),
    *("OrderEnforcing", "PassiveEnvChecker", "RecordEpisodeStatistics", "RecordVideo"),
}
_KEEP_REWARDS = (_TRANSPARENT - {"RewardWrapper", "NormalizeReward"}) | {"Cloneable", "_Duck"}


def layers_of(env: Any) -> list[Any]:
    """List an env's wrappers, outermost first, and then the env itself."""
    layers = [env]
    while _is_wrapper(layers[-1]):
        layers.append(layers[-1].env)
    return layers


def find_hook(layers: Sequence[Any], name: str) -> Callable[..., Any] | None:
    """Return the method of that name on the outermost layer that has one itself."""
    for layer in layers:
        if inspect.getattr_static(layer, name, None) is not None:
            if not callable(hook := getattr(layer, name)):
                raise PonderError(f"{type(layer).__name__}.{name} must be a method.")
            return hook
    return None


def keeps_observations(layer: Any) -> bool:
    """Tell whether a wrapper is known to pass observations on unchanged."""
    stepper = _class_that_steps(layer)
    return stepper.__module__.startswith("gymnasium.") and stepper.__name__ in _TRANSPARENT


class Stack:
    """The snapshots that together hold an env's whole state, random generators apart.

    Args:
        constants: Attributes that the general route should leave alone.
        chosen: Snapshots that are already made, by the `id` of their layer.

    Attributes:
        snapshots: One for each layer, down to the first that clones itself.
        clocks: The step counters that advance once with each step of the whole env.
    """

    def __init__(
        self, env: Any, constants: Sequence[str] = (), chosen: Mapping[int, Snapshot] | None = None
    ) -> None:
        self.layers = layers_of(env)
        self.snapshots: list[Snapshot] = []
        self.clocks: list[Clock] = []
        one_to_one = True
        for layer in self.layers:
            snapshot = (chosen or {}).get(id(layer))
            snapshot = snapshot or snapshot_for(layer, self.layers, constants)
            self.snapshots.append(snapshot)
            if snapshot.clock and one_to_one:
                self.clocks.append(snapshot.clock)
            one_to_one &= snapshot.bypassed or _steps_once(layer)
            if isinstance(snapshot, OwnMethods):
                break

    def save(self) -> list[Any]:
        """Save every layer."""
        return [snapshot.save() for snapshot in self.snapshots]

    def load(self, states: Sequence[Any]) -> None:
        """Restore every layer."""
        for snapshot, state in zip(self.snapshots, states, strict=True):
            snapshot.load(state)


def _is_wrapper(layer: Any) -> bool:
    return isinstance(layer, gymnasium.Wrapper | GymAdapter) or any(
        (cls.__module__, cls.__name__) == ("gym.core", "Wrapper") for cls in type(layer).__mro__
    )


def _steps_once(layer: Any) -> bool:
    stepper = _class_that_steps(layer)
    package = stepper.__module__.partition(".")[0]
    known = package in ("gymnasium", "gym", "minigrid", "ponder")
    return known and stepper.__name__ not in _UNEVEN


def _class_that_steps(layer: Any) -> type:
    return next((cls for cls in type(layer).__mro__ if "step" in vars(cls)), object)


def turn_reader(env: Any) -> Callable[[], int] | None:
    """Return a function that gives the player to move, or None if `env` is for one player."""
    if (to_play := find_hook(layers_of(env), "to_play")) is None:
        return None

    def read() -> int:
        if (player := to_play()) not in (0, 1):
            raise PonderError(f"to_play must return 0 or 1, not {player!r}.")
        return int(player)

    return read


def max_return_of(env: Any) -> float:
    """Return a game's `max_return`, or infinity if it has none or a wrapper may change it."""
    for layer in layers_of(env):
        if (bound := getattr(layer, "max_return", None)) is not None:
            require_range("max_return", bound, 0)
            return float(bound)
        if type(layer).__name__ not in _KEEP_REWARDS:
            break
    return math.inf
