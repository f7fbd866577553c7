"""A network whose values are distributions over bins."""

from typing import Any

import gin
import numpy as np

from ponder.data import NetworkSignature, TensorSignature, nested
from ponder.data.nested import Nest
from ponder.data.signatures import VALUE
from ponder.networks.bins import Bins
from ponder.networks.inference import Export
from ponder.networks.inference.dense import Head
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
        self._bins = Bins(n_bins, limit)
        self._is_binned = [head == VALUE and not head.logits for head in self._outputs]
        self._outputs = self._where_binned(
            self._outputs, lambda _: TensorSignature((n_bins,), logits=True)
        )
        stages = (self._bins.decoding(),)
        self._decoded = tuple(Head(i, stages * flag) for i, flag in enumerate(self._is_binned))

    def predict(self, inputs: Nest) -> Nest:
        if dense := self._export().dense_model:
            outputs = dense.predict(dense.encode(inputs))
        else:
            outputs = self._where_binned(nested.leaves(super().predict(inputs)), self._bins.decode)
        return nested.rebuild(self.network_signature.output, outputs)

    def _export(self) -> Any:
        """Declare a dense model that decodes its own bins."""
        export = super()._export()
        return Export(export.dense_model.derive(self._decoded)) if export.dense_model else export

    def _labels(self, targets: list[Any]) -> list[np.ndarray]:
        return self._where_binned(super()._labels(targets), self._bins.encode)

    def _where_binned(self, heads: list[Any], convert: Any) -> list[Any]:
        pairs = zip(heads, self._is_binned, strict=True)
        return [convert(head) if is_binned else head for head, is_binned in pairs]
