"""The interface of an env that can be planned on."""

import abc
from typing import Any

import gymnasium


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
