"""Predicting what a Keras model would: in the dense kernel if that agrees, or else in Keras."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ponder.data import nested
from ponder.data.nested import Nest
from ponder.errors import PonderWarning
from ponder.networks.inference.dense import DenseLayout, DenseModel
from ponder.networks.keras.export import NotDense, dense_layout
from ponder.networks.keras.importing import import_keras

ReadWeights = Callable[[], Sequence[np.ndarray]]

# Keras may compile once for each batch size, so batches are padded to one of these.
BATCH_SIZES = (1, 4, 16, 32, 64, 128, 256, 512)
GPU_BATCH_SIZES = (*BATCH_SIZES, 1024, 2048, 4096)
# With more weights than this, a dense model is left to Keras if that has a GPU.
MAX_WEIGHTS_BESIDE_A_GPU = 1_000_000

N_PROBES = 16
# The kernel sums in another order, so it may differ by this share of an output's largest value.
TOLERANCE = 1e-3


class Inference:
    """Chooses how one network predicts. It holds no Keras object, so copies stay apart.

    Attributes:
        layout: The model's structure, if the dense kernel runs it.
        reason: Otherwise, a sentence that says why Keras does.
        has_gpu: Whether Keras runs on a GPU.
    """

    def __init__(self, input_signature: Nest) -> None:
        self.layout: DenseLayout | None = None
        self.reason: str | None = None
        self.has_gpu = False
        self._signature = input_signature
        self._dense: DenseModel | None = None
        self._is_due = True
        self._sound_layout: DenseLayout | None = None  # It agreed with Keras on random weights.
        # Shows whether someone who holds the model has changed it.
        self._last_export: tuple[DenseLayout, list[bytes]] | None = None

    def note_change(self, *, recheck: bool) -> None:
        """Drop the packed weights. With `recheck`, the next `export` asks Keras again."""
        self._dense = self._last_export = None
        self._is_due |= recheck

    def export(self, model: Any, read_weights: ReadWeights, may_have_changed: bool) -> None:
        """Translate the model and compare the result with Keras, if either is called for."""
        if not (self._is_due or may_have_changed):
            return
        was_due, self._is_due = self._is_due, False
        try:
            if self.has_gpu and model.count_params() > MAX_WEIGHTS_BESIDE_A_GPU:
                raise NotDense("The model is large, and Keras has a GPU.")
            layout, weights = dense_layout(model), read_weights()
            export = layout, [array.tobytes() for array in weights if may_have_changed]
            last, self._last_export = self._last_export, export
            is_excused = last is None and not was_due and layout == self.layout  # By note_change.
            if export == last or is_excused:
                return
            if layout != self._sound_layout:
                # A model's own weights can hide a mistake: biases and heads may start at zero.
                self._checked(model, layout, _random_like(weights))
                self._sound_layout = layout
            self._dense = self._checked(model, layout, weights)
            self.layout, self.reason = layout, None
        except NotDense as refusal:
            self._last_export = None
            self._leave_to_keras(model, str(refusal))
        except Exception as error:  # Keras can run whatever the exporter fails on.
            reason = f"The export to the dense kernel failed: {type(error).__name__}: {error}"
            if self._leave_to_keras(model, reason):
                message = f"The network predicts through Keras, which is slower. {reason}"
                warnings.warn(message, PonderWarning, stacklevel=1)

    def dense_model(self, read_weights: ReadWeights) -> DenseModel | None:
        """Return the layout with the present weights packed into it, if there is a layout."""
        if self._dense is None and self.layout is not None:
            self._dense = DenseModel(self.layout, read_weights(), self._signature)
        return self._dense

    def predict_in_keras(self, model: Any, encoded: list[np.ndarray]) -> list[np.ndarray]:
        """Map encoded inputs [n, ...] to one array for each output."""
        chunks, sizes = [], GPU_BATCH_SIZES if self.has_gpu else BATCH_SIZES
        for start in range(0, max(len(encoded[0]), 1), sizes[-1]):
            parts = [batch[start : start + sizes[-1]] for batch in encoded]
            n = len(parts[0])
            size = next(size for size in sizes if size >= n)
            parts = [np.pad(p, [(0, size - n)] + [(0, 0)] * (p.ndim - 1)) for p in parts]
            chunks.append([output[:n] for output in nested.leaves(model.predict_on_batch(parts))])
        return nested.concatenate(chunks)

    def _leave_to_keras(self, model: Any, reason: str) -> bool:
        """Record the reason, and tell whether it is a new one."""
        is_new = reason != self.reason
        if is_new:
            model.predict_function = None  # It may have been traced before a layer was changed.
        self.layout, self._dense, self.reason = None, None, reason
        return is_new

    def _checked(
        self, model: Any, layout: DenseLayout, weights: Sequence[np.ndarray]
    ) -> DenseModel:
        """Pack the weights, and raise unless the result agrees with Keras on probe inputs."""
        keras, rng = import_keras(), np.random.default_rng(0)
        dense = DenseModel(layout, weights, self._signature)
        probes = [rng.standard_normal((N_PROBES, *x.shape[1:]), np.float32) for x in model.inputs]
        # The scope leaves the model's state alone. A GPU may multiply in lower precision.
        with keras.device("cpu:0"), keras.StatelessScope(zip(model.weights, weights, strict=True)):
            outputs = keras.tree.flatten(model(probes, training=False))
        expected = map(keras.ops.convert_to_numpy, outputs)
        for ours, theirs in zip(dense.predict(probes), expected, strict=True):
            scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0.1)
            if not np.allclose(ours, theirs, rtol=0, atol=TOLERANCE * scale, equal_nan=True):
                raise ArithmeticError("its outputs differ from Keras's on probe inputs.")
        return dense


def _random_like(weights: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Draw weights that keep every layer's outputs near unit size."""
    rng = np.random.default_rng(1)
    return [
        rng.standard_normal(array.shape, np.float32) / math.sqrt(math.prod(array.shape[:-1]))
        for array in weights
    ]
