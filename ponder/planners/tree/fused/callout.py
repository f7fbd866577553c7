"""Asking a network that is not dense from inside the kernel, a row at a time.

One tree has nothing to batch, and a round of the loop in Python costs as much as a small tower.
"""

import ctypes
import time
from typing import Any, NamedTuple, Self

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray

from ponder._jit import inlined
from ponder.models.compiled_steps import copy_row
from ponder.networks.encoding import encoded_signature
from ponder.networks.inference.program import Float32s, coding_of, encode_observation


class CalloutArrays(NamedTuple):
    """What the kernel and the function in Python share. The last four are as in `DenseArrays`."""

    address: int
    row: Float32s  # The encoded input.
    result: Float32s  # The outputs, end to end.
    has_answered: NDArray[np.bool_]  # [1]
    columns: NDArray[np.int64]
    scale: np.float32
    first_label: int
    n_labels: int


class Callout:
    """Stands in a fused search where a `DenseModel` would. It serves one thread."""

    def __init__(self) -> None:
        self._rows = 0
        # The function refers to these and not to this object, or a cycle would keep it alive.
        self._seconds, self._errors = [0.0], list[BaseException]()

    def load(self, network: Any) -> Self:
        """Bind a network's present weights."""
        signature = network.network_signature.input
        row = np.zeros((1, *encoded_signature(signature).shape), np.float32)
        (evaluate, result), has_answered = network._in_place(row), np.ones(1, bool)
        seconds, errors = self._seconds, self._errors

        def answer() -> None:
            try:
                start = time.perf_counter()
                evaluate()
                seconds[0] += time.perf_counter() - start
                has_answered[0] = True
            except BaseException as error:  # It cannot pass through the kernel.
                errors.append(error)

        self._function, self.scratch_size = ctypes.CFUNCTYPE(None)(answer), len(result)
        address: Any = ctypes.cast(self._function, ctypes.c_void_p).value
        shared = row.reshape(-1), result, has_answered, np.arange(len(result))
        self.arrays = CalloutArrays(address, *shared, *coding_of(signature))
        return self

    def count_use(self, n_rows: int, overlap: float, example: Any) -> None:
        """Note the rows that a kernel asked for, and raise what kept the last from an answer."""
        self._rows += n_rows
        if not self.arrays.has_answered[0]:
            # Only a signal can strike outside the function's `try`.
            raise self._errors.pop() if self._errors else KeyboardInterrupt

    def take_use(self) -> tuple[int, float]:
        """Return the rows and seconds counted since the last time."""
        use = self._rows, self._seconds[0]
        self._rows, self._seconds[0] = 0, 0.0
        return use


@intrinsic
def _call(typing_context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.call(builder.inttoptr(args[0], ir.FunctionType(ir.VoidType(), []).as_pointer()), [])

    return types.void(types.intp), generate


@inlined
def call_out(network: CalloutArrays, observation: NDArray[Any], scratch: Float32s) -> bool:
    """As `run_observation`. Also false if the network raised, which `count_use` then does."""
    if not encode_observation(network, observation, network.row):
        return False
    network.has_answered[0] = False
    _call(network.address)
    copy_row(network.result, scratch)
    return network.has_answered[0]
