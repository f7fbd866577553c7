"""Predicting what a framework's model would: in the dense kernel if that agrees, or else in it."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Protocol

import numba
import numpy as np

from ponder.data import nested
from ponder.data.nested import Nest
from ponder.errors import PonderWarning
from ponder.networks.inference.dense import DenseLayout, DenseModel

Arrays = Sequence[np.ndarray]

N_PROBES = 16
# The kernel sums in another order, so it may differ by this share of an output's largest value.
TOLERANCE = 1e-3
# After this many reads of a held model, the user hears what they cost.
N_READS_TO_WARN = 500
_HELD = (
    "The network reads its whole model at every prediction, which is many times slower, because "
    "other code holds the model and may change it. Build the model inside model_fn and leave "
    "`network.model` alone, or predict with `network.clone()`."
)


class NotDense(Exception):
    """The dense kernel does not run such a model. The message tells the user what to change."""


class FrameworkModel(Protocol):
    """What a framework supplies. Inputs and outputs are lists of arrays, each [n, ...]."""

    framework: str  # Its name, for messages.
    batch_sizes: Sequence[int]  # Batches are padded to these, since each size may be compiled.

    def dense_layout(self) -> DenseLayout:
        """Translate the model's structure, or raise `NotDense`."""

    def predict(self, inputs: Arrays) -> Arrays:
        """Run the model on its present weights."""

    def predict_with(self, weights: Arrays, inputs: Arrays) -> Arrays:
        """Run the model on other weights, in full precision, and leave it unchanged."""

    def forget_traces(self) -> None:
        """Drop compiled code, which may date from before a layer was changed."""


class Predictor:
    """Chooses how one network predicts. It holds no framework's object, so copies stay apart.

    Attributes:
        layout: The model's structure, if the dense kernel runs it.
        dense_model: That layout with the present weights, once `pack` has been called.
        reason: With no layout, a sentence that says what to change.
        is_due: Whether the model must be translated and checked before the next prediction.
    """

    def __init__(self, input_signature: Nest) -> None:
        self.layout: DenseLayout | None = None
        self.dense_model: DenseModel | None = None
        self.reason: str | None = None
        self.is_due = True
        self._signature = input_signature
        self._sound_layout: DenseLayout | None = None  # It passed the check on random weights.
        # Shows whether someone who holds the model has changed it.
        self._last_export: tuple[DenseLayout, list[bytes]] | None = None
        self._n_reads = 0

    def note_change(self, *, recheck: bool) -> None:
        """Drop the packed weights. With `recheck`, the next `translate` checks them again."""
        self.dense_model = self._last_export = None
        self.is_due |= recheck

    def adopt(self, layout: DenseLayout) -> bool:
        """Take a layout that another network has checked. False if the kernel cannot run."""
        self.layout = None if numba.config.DISABLE_JIT else layout
        return self.layout is not None

    def translate(self, model: FrameworkModel, weights: Callable[[], Arrays], held: bool) -> None:
        """Read the layout, and check it unless nothing changed. Others may change a held model."""
        was_due, self.is_due = self.is_due, False
        if held and self.dense_model:
            self._n_reads += 1
            if self._n_reads == N_READS_TO_WARN:
                warnings.warn(_HELD, PonderWarning, stacklevel=1)
        try:
            if numba.config.DISABLE_JIT:
                raise NotDense("Unset NUMBA_DISABLE_JIT: the dense kernel cannot run as Python.")
            layout, arrays = model.dense_layout(), weights()
            export = layout, [array.tobytes() for array in arrays if held]
            last, self._last_export = self._last_export, export
            is_excused = last is None and not was_due and layout == self.layout  # By note_change.
            if export == last or is_excused:
                return
            if layout != self._sound_layout:
                # A model's own weights can hide a mistake: biases and heads may start at zero.
                self._checked(model, layout, _random_like(arrays))
                self._sound_layout = layout
            self.dense_model = self._checked(model, layout, arrays)
            self.layout, self.reason = layout, None
        except NotDense as refusal:
            self._last_export = None
            self._fall_back(model, str(refusal))
        except Exception as error:  # The framework can run whatever its exporter fails on.
            cause = f"{type(error).__name__}: {error}"
            reason = f"Use plain layers, since the export to the dense kernel failed: {cause}"
            if reason != self.reason:
                message = f"The network predicts through {model.framework}, which is slower."
                warnings.warn(f"{message} {reason}", PonderWarning, stacklevel=1)
            self._fall_back(model, reason)

    def pack(self, weights: Callable[[], Arrays]) -> None:
        """Make `dense_model`, if there is a layout and the weights have changed."""
        if self.dense_model is None and self.layout is not None:
            self.dense_model = DenseModel(self.layout, weights(), self._signature)

    def predict(self, inputs: Arrays, get_model: Callable[[], FrameworkModel]) -> Arrays:
        """Map encoded inputs to outputs. The framework's model is asked for only if needed."""
        if self.dense_model:
            return self.dense_model.predict(inputs)
        chunks, sizes = [], (model := get_model()).batch_sizes
        for start in range(0, max(len(inputs[0]), 1), sizes[-1]):
            parts = [batch[start : start + sizes[-1]] for batch in inputs]
            n = len(parts[0])
            size = next(size for size in sizes if size >= n)
            parts = [np.pad(p, [(0, size - n)] + [(0, 0)] * (p.ndim - 1)) for p in parts]
            chunks.append([output[:n] for output in model.predict(parts)])
        return nested.concatenate(chunks)

    def _fall_back(self, model: FrameworkModel, reason: str) -> None:
        if reason != self.reason:
            model.forget_traces()
        self.layout, self.dense_model, self.reason = None, None, reason

    def _checked(self, model: FrameworkModel, layout: DenseLayout, weights: Arrays) -> DenseModel:
        """Pack the weights, and raise unless the result agrees with the model on probe inputs."""
        dense, rng = DenseModel(layout, weights, self._signature), np.random.default_rng(0)
        probes = [rng.standard_normal((N_PROBES, *x), np.float32) for x in layout.input_shapes]
        expected = model.predict_with(weights, probes)
        for ours, theirs in zip(dense.predict(probes), expected, strict=True):
            scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0.1)
            if not np.allclose(ours, theirs, rtol=0, atol=TOLERANCE * scale, equal_nan=True):
                raise ArithmeticError(f"outputs differ from {model.framework}'s on probe inputs.")
        return dense


def _random_like(weights: Arrays) -> Arrays:
    """Draw weights that keep every layer's outputs near unit size."""
    rng = np.random.default_rng(1)
    return [
        rng.standard_normal(array.shape, np.float32) / math.sqrt(math.prod(array.shape[:-1]))
        for array in weights
    ]
