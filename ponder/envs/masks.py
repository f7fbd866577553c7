"""Reading the legal actions of a real env."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ponder.data.actions import DiscreteActions
from ponder.envs.stack import find_hook, layers_of
from ponder.errors import PonderError


def find_mask_hook(layers: Sequence[Any]) -> Callable[[], Any] | None:
    """Return an env's own `action_masks`, as opposed to one that relays `info`."""
    own = [layer for layer in layers if not getattr(type(layer), "_relays_masks", False)]
    return find_hook(own, "action_masks")


def legal_actions(env: Any, actions: DiscreteActions) -> NDArray[np.bool_]:
    """Return one flag for each action number, true if it is legal now."""
    hook = find_hook(layers_of(env), "action_masks")
    return np.ones(actions.n, bool) if hook is None else actions.mask(hook())


def empty_mask_error() -> PonderError:
    """Make the error for a real state with no legal action."""
    return PonderError(
        "The env's action mask is empty, but its episode has not ended. A state with "
        "no legal action must be terminal."
    )
