"""Predicting from a dense model's weights, without a framework's overhead.

BLAS gives a row different last bits at different batch sizes, which changes
decisions. This kernel sums each output in one fixed order, whatever the batch.
"""

import itertools
import math
import timeit
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ponder._jit import inlined, kernel
from ponder.data import TensorSignature
from ponder.data.nested import Nest
from ponder.networks.encoding import Encoder
from ponder.networks.inference._simd import add, at_least, load, multiply_add, store, zeros

Float32s = NDArray[np.float32]

DENSE, DENSE_RELU, RESCALE, RELU, TANH, SIGMOID, ELU, SILU = range(8)
ACTIVATIONS = {"relu": RELU, "tanh": TANH, "sigmoid": SIGMOID, "elu": ELU, "silu": SILU}

# Outputs are computed 64 at a time while that many are left, and then 8 at a time.
WIDE, NARROW = 64, 8
# From this many inputs on, a layer lists those that are not zero and reads only their weights.
MANY_INPUTS = 80


class Span(NamedTuple):
    """Where a tensor lies in the scratch row that holds every activation."""

    start: int
    size: int


class Window(NamedTuple):
    """How a convolution slides. Each field is (rows, columns)."""

    image: tuple[int, int]
    positions: tuple[int, int]
    strides: tuple[int, int]
    padding: tuple[int, int]  # Before the image.


class Operation(NamedTuple):
    """One layer. `kernel` and `bias` are indices into the weights, or -1."""

    kind: int
    source: Span
    target: Span
    kernel: int = -1
    bias: int = -1
    scale: float = 1.0
    window: Window | None = None  # For a convolution, which is run as one dense layer.


class DenseLayout(NamedTuple):
    """A dense model's structure. Its flattened inputs start the scratch row."""

    operations: tuple[Operation, ...]
    outputs: tuple[Span, ...]
    output_shapes: tuple[tuple[int, ...], ...]
    scratch_size: int
    input_shapes: tuple[tuple[int, ...], ...] = ()


