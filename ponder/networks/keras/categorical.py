"""A network whose values are distributions over bins."""

from typing import Any

import gin

from ponder.data import NetworkSignature
from ponder.networks.bins import Bins
from ponder.networks.keras.network import KerasNetwork


@gin.configurable
class CategoricalNetwork(KerasNetwork):
    """A `KerasNetwork` that predicts each value as logits over bins, as MuZero does.

    Agents and trainers still see one number. `model_fn` is asked for the logits.

    Args:
        limit: The largest magnitude that a value can have.
        kwargs: As for `KerasNetwork`.
    """

    __module__ = "ponder.networks.categorical"  # Its released name.

    def __init__(
        self,
        network_signature: NetworkSignature,
        n_bins: int = 51,
        limit: float = 300.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(network_signature, **kwargs)
        self._bin_values(Bins(n_bins, limit))
