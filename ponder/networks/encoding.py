"""Turning raw observations into the float arrays that a model reads."""

from collections import OrderedDict
from typing import Any

import numpy as np
import optree
from numpy.typing import NDArray

from ponder.data import TensorSignature, nested
from ponder.data.nested import Nest
from ponder.errors import PonderError


def encoded_signature(signature: Nest) -> Nest:
    """Describe a model's input: float32, labels one-hot, text and the like left out."""
    if isinstance(signature, dict):
        parts = {key: encoded_signature(part) for key, part in signature.items()}
        kept = {key: part for key, part in parts.items() if nested.leaves(part)}
        # The leaves of an OrderedDict come in its own order, and those of a dict sorted.
        return OrderedDict(kept) if isinstance(signature, OrderedDict) else kept
    if isinstance(signature, tuple | list):
        return tuple(filter(nested.leaves, map(encoded_signature, signature)))
    if not signature.is_numeric:
        return None
    if signature.categories is not None:
        return TensorSignature((*signature.shape, len(signature.categories)))
    return TensorSignature(signature.shape or (1,))


def keys_of(mapping: dict[Any, Any]) -> list[Any]:
    """List a dict's keys in the order of its leaves."""
    return optree.tree_structure(mapping).entries()


class Encoder:
    """Encodes batches of one signature as the leaves of its `encoded_signature`."""

    def __init__(self, signature: Nest) -> None:
        self._signature = signature
        self._tensors: list[TensorSignature] = nested.leaves(signature)
        if not any(tensor.is_numeric for tensor in self._tensors):
            raise PonderError(
                "A network cannot read these observations: they hold no Box, Discrete, "
                "MultiDiscrete or MultiBinary part."
            )

    def __call__(self, inputs: Nest) -> list[NDArray[np.float32]]:
        if isinstance(self._signature, TensorSignature):
            return [_encode(self._signature, inputs)]
        try:
            batches = nested.leaves_like(self._signature, inputs)
        except ValueError as error:
            raise PonderError(f"The network's input is nested wrongly: {error}") from None
        return [
            _encode(tensor, batch)
            for tensor, batch in zip(self._tensors, batches, strict=True)
            if tensor.is_numeric
        ]


def _encode(tensor: TensorSignature, batch: np.ndarray) -> NDArray[np.float32]:
    batch = np.asarray(batch)
    if batch.shape[1:] != tensor.shape or not batch.ndim:
        raise PonderError(
            f"The network's input has the wrong shape: expected a batch of "
            f"{tensor.shape}, got {batch.shape}."
        )
    if (labels := tensor.categories) is not None:
        one_hot = batch[..., None] == np.arange(labels.start, labels.stop)
        if np.count_nonzero(one_hot) != batch.size:
            stray = batch[~one_hot.any(axis=-1)][0]
            raise PonderError(f"The observation {stray} is outside its space, {labels}.")
        return one_hot.astype(np.float32)
    encoded = batch.astype(np.float32, copy=False)
    if tensor.scale != 1:
        encoded = encoded * np.float32(tensor.scale)
    return encoded if tensor.shape else encoded[:, None]
