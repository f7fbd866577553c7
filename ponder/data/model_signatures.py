"""What the learned models ask of their networks."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np
from gymnasium import spaces

from ponder.data import nested
from ponder.data.actions import Actions, actions_of
from ponder.data.signatures import VALUE, TensorSignature, space_signature, zeros
from ponder.errors import PonderError, require_count


@dataclasses.dataclass(frozen=True)
class _ModelSignature:
    observation_space: Any
    action_space: Any

    @functools.cached_property
    def actions(self) -> Actions:
        """The actions. The network reads a number, or a row scaled to [-1, 1]."""
        return actions_of(self.action_space)


@dataclasses.dataclass(frozen=True)
class DynamicsSignature(_ModelSignature):
    """A network that predicts what a step does to a flat observation.

    `member`, in [0, 1), picks one network of an ensemble. `mean` and `deviation` describe
    the observation's change and then the reward. `ending` is the chance of termination.
    """

    def __post_init__(self) -> None:
        space = self.observation_space
        if not (isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating)):
            raise PonderError(
                f"EnsembleModel predicts observations that are a Box of floats, not {space}. "
                "LatentModel takes any."
            )

    @property
    def size(self) -> int:
        """The length of a flat observation."""
        return math.prod(self.observation_space.shape)

    @property
    def input(self) -> dict[str, Any]:
        return {
            "observation": TensorSignature((self.size,)),
            "action": self.actions.signature,
            "member": TensorSignature(()),
        }

    @property
    def output(self) -> dict[str, Any]:
        outcome = TensorSignature((self.size + 1,))
        return {"mean": outcome, "deviation": outcome, "ending": VALUE}


@dataclasses.dataclass(frozen=True)
class LatentSignature(_ModelSignature):
    """A network that maps an observation, or a latent row and an action, to a latent row.

    `is_root` says which of the two a row asks for, so that both kinds can share a batch.
    """

    latent_size: int

    def __post_init__(self) -> None:
        require_count("latent_size", self.latent_size, minimum=2)

    @property
    def input(self) -> dict[str, Any]:
        return {
            "is_root": TensorSignature((), bool),
            "observation": space_signature(self.observation_space),
            "latent": TensorSignature((self.latent_size,)),
            "action": self.actions.signature,
        }

    @property
    def output(self) -> dict[str, Any]:
        return {"latent": TensorSignature((self.latent_size,)), "reward": VALUE}

    def request(self, n: int, **given: Any) -> dict[str, Any]:
        """Make a batch of inputs from `observation`, or from `latent` and `action`."""
        return self._blank(n) | given | {"is_root": np.full(n, "observation" in given)}

    def _blank(self, n: int) -> dict[str, Any]:
        return nested.map_leaves(lambda row: np.broadcast_to(row, (n, *row.shape[1:])), self._row)

    @functools.cached_property
    def _row(self) -> dict[str, Any]:
        return zeros(self.input, 1)
