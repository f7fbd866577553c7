"""The interface of an env that can be planned on."""

import abc
from typing import Any

import gymnasium

from ponder.errors import PonderError


class ModelEnv(gymnasium.Env[Any, Any], abc.ABC):
    """A Gymnasium env that can be saved and restored.

    Inheriting is optional: any env with these two methods will do. It should draw its
    randomness from `self.np_random`, which planners replace while they imagine.

    Planners also use these methods where an env has them:

    - `action_masks()`: one flag for each action, true if it is legal.
    - `state_key()`: a hashable that is equal for equal states, whatever the RNG and
      step counters hold.
    - `resample_hidden(rng)`: redraws what the player cannot see.
    """

    @abc.abstractmethod
    def clone_state(self) -> Any:
        """Return a picklable state that later steps leave unchanged."""

    @abc.abstractmethod
    def restore_state(self, state: Any) -> Any:
        """Go back to `state`, which stays reusable, and return its observation."""


def reset_env(env: Any, seed: int | None) -> Any:
    """Reset an env and return its observation, or say that it speaks the old API."""
    advice = (
        f"{type(env).__name__} must follow Gymnasium: reset(seed=...) gives (observation, info), "
        "and step gives five values. Pass an old gym env through ponder.envs.cloneable."
    )
    try:
        result = env.reset() if seed is None else env.reset(seed=seed)
    except TypeError as error:
        if "unexpected keyword argument 'seed'" in str(error):
            raise PonderError(advice) from None
        raise
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise PonderError(advice)
    return result[0]
