"""The interface of an env that can be planned on."""

import abc
import sys
import traceback
from collections.abc import Mapping
from typing import Any

import gymnasium

from ponder.envs.masks import warn_if_unseen
from ponder.errors import PonderError

NO_LIMIT = sys.maxsize // 2  # The steps left in an episode that has no time limit.


class ModelEnv(gymnasium.Env[Any, Any], abc.ABC):
    """A Gymnasium env that can be saved and restored.

    Inheriting is optional: any env with these two methods will do. It should draw its
    randomness from `self.np_random`, which planners replace while they imagine.

    Planners also use these methods where an env has them:

    - `action_masks()`: one flag for each action, true if it is legal, or a mask in one of
      Gymnasium's or sb3-contrib's formats.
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
    """Reset an env for an episode, and return its observation."""
    observation, info = checked_reset(env, **({} if seed is None else {"seed": seed}))
    warn_if_unseen(env, observation, info)
    return observation


def checked_reset(env: Any, **arguments: Any) -> tuple[Any, Any]:
    """Return `env.reset(**arguments)`, or say that the env speaks the old API."""
    one_value = "The env's reset does not give (observation, info)"
    try:
        result = env.reset(**arguments)
    except (TypeError, ValueError) as error:
        for name in ("seed", "options"):
            if f"unexpected keyword argument '{name}'" in str(error):
                raise _old_api_error(f"The env's reset takes no {name}") from error
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        if "unpack" in str(error) and isinstance(frame.f_locals.get("self"), gymnasium.Wrapper):
            raise _old_api_error(one_value) from error
        raise
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
        raise _old_api_error(one_value)
    return result


def checked_step(env: Any, action: Any) -> tuple[Any, Any, Any, Any, Any]:
    """Return `env.step(action)`, or say that the env speaks the old API."""
    try:
        observation, reward, terminated, truncated, info = env.step(action)
    except ValueError as error:
        refuse_old_step(error)
        raise
    return observation, reward, terminated, truncated, info


def refuse_old_step(error: Exception) -> None:
    """Explain `error` if a caller of `step`, which may be a wrapper, got four values from it."""
    if type(error) is ValueError and "unpack (expected 5, got 4)" in str(error):
        raise _old_api_error("The env's step gives four values") from error


def _old_api_error(problem: str) -> PonderError:
    return PonderError(
        f"{problem}. It must follow Gymnasium: reset(seed=..., options=...) gives (observation, "
        "info), and step gives five values. Wrap an env of the old gym API in "
        "ponder.envs.GymAdapter, which cloneable does for a subclass of gym.Env."
    )
