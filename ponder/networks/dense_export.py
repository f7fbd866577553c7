"""Reading a Keras model's structure, to see whether the dense kernel can run it."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from ponder.networks._keras import import_keras
from ponder.networks.dense import (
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

# A convolution whose dense matrix would be larger than this is left to Keras.
MAX_SPREAD_WEIGHTS = 500_000


class _NotDense(Exception):
    pass


def dense_layout(
    model: Any, weights: Sequence[Any], inputs: Sequence[Any], outputs: Sequence[Any]
) -> DenseLayout | None:
    """Translate `model`, or return None if any part of it is not understood.

    Args:
        weights: Its variables, in the order that they will be exported in.
        inputs: The flat lists of tensors that it was called on, and that it gave.
    """
    sizes = [math.prod(tensor.shape[1:]) for tensor in inputs]
    starts = itertools.accumulate(sizes, initial=0)
    exporter = _Exporter(weights, padded(sum(sizes)))
    try:
        spans = exporter.add(model, list(map(Span, starts, sizes)))
    except _NotDense:
        return None
    shapes = tuple(tuple(tensor.shape[1:]) for tensor in outputs)
    return DenseLayout(tuple(exporter.operations), tuple(spans), shapes, exporter.end)


class _Exporter:
    def __init__(self, weights: Sequence[Any], end: int) -> None:
        self._indices = {id(weight): index for index, weight in enumerate(weights)}
        self.operations: list[Operation] = []
        self.end = end

    def add(self, layer: Any, spans: list[Span]) -> list[Span]:
        """Append the operations of a layer or model, and return its outputs."""
        keras = import_keras()
        if type(layer) is keras.Sequential:
            for part in layer.layers:
                spans = self.add(part, spans)
            return spans
        if isinstance(layer, keras.Function) and type(layer).__name__ == "Functional":
            return self._add_graph(layer, spans)
        # By exact class: a subclass may compute something else.
        name = type(layer).__name__
        if type(layer) is not getattr(keras.layers, name, None):
            raise _NotDense
        if layer.dtype_policy.name != "float32":
            raise _NotDense
        return [self._add_layer(name, layer, spans)]

    def _add_graph(self, model: Any, spans: list[Span]) -> list[Span]:
        flatten = import_keras().tree.flatten
        known = dict(zip(map(id, model.inputs), spans, strict=True))
        try:
            for layer in model.operations:
                if type(layer).__name__ != "InputLayer":
                    sources = [known[id(tensor)] for tensor in flatten(layer.input)]
                    outputs = map(id, flatten(layer.output))
                    known.update(zip(outputs, self.add(layer, sources), strict=True))
            return [known[id(tensor)] for tensor in model.outputs]
        except KeyError:  # A layer that is called twice shows only its first call.
            raise _NotDense from None

    def _add_layer(self, name: str, layer: Any, spans: list[Span]) -> Span:
        span = spans[0]
        match name:
            case "Reshape" | "Dropout" | "Identity":
                return span
            case "Flatten" if layer.data_format == "channels_last":
                return span
            case "Concatenate" if len(layer.output.shape) == 2 and all(
                a.start + a.size == b.start for a, b in itertools.pairwise(spans)
            ):
                return Span(span.start, sum(part.size for part in spans))
            case "Dense" if not layer.lora_enabled and layer.kernel.shape[0] == span.size:
                return self._add_linear(layer, span, None)
            case "Conv2D" if (window := _window_of(layer, span)) and not layer.lora_enabled:
                return self._add_linear(layer, span, window)
            case "Activation":
                return self._activate(layer.activation, span)
            case "ReLU" if layer.max_value is None and not (
                layer.negative_slope or layer.threshold
            ):
                return self._append(RELU, span, span.size)
            case "Rescaling" if isinstance(layer.scale, int | float) and layer.offset == 0:
                return self._append(RESCALE, span, span.size, scale=layer.scale)
        raise _NotDense

    def _add_linear(self, layer: Any, span: Span, window: Window | None) -> Span:
        size = layer.kernel.shape[-1] * (math.prod(window.positions) if window else 1)
        bias = self._indices[id(layer.bias)] if layer.use_bias else -1
        details = {"kernel": self._indices[id(layer.kernel)], "bias": bias, "window": window}
        if layer.activation is import_keras().activations.relu:
            return self._append(DENSE_RELU, span, size, **details)
        return self._activate(layer.activation, self._append(DENSE, span, size, **details))

    def _activate(self, function: Any, span: Span) -> Span:
        activations = import_keras().activations
        if function is activations.linear:
            return span
        for name, kind in ACTIVATIONS.items():
            if function is getattr(activations, name):
                return self._append(kind, span, span.size)
        raise _NotDense

    def _append(self, kind: int, source: Span, size: int, **details: Any) -> Span:
        target = Span(self.end, size)
        self.operations.append(Operation(kind, source, target, **details))
        self.end += padded(size)
        return target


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
