"""A Keras model as inference sees it: translated for the dense kernel, or run by Keras."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ponder.networks.encoding import keys_of
from ponder.networks.inference.dense import (
    ACTIVATIONS,
    DENSE,
    DENSE_RELU,
    RELU,
    RESCALE,
    DenseLayout,
    Operation,
    Span,
    Window,
    padded,
)
from ponder.networks.inference.predictor import Arrays, NotDense
from ponder.networks.keras.importing import has_gpu, import_keras

# A convolution whose dense matrix would be larger than this is left to Keras.
MAX_SPREAD_WEIGHTS = 500_000
# With more weights than this, a dense model is left to Keras if that has a GPU.
MAX_WEIGHTS_BESIDE_A_GPU = 1_000_000

BATCH_SIZES = (1, 4, 16, 32, 64, 128, 256, 512)
GPU_BATCH_SIZES = (*BATCH_SIZES, 1024, 2048, 4096)


class KerasModel:
    """The `FrameworkModel` of Keras."""

    framework = "Keras"

    def __init__(self, model: Any) -> None:
        self._model = model
        self.batch_sizes: Sequence[int] = GPU_BATCH_SIZES if has_gpu() else BATCH_SIZES

    def dense_layout(self) -> DenseLayout:
        return dense_layout(self._model, self._model.inputs)

    def predict(self, inputs: Arrays) -> Arrays:
        return import_keras().tree.flatten(self._model.predict_on_batch(inputs))

    def predict_with(self, weights: Arrays, inputs: Arrays) -> Arrays:
        keras, model = import_keras(), self._model
        # A GPU may multiply in lower precision.
        with keras.device("cpu:0"), keras.StatelessScope(zip(model.weights, weights, strict=True)):
            outputs = keras.tree.flatten(model(inputs, training=False))
        return list(map(keras.ops.convert_to_numpy, outputs))

    def forget_traces(self) -> None:
        self._model.predict_function = None


def dense_layout(model: Any, inputs: Sequence[Any]) -> DenseLayout:
    """Translate a functional model of these input tensors, or raise `NotDense`."""
    if has_gpu() and model.count_params() > MAX_WEIGHTS_BESIDE_A_GPU:
        raise NotDense(
            "Use at most a million weights: on its GPU, Keras runs more than that faster."
        )
    given, made = (tuple(tuple(x.shape[1:]) for x in side) for side in (inputs, model.outputs))
    sizes = list(map(math.prod, given))
    exporter = _Exporter(model.weights, padded(sum(sizes)))
    spans = exporter.add(model, list(map(Span, itertools.accumulate(sizes, initial=0), sizes)))
    return DenseLayout(tuple(exporter.operations), tuple(spans), made, exporter.end, given)


class _Exporter:
    def __init__(self, weights: Sequence[Any], end: int) -> None:
        self._indices = {id(weight): index for index, weight in enumerate(weights)}
        self._seen: set[int] = set()
        self.operations: list[Operation] = []
        self.end = end

    def add(self, layer: Any, spans: list[Span]) -> list[Span]:
        """Append the operations of a layer or model, and return its outputs."""
        keras = import_keras()
        if id(layer) in self._seen:  # A layer shows the shapes of only its first call.
            raise _refusal(layer, "is called more than once")
        self._seen.add(id(layer))
        if type(layer) is keras.Sequential:
            for part in layer.layers:
                spans = self.add(part, spans)
            return spans
        if is_graph(layer):
            return self._add_graph(layer, spans)
        # By exact class: a subclass may compute something else.
        name = type(layer).__name__
        if type(layer) is not getattr(keras.layers, name, None):
            raise _refusal(layer, "is not of a kind that the dense kernel has")
        if layer.dtype_policy.name != "float32":
            raise _refusal(layer, f"computes in {layer.dtype_policy.name}")
        if getattr(layer, "lora_enabled", False):
            raise _refusal(layer, "uses LoRA")
        return [self._add_layer(name, layer, spans)]

    def _add_graph(self, model: Any, spans: list[Span]) -> list[Span]:
        flatten = import_keras().tree.flatten
        if any(tensor.dtype != "float32" for tensor in model.inputs):
            raise _refusal(model, "has an input that is not float32")
        known = dict(zip(map(id, model.inputs), spans, strict=True))
        for _, calls in sorted(model._nodes_by_depth.items(), reverse=True):
            for call in sorted(calls, key=lambda call: model.operations.index(call.operation)):
                if all(id(tensor) in known for tensor in call.outputs):  # It is an input.
                    continue
                layer, (given, *options) = call.operation, call.arguments.args or [None]
                options = flatten([options, call.arguments.kwargs])
                if any(option is not None and option is not False for option in options):
                    raise _refusal(layer, "is called with more than its input")
                tensors = matched(layer.input, given) if is_graph(layer) else flatten(given)
                if any(id(tensor) not in known for tensor in tensors):
                    raise _refusal(layer, "is called on a constant")
                outputs = self.add(layer, [known[id(tensor)] for tensor in tensors])
                known.update(zip(map(id, call.outputs), outputs, strict=True))
        return [known[id(tensor)] for tensor in model.outputs]

    def _add_layer(self, name: str, layer: Any, spans: list[Span]) -> Span:
        span = spans[0]
        match name:
            case "Concatenate" if len(layer.output.shape) == 2 and layer.axis in (1, -1):
                return self._join(spans)
            case _ if len(spans) > 1:
                raise _refusal(layer, "has several inputs")
            case "Reshape" | "Dropout" | "Identity":
                return span
            case "Flatten" if layer.data_format == "channels_last":
                return span
            case "Dense" if layer.kernel.shape[0] == span.size:
                return self._add_linear(layer, span, None)
            case "Conv2D" if window := _window_of(layer, span):
                return self._add_linear(layer, span, window)
            case "Activation":
                return self._activate(layer, span)
            case "ReLU" if layer.max_value is None and not (
                layer.negative_slope or layer.threshold
            ):
                return self._append(RELU, span, span.size)
            case "Rescaling" if isinstance(layer.scale, int | float) and not np.any(layer.offset):
                return self._append(RESCALE, span, span.size, scale=layer.scale)
        raise _refusal(layer, "is of a kind, size or setting that the dense kernel does not run")

    def _join(self, spans: list[Span]) -> Span:
        """Concatenate, by copying unless the parts already lie in a row."""
        size = sum(span.size for span in spans)
        if all(a.start + a.size == b.start for a, b in itertools.pairwise(spans)):
            return Span(spans[0].start, size)
        joined = Span(self.end, size)
        starts = itertools.accumulate((span.size for span in spans), initial=self.end)
        self.operations += [
            Operation(RESCALE, span, Span(next(starts), span.size)) for span in spans
        ]
        self.end += padded(size)
        return joined

    def _add_linear(self, layer: Any, span: Span, window: Window | None) -> Span:
        size = layer.kernel.shape[-1] * (math.prod(window.positions) if window else 1)
        bias = self._indices[id(layer.bias)] if layer.use_bias else -1
        details = {"kernel": self._indices[id(layer.kernel)], "bias": bias, "window": window}
        if layer.activation is import_keras().activations.relu:
            return self._append(DENSE_RELU, span, size, **details)
        return self._activate(layer, self._append(DENSE, span, size, **details))

    def _activate(self, layer: Any, span: Span) -> Span:
        activations = import_keras().activations
        if layer.activation is activations.linear:
            return span
        for name, kind in ACTIVATIONS.items():
            if layer.activation is getattr(activations, name):
                return self._append(kind, span, span.size)
        raise _refusal(layer, f"has an activation other than {', '.join(ACTIVATIONS)}")

    def _append(self, kind: int, source: Span, size: int, **details: Any) -> Span:
        target = Span(self.end, size)
        self.operations.append(Operation(kind, source, target, **details))
        self.end += padded(size)
        return target


def _refusal(layer: Any, why: str) -> NotDense:
    return NotDense(f"Replace {type(layer).__name__} {layer.name!r}, which {why}.")


def is_graph(layer: Any) -> bool:
    """Tell whether a layer is a plain functional model."""
    return isinstance(layer, import_keras().Function) and type(layer).__name__ == "Functional"


def matched(inputs: Any, given: Any) -> list[Any]:
    """List the tensors of `given` that a model's `inputs` read. A dict is read by name."""
    flatten = import_keras().tree.flatten
    if isinstance(given, dict) and isinstance(inputs, dict):
        return [tensor for key in keys_of(inputs) for tensor in matched(inputs[key], given[key])]
    if isinstance(given, dict):
        return [given[tensor.name] for tensor in flatten(inputs)]
    if isinstance(given, tuple | list) and isinstance(inputs, tuple | list):
        pairs = zip(inputs, given, strict=True)
        return [tensor for pair in pairs for tensor in matched(*pair)]
    return flatten(given)


def _window_of(layer: Any, span: Span) -> Window | None:
    """Describe a plain convolution over a small image, or return None."""
    given, made = layer.input.shape[1:], layer.output.shape[1:]
    is_plain = (layer.data_format, layer.groups, layer.dilation_rate) == (
        "channels_last",
        1,
        (1, 1),
    )
    if not is_plain or None in given or math.prod(given) != span.size:
        return None
    if span.size * math.prod(made) > MAX_SPREAD_WEIGHTS:
        return None
    axes = zip(given, made, layer.strides, layer.kernel_size, strict=False)
    rows, columns = (
        max((n - 1) * stride + taps - length, 0) // 2 for length, n, stride, taps in axes
    )
    return Window(given[:2], made[:2], layer.strides, (rows, columns))
