"""What a framework supplies for export, and comparing an export with it on probe inputs."""

import re
import types
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Protocol

import numpy as np

from ponder.networks.inference.dense import DenseLayout
from ponder.networks.inference.onnx_runtime import Arrays, Shapes

N_PROBES = 16
# A back end sums in another order, so it may differ by this share of an output's largest value.
TOLERANCE = 1e-3
# With more weights than this, a dense model is left to a framework that has a GPU.
MAX_WEIGHTS_BESIDE_A_GPU = 1_000_000
# The attributes that a framework changes as it runs a layer.
_STATE = re.compile("^_|training|_function$")


class Unsupported(Exception):
    """A back end does not run such a model. The message tells the user what to change."""


class Mismatch(Exception):
    """A back end ran the model, and gave other outputs than the framework."""


class FrameworkModel(Protocol):
    """What a framework supplies. Inputs and outputs are lists of arrays, each [n, ...]."""

    framework: str  # Its name, for messages.
    is_on_gpu: bool
    input_shapes: Shapes

    def dense_layout(self) -> DenseLayout:
        """Translate the model's structure, or raise `Unsupported`."""

    def to_onnx(self) -> bytes:
        """Export the model's structure, as `Graph.onnx`."""

    def settings(self) -> Hashable:
        """Return something that changes with the layers' settings, which an export has built in."""

    def predict(self, inputs: Arrays) -> Arrays:
        """Run the model on its present weights."""

    def predict_with(self, weights: Arrays, inputs: Arrays) -> Arrays:
        """Run the model on other weights, in full precision, and leave it unchanged."""

    def forget_traces(self) -> None:
        """Drop compiled code, which may date from before a layer was changed."""


def settings_of(layers: Iterable[Any]) -> tuple[Hashable, ...]:
    """List each layer's class, and its public attributes that are numbers, text or functions."""
    plain = int, float, str, types.FunctionType, types.BuiltinFunctionType
    return tuple(
        (name, value)
        for layer in layers
        for name, value in [("class", type(layer)), *vars(layer).items()]
        if isinstance(value, (type, *plain)) and not _STATE.search(name)
    )


class Probe:
    """A framework's outputs for some weights, on random inputs.

    Those are normal, or in [0, 1) for a model that takes logarithms or looks up indices.
    """

    def __init__(self, model: FrameworkModel, weights: Arrays) -> None:
        rng, self._model, self.weights = np.random.default_rng(0), model, weights
        try:
            self._draw(rng.standard_normal)
        except Exception:
            self._draw(rng.random)
        self.output_shapes = tuple(output.shape[1:] for output in self._expected)

    def _draw(self, draw: Callable[..., Any]) -> None:
        self._inputs = [draw((N_PROBES, *shape), np.float32) for shape in self._model.input_shapes]
        self._expected = self._model.predict_with(self.weights, self._inputs)
        has_nan = any(np.isnan(output).any() for output in self._expected)
        if has_nan and all(np.isfinite(array).all() for array in self.weights):
            raise ArithmeticError("it gives NaN, with which any export would agree.")

    def check(self, predict: Callable[[Arrays], Arrays]) -> None:
        """Raise unless `predict` gives the same, for the batch and for one row."""
        if not (self._agrees(predict, slice(None)) and self._agrees(predict, slice(1))):
            raise Mismatch(f"its outputs differ from {self._model.framework}'s on probe inputs.")

    def rows_are_independent(self) -> bool:
        """Tell whether a row's outputs follow from that row: not from its batch, nor by chance."""
        rows = slice(None, N_PROBES // 2, -1)
        return self._agrees(lambda inputs: self._model.predict_with(self.weights, inputs), rows)

    def _agrees(self, predict: Callable[[Arrays], Arrays], rows: slice) -> bool:
        outputs = predict([batch[rows].copy() for batch in self._inputs])
        for ours, expected in zip(outputs, self._expected, strict=True):
            theirs, scale = expected[rows], np.abs(expected[np.isfinite(expected)]).max(initial=0.1)
            if ours.shape != theirs.shape or not np.allclose(
                ours, theirs, rtol=0, atol=TOLERANCE * scale, equal_nan=True
            ):
                return False
        return True


def perturbed(weights: Sequence[np.ndarray]) -> Arrays:
    """Move every weight. A model's own can hide a mistake: biases and heads may start at zero."""
    rng = np.random.default_rng(1)

    def move(array: np.ndarray) -> np.ndarray:
        if array.dtype.kind != "f":
            return array
        if array.ndim < 2:  # Upward, since it may be a variance.
            return np.asarray(array + rng.uniform(0, 0.3, array.shape), array.dtype)
        spread = array[np.isfinite(array)].std() if np.isfinite(array).any() else 0
        return (array + rng.normal(0, spread / 2 or 0.1, array.shape)).astype(array.dtype)

    return list(map(move, weights))
