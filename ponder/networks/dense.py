"""Predicting from a dense model's weights, without Keras and its overhead.

BLAS gives a row different last bits at different batch sizes, which changes
decisions. This kernel sums each output in one fixed order, whatever the batch.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ponder._jit import inlined, kernel
from ponder.networks._simd import load, multiply_add, store

Float32s = NDArray[np.float32]

DENSE, RESCALE, RELU, TANH, SIGMOID, ELU, SILU = range(7)
ACTIVATIONS = {"relu": RELU, "tanh": TANH, "sigmoid": SIGMOID, "elu": ELU, "silu": SILU}

# Outputs are computed 64 at a time while that many are left, and then 8 at a time.
WIDE, NARROW = 64, 8


class Span(NamedTuple):
    """Where a tensor lies in the scratch row that holds every activation."""

    start: int
    size: int


class Operation(NamedTuple):
    """One layer. `kernel` and `bias` are indices into the weights, or -1."""

    kind: int
    source: Span
    target: Span
    kernel: int = -1
    bias: int = -1
    scale: float = 1.0


class DenseLayout(NamedTuple):
    """A dense model's structure. Its flattened inputs start the scratch row."""

    operations: tuple[Operation, ...]
    outputs: tuple[Span, ...]
    output_shapes: tuple[tuple[int, ...], ...]
    scratch_size: int


def padded(size: int) -> int:
    """Round up to a whole number of vectors."""
    return -(-size // NARROW) * NARROW


class DenseModel:
    """A layout with its weights packed for the kernel."""

    def __init__(self, layout: DenseLayout, weights: Sequence[np.ndarray]) -> None:
        self._layout = layout
        blocks, rows, offset = [np.empty(0, np.float32)], [], 0
        for operation in layout.operations:
            rows.append((operation.kind, *operation.source, *operation.target, offset))
            blocks.append(_pack(operation, weights))
            offset += len(blocks[-1])
        self._program = np.array(rows, np.int64).reshape(-1, 6)
        self._weights = _aligned(offset)
        self._weights[:] = np.concatenate(blocks)
        self._columns = np.concatenate(
            [np.arange(size) + at for at, size in layout.outputs]
        )
        stops = np.cumsum([span.size for span in layout.outputs]).tolist()
        self._heads = list(zip([0, *stops], stops, layout.output_shapes, strict=False))

    def predict(self, inputs: Sequence[Float32s]) -> list[Float32s]:
        """Map encoded inputs [n, ...] to one array for each output."""
        n = len(inputs[0])
        flat = [batch.reshape(n, math.prod(batch.shape[1:])) for batch in inputs]
        rows = np.concatenate(flat, axis=1)
        scratch = np.empty(self._layout.scratch_size, np.float32)
        output = np.empty((n, len(self._columns)), np.float32)
        _predict(self._program, self._weights, self._columns, rows, scratch, output)
        return [output[:, a:b].reshape(n, *shape) for a, b, shape in self._heads]


def _pack(operation: Operation, weights: Sequence[np.ndarray]) -> Float32s:
    """Lay out a layer in the order it is read: by tile, a bias row and then the kernel."""
    if operation.kind != DENSE:
        return np.full(NARROW, operation.scale, np.float32)
    size = operation.target.size
    matrix = np.zeros((1 + operation.source.size, padded(size)), np.float32)
    matrix[1:, :size] = weights[operation.kernel]
    if operation.bias >= 0:
        matrix[0, :size] = weights[operation.bias]
    n_wide = padded(size) // WIDE * WIDE
    cuts = [*range(WIDE, n_wide + 1, WIDE), *range(n_wide + NARROW, size, NARROW)]
    return np.concatenate([tile.ravel() for tile in np.split(matrix, cuts, axis=1)])


def _aligned(size: int) -> Float32s:
    """Allocate on a cache line, so that no vector straddles two."""
    memory = np.zeros(size + 16, np.float32)
    start = -memory.ctypes.data % 64 // 4
    return memory[start : start + size]


@kernel
def _predict(
    program: NDArray[np.int64],
    weights: Float32s,
    columns: NDArray[np.int64],
    rows: Float32s,
    scratch: Float32s,
    output: Float32s,
) -> None:
    for row in range(len(rows)):
        for column in range(rows.shape[1]):
            scratch[column] = rows[row, column]
        forward(program, weights, scratch)
        for column in range(len(columns)):
            output[row, column] = scratch[columns[column]]


@inlined
def forward(program: NDArray[np.int64], weights: Float32s, scratch: Float32s) -> None:
    """Run every layer on the one input row that starts `scratch`."""
    for index in range(len(program)):
        kind, source, n_inputs, target, n_outputs, offset = program[index]
        inputs = scratch[source : source + n_inputs]
        outputs = scratch[target : target + n_outputs]
        if kind == DENSE:
            _dense(inputs, weights[offset:], outputs)
        else:
            _elementwise(kind, weights[offset], inputs, outputs)


@inlined
def _dense(inputs: Float32s, weights: Float32s, outputs: Float32s) -> None:
    done = at = 0
    while done + WIDE - NARROW < len(outputs):
        wide = load(weights, at, WIDE)
        for index in range(len(inputs)):
            at += WIDE
            wide = multiply_add(inputs[index], load(weights, at, WIDE), wide)
        store(outputs, done, wide)
        done, at = done + WIDE, at + WIDE
    while done < len(outputs):
        narrow = load(weights, at, NARROW)
        for index in range(len(inputs)):
            at += NARROW
            narrow = multiply_add(inputs[index], load(weights, at, NARROW), narrow)
        store(outputs, done, narrow)
        done, at = done + NARROW, at + NARROW


@inlined
def _elementwise(kind: int, scale: float, inputs: Float32s, outputs: Float32s) -> None:
    if kind == RELU:  # Apart, so that the usual case is vectorised.
        for index in range(len(inputs)):
            outputs[index] = np.float32(0) if inputs[index] < 0 else inputs[index]
        return
    for index in range(len(inputs)):
        x = inputs[index]
        if kind == RESCALE:
            outputs[index] = scale * x
        elif kind == TANH:
            outputs[index] = math.tanh(x)
        elif kind == ELU:
            outputs[index] = x if x > 0 else math.expm1(x)
        else:
            outputs[index] = (x if kind == SILU else 1.0) / (1.0 + math.exp(-x))
