"""Networks that are made of several Keras networks."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from ponder.data import NetworkSignature
from ponder.networks.base import Network, PathLike
from ponder.networks.keras.architectures import mlp
from ponder.networks.keras.network import KerasNetwork
from ponder.networks.keras.saving import restore_networks, save_networks
from ponder.streams import derive_seeds

ModelFn = Callable[[NetworkSignature], Any]


def part_settings(model_fn: ModelFn | None, hidden_sizes: Sequence[int]) -> dict[str, Any]:
    """Return a part's arguments, shielded from bindings that suit only an agent's network."""
    plain = {"value_scale": 1.0, "head_initializer": "glorot_uniform"}
    model_fn = model_fn or functools.partial(mlp, hidden_sizes=hidden_sizes, **plain)
    return {"model_fn": model_fn, "loss": None, "loss_weights": None, "seed": None}


class CompositeNetwork(Network):
    """Its params and its saved state are those of its parts, and any `statistics`."""

    network_signature: Any

    def __init__(self, network_signature: Any, parts: list[KerasNetwork], seed: int | None) -> None:
        super().__init__(network_signature)
        self._parts = parts
        self._statistics: list[np.ndarray] = []
        if seed is not None:
            self.reseed(seed)

    @property
    def params(self) -> tuple[list[Any], list[np.ndarray]]:
        """A copy of each part's weights, and of the statistics."""
        return [part.params for part in self._parts], copy.deepcopy(self._statistics)

    @params.setter
    def params(self, params: tuple[list[Any], list[np.ndarray]]) -> None:
        for part, weights in zip(self._parts, params[0], strict=True):
            part.params = weights
        self._statistics = copy.deepcopy(params[1])

    def reseed(self, seed: int) -> None:
        for part, own in zip(self._parts, derive_seeds(seed, n=len(self._parts)), strict=True):
            part.reseed(own)

    def clone(self) -> Self:
        """Return an independent network that predicts the same."""
        twin = copy.copy(self)
        twin._parts = [part.clone() for part in self._parts]
        return twin

    def save(self, path: PathLike) -> None:
        save_networks(path, self._parts, self._statistics)

    def restore(self, path: PathLike) -> None:
        self._statistics = restore_networks(path, self._parts, self._statistics)