def padded(size: int) -> int:
    """Round up to a whole number of vectors."""
    return -(-size // NARROW) * NARROW


class DenseArrays(NamedTuple):
    """A dense model as kernels read it."""

    program: NDArray[np.int64]  # [n_operations, 6]
    weights: Float32s
    columns: NDArray[np.int64]  # Where the outputs lie in the scratch row.
    # How an observation becomes an input row: scaled, or with each label made one-hot.
    scale: np.float32
    first_label: int
    n_labels: int


class DenseModel:
    """A layout with its weights packed for the kernel.

    Attributes:
        raw_shape: The shape of the observations that `run_observation` takes, or None if
            they are nested.
        scratch_size: The length of the row that holds every activation.
    """

    def __init__(
        self, layout: DenseLayout, weights: Sequence[np.ndarray], input_signature: Nest
    ) -> None:
        tiles = [_pack(operation, weights) for operation in layout.operations]
        offsets = itertools.accumulate(map(len, tiles), initial=0)
        rows = [(op.kind, *op.source, *op.target, next(offsets)) for op in layout.operations]
        columns = np.concatenate([np.arange(size) + at for at, size in layout.outputs])
        tensor = input_signature if isinstance(input_signature, TensorSignature) else None
        self.raw_shape = tensor and tensor.shape
        labels = (tensor and tensor.categories) or range(0)
        self.arrays = DenseArrays(
            np.array(rows, np.int64).reshape(-1, 6),
            _aligned(tiles),
            columns,
            np.float32(tensor.scale if tensor else 1),
            labels.start,
            len(labels),
        )
        self.output_shapes = layout.output_shapes
        self.scratch_size = layout.scratch_size + max(
            (op.source.size for op in layout.operations), default=0
        )
        stops = np.cumsum([span.size for span in layout.outputs]).tolist()
        self._heads = list(zip([0, *stops], stops, layout.output_shapes, strict=False))
        self._signature = input_signature
        self._rows, self._serial_rows, self._seconds_a_row = 0, 0.0, 0.0

    def predict(self, inputs: Sequence[Float32s]) -> list[Float32s]:
        """Map encoded inputs [n, ...] to one array for each output."""
        n = len(inputs[0])
        flat = [batch.reshape(n, math.prod(batch.shape[1:])) for batch in inputs]
        rows = np.concatenate(flat, axis=1)
        output = np.empty((n, len(self.arrays.columns)), np.float32)
        _predict(*self.arrays[:3], rows, np.empty(self.scratch_size, np.float32), output)
        return [output[:, a:b].reshape(n, *shape) for a, b, shape in self._heads]

    def count_use(self, n_rows: int, overlap: float, example: np.ndarray) -> None:
        """Note the rows that kernels ran, `overlap` at a time, and a batch of their like."""
        self._example = example
        self._rows += n_rows
        self._serial_rows += n_rows / overlap

    def take_use(self) -> tuple[int, float]:
        """Return the rows and seconds counted since the last time.

        A kernel has no clock, so the seconds are estimated by timing some rows here.
        """
        rows, serial_rows, self._rows, self._serial_rows = self._rows, self._serial_rows, 0, 0.0
        if serial_rows and not self._seconds_a_row:
            # A real row, because zeros cost less.
            sample = Encoder(self._signature)(self._example[:1].repeat(128, axis=0))
            seconds = min(timeit.repeat(lambda: self.predict(sample), number=1, repeat=5))
            self._seconds_a_row = seconds / len(sample[0])
        return rows, serial_rows * self._seconds_a_row


def _pack(operation: Operation, weights: Sequence[np.ndarray]) -> Float32s:
    """Lay out a layer in the order it is read: by tile, a bias row and then the kernel."""
    if operation.kind not in (DENSE, DENSE_RELU):
        return np.full(NARROW, operation.scale, np.float32)
    size = operation.target.size
    matrix = np.zeros((1 + operation.source.size, padded(size)), np.float32)
    entries, window = weights[operation.kernel], operation.window
    matrix[1:, :size] = _spread_out(entries, window) if window else entries
    if operation.bias >= 0:
        matrix[0, :size] = np.resize(weights[operation.bias], size)
    n_wide = padded(size) // WIDE * WIDE
    cuts = [*range(WIDE, n_wide + 1, WIDE), *range(n_wide + NARROW, size, NARROW)]
    return np.concatenate([tile.ravel() for tile in np.split(matrix, cuts, axis=1)])


def _spread_out(filters: np.ndarray, window: Window) -> Float32s:
    """Turn filters, [rows, columns, n_in, n_out], into a matrix between flattened images."""
    *extent, n_in, n_out = filters.shape
    # For each axis, [image, positions, extent]: whether that tap of the filter reads that pixel.
    reads = [
        np.arange(length)[:, None, None]
        == stride * np.arange(count)[:, None] - before + np.arange(taps)
        for length, count, stride, before, taps in zip(*window, extent, strict=True)
    ]
    matrix = np.einsum("ypi,xqj,ijcf->yxcpqf", *reads, filters, optimize=True)
    return matrix.reshape(math.prod(window.image) * n_in, math.prod(window.positions) * n_out)


def _aligned(tiles: list[Float32s]) -> Float32s:
    """Join the layers' weights from the start of a cache line, so that no vector straddles two."""
    size = sum(map(len, tiles))
    memory = np.zeros(size + 16, np.float32)
    start = -memory.ctypes.data % 64 // 4
    return np.concatenate(tiles or [memory[:0]], out=memory[start : start + size])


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
def run_observation(model: DenseArrays, observation: NDArray[Any], scratch: Float32s) -> bool:
    """Encode a flat observation as `Encoder` does, and run it. False if a label is unknown."""
    n_labels = model.n_labels
    for index in range(0 if n_labels else len(observation)):
        scratch[index] = np.float32(observation[index]) * model.scale
    for index in range(len(observation) if n_labels else 0):
        label = np.int64(observation[index]) - model.first_label
        if label < 0 or label >= n_labels:
            return False
        for other in range(n_labels):
            scratch[index * n_labels + other] = other == label
    forward(model.program, model.weights, scratch)
    return True


@inlined
def forward(program: NDArray[np.int64], weights: Float32s, scratch: Float32s) -> None:
    """Run every layer on the one input row that starts `scratch`."""
    for index in range(len(program)):
        kind, source, n_inputs, target, n_outputs, offset = program[index]
        inputs = scratch[source : source + n_inputs]
        outputs = scratch[target : target + n_outputs]
        if kind in (DENSE, DENSE_RELU):
            floor = np.float32(0 if kind == DENSE_RELU else -math.inf)
            _dense(inputs, weights[offset:], floor, outputs, scratch[len(scratch) - n_inputs :])
        else:
            _elementwise(kind, weights[offset], inputs, outputs)


@inlined
def _dense(
    inputs: Float32s, weights: Float32s, floor: Any, outputs: Float32s, spare: Float32s
) -> None:
    done = at = n_listed = 0
    is_listed = len(inputs) >= MANY_INPUTS and len(outputs) > WIDE - NARROW
    listed = spare.view(np.int32)
    for index in range(len(inputs) if is_listed else 0):
        listed[n_listed] = index
        n_listed += inputs[index] != 0
    while done + WIDE - NARROW < len(outputs):
        wide = load(weights, at, WIDE)
        at += WIDE
        if is_listed:
            for rank in range(n_listed):
                index = listed[rank]
                wide = multiply_add(inputs[index], load(weights, at + WIDE * index, WIDE), wide)
        else:
            for index in range(len(inputs)):
                wide = multiply_add(inputs[index], load(weights, at + WIDE * index, WIDE), wide)
        store(outputs, done, at_least(floor, wide))
        done, at = done + WIDE, at + WIDE * len(inputs)
    while done < len(outputs):
        store(outputs, done, at_least(floor, _narrow_tile(inputs, weights[at:])))
        done, at = done + NARROW, at + NARROW * (1 + len(inputs))


@inlined
def _narrow_tile(inputs: Float32s, tile: Float32s) -> Any:
    """Sum in four chains: with one, each addition would wait for the last."""
    a = load(tile, 0, NARROW)
    b = c = d = zeros(NARROW)
    index = 0
    while index + 4 <= len(inputs):
        at = NARROW * (1 + index)
        a = multiply_add(inputs[index], load(tile, at, NARROW), a)
        b = multiply_add(inputs[index + 1], load(tile, at + NARROW, NARROW), b)
        c = multiply_add(inputs[index + 2], load(tile, at + 2 * NARROW, NARROW), c)
        d = multiply_add(inputs[index + 3], load(tile, at + 3 * NARROW, NARROW), d)
        index += 4
    for rest in range(index, len(inputs)):
        a = multiply_add(inputs[rest], load(tile, NARROW * (1 + rest), NARROW), a)
    return add(add(a, b), add(c, d))


@inlined
def _elementwise(kind: int, scale: float, inputs: Float32s, outputs: Float32s) -> None:
    for index in range(len(inputs)):
        x = inputs[index]
        if kind == RESCALE:
            outputs[index] = scale * x
        elif kind == RELU:
            outputs[index] = 0.0 if x < 0 else x
        elif kind == TANH:
            outputs[index] = math.tanh(x)
        elif kind == ELU:
            outputs[index] = x if x > 0 else math.expm1(x)
        else:
            outputs[index] = (x if kind == SILU else 1.0) / (1.0 + math.exp(-x))
