"""A Keras model as inference sees it: exported to a back end, or run by Keras."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from ponder.data import nested
from ponder.networks.inference.checking import Unsupported, settings_of
from ponder.networks.inference.dense import DenseLayout
from ponder.networks.inference.onnx_runtime import OPSET, Arrays, input_names, make_constant
from ponder.networks.keras.building import Statistics
from ponder.networks.keras.importing import has_gpu, import_keras
from ponder.networks.keras.to_dense import dense_layout

# Batches are padded to these, since each size may be compiled.
BATCH_SIZES = (1, 4, 16, 32, 64, 128, 256, 512)
GPU_BATCH_SIZES = (*BATCH_SIZES, 1024, 2048, 4096)


class KerasModel:
    """The `FrameworkModel` of Keras."""

    framework = "Keras"

    def __init__(self, model: Any, statistics: Statistics) -> None:
        self._model, self._statistics, self.is_on_gpu = model, statistics, has_gpu()
        self.input_shapes = tuple(tuple(tensor.shape[1:]) for tensor in model.inputs)

    def dense_layout(self) -> DenseLayout:
        return dense_layout(self._model)

    def to_onnx(self) -> bytes:
        if import_keras().backend.backend() != "tensorflow":
            raise Unsupported("Set KERAS_BACKEND=tensorflow, the one that exports to ONNX.")
        policies = {layer.dtype_policy.name for layer in self._model._flatten_layers()}
        if others := (policies | {x.dtype for x in self._model.outputs}) - {"float32"}:
            raise Unsupported(f"Compute in float32, not in {min(others)}.")
        import tensorflow as tf
        import tf2onnx

        n, weights = len(self.input_shapes), self._model.weights
        forms = [((None, *shape), "float32") for shape in self.input_shapes]
        forms += [(weight.shape, weight.dtype) for weight in weights]
        names = input_names(n, len(weights))
        specs = [tf.TensorSpec(*form, name) for form, name in zip(forms, names, strict=True)]
        function = tf.function(lambda *given: self._call(given[n:], given[:n]), autograph=False)
        model, _ = tf2onnx.convert.from_function(function, specs, OPSET)
        # Tensors that a layer made beforehand, such as its statistics, come out as inputs.
        captures = function.get_concrete_function(*specs).graph.captures
        make_constant(model, {given.name: value for value, given in captures})
        return model.SerializeToString()

    def settings(self) -> Hashable:
        return settings_of(self._model._flatten_layers()), *(self._statistics.seen or ())

    def predict(self, inputs: Arrays) -> Arrays:
        chunks, sizes = [], GPU_BATCH_SIZES if self.is_on_gpu else BATCH_SIZES
        for start in range(0, max(len(inputs[0]), 1), sizes[-1]):
            parts = [batch[start : start + sizes[-1]] for batch in inputs]
            n = len(parts[0])
            size = next(size for size in sizes if size >= n)
            parts = [np.pad(p, [(0, size - n)] + [(0, 0)] * (p.ndim - 1)) for p in parts]
            outputs = import_keras().tree.flatten(self._model.predict_on_batch(parts))
            chunks.append([output[:n] for output in outputs])
        return nested.concatenate(chunks)

    def predict_with(self, weights: Arrays, inputs: Arrays) -> Arrays:
        keras = import_keras()
        with keras.device("cpu:0"):  # A GPU may multiply in lower precision.
            return list(map(keras.ops.convert_to_numpy, self._call(weights, inputs)))

    def forget_traces(self) -> None:
        self._model.predict_function = None

    def _call(self, weights: Any, inputs: Any) -> list[Any]:
        keras = import_keras()
        with keras.StatelessScope(zip(self._model.weights, weights, strict=True)):
            return keras.tree.flatten(self._model(list(inputs), training=False))
