"""Predicting without a framework's overhead. Nothing here knows any framework.

A network declares how it predicts by defining `_export()`, which returns an `Export`.
"""

from typing import Any, NamedTuple

from ponder._capabilities import obstacle_to
from ponder.networks.inference.dense import DenseModel


class Export(NamedTuple):
    """A network's weights in the dense kernel, or else why not, and what runs them instead."""

    dense_model: DenseModel | None
    reason: str | None = None
    runs_in_onnx: bool = False
    why_not_onnx: str | None = None


def dense_model_of(network: Any) -> DenseModel | None:
    """Return the dense model that is all there is to `network.predict`, if any."""
    return None if obstacle_to("_export", network) else network._export().dense_model


def why_not_dense(network: Any) -> str | None:
    """Say in a sentence why `dense_model_of` gives None, or return None if it gives a model."""
    if obstacle := obstacle_to("_export", network):
        return f"Use a network that exports its weights, with its predict unchanged: {obstacle}."
    return network._export().reason
