"""Reading an env's legal actions."""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from numpy.typing import NDArray

from ponder.data.actions import Actions
from ponder.envs.stack import find_hook, layers_of
from ponder.errors import PonderError

Mask = NDArray[np.bool_]


class MaskReader:
    """Finds the masks of a stack of layers: from `action_masks`, or else from `info`.

    Attributes:
        hook: The env's own `action_masks`, if it has one.
        witness: The outermost `Cloneable`, which remembers the latest `info`.
    """

    def __init__(self, layers: Sequence[Any], actions: Actions) -> None:
        self._actions = actions
        relays = [getattr(type(layer), "_relays_masks", False) for layer in layers]
        own = [layer for layer, relay in zip(layers, relays, strict=True) if not relay]
        self.witness = layers[relays.index(True)] if any(relays) else None
        self.hook = find_hook(own, "action_masks")
        # A wrapper that renumbers the actions hides the meaning of the masks inside it.
        self._renumberer = None
        for layer in own:
            if find_hook([layer], "action_masks") or _writes_its_own_steps(layer):
                break
            if (
                isinstance(layer, gymnasium.ActionWrapper)
                and type(layer).__name__ != "StickyAction"
            ):
                self._renumberer = type(layer).__name__

    def current(self) -> Mask | None:
        """Return the real state's mask, or None if every action is legal."""
        return self.read(self.witness.latest[1] if self.witness else None)

    def legal(self) -> Mask:
        """Return the real state's mask, even if it allows every action."""
        mask = self.current()
        return np.ones(self._actions.n, bool) if mask is None else mask

    def read(self, reported: Any) -> Mask | None:
        """Return the mask after a step whose `info["action_mask"]` was `reported`."""
        given = self.hook() if self.hook else reported if self.witness else None
        if given is not None and self._renumberer:
            if np.all(given):
                return None
            raise PonderError(
                f"{self._renumberer} changes the actions, so the env's mask no longer applies. "
                "Give that wrapper an action_masks method."
            )
        return None if given is None else self._actions.mask(given)


def legal_actions(env: Any, actions: Actions) -> Mask:
    """Return one flag for each action number, true if it is legal now."""
    return MaskReader(layers_of(env), actions).legal()


def empty_mask_error() -> PonderError:
    """Make the error for a real state with no legal action."""
    return PonderError(
        "The env's action mask is empty, but its episode has not ended. A state with "
        "no legal action must be terminal."
    )


def _writes_its_own_steps(layer: Any) -> bool:
    """Tell whether a layer may be the source of the masks in `info`."""
    return not getattr(type(layer), "step", print).__module__.startswith("gymnasium.")
