"""Asking a network that is not dense from inside the kernel, a row at a time.

One tree has nothing to batch, and a round of the loop in Python costs as much as a small tower.
"""

import ctypes
import math
import time
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray

from ponder._jit import inlined
from ponder.data import nested
from ponder.models.compiled_steps import copy_row
from ponder.networks.inference.program import Float32s


class CalloutArrays(NamedTuple):
    """What the kernel and the function in Python share."""

    address: int
    observation: NDArray[Any]
    outputs: Float32s  # The network's, end to end.
    has_answered: NDArray[np.bool_]  # [1]
    columns: NDArray[np.int64]  # As in `DenseArrays`.


class Callout:
    """Stands in a fused search where a `DenseModel` would. It serves one thread."""

    def __init__(self, network: Any, observation_space: Any) -> None:
        heads = nested.leaves(network.network_signature.output)
        stops = np.cumsum([math.prod(head.shape) for head in heads]).tolist()
        self.scratch_size, self._rows = stops[-1], 0
        batch = np.zeros((1, *observation_space.shape), observation_space.dtype)
        outputs, has_answered = np.zeros(stops[-1], np.float32), np.ones(1, bool)
        targets = np.split(outputs[None], stops[:-1], axis=1)
        # The function must not refer to this object, or a cycle would keep the network alive.
        errors: list[BaseException] = []
        seconds = [0.0]

        def answer() -> None:
            try:
                start = time.perf_counter()
                for target, output in zip(targets, network._predict_leaves(batch), strict=True):
                    target[:] = output
                seconds[0] += time.perf_counter() - start
                has_answered[0] = True
            except BaseException as error:  # It cannot pass through the kernel.
                errors.append(error)

        self._function, self._errors, self._seconds = (
            ctypes.CFUNCTYPE(None)(answer),
            errors,
            seconds,
        )
        address: Any = ctypes.cast(self._function, ctypes.c_void_p).value
        columns = np.arange(self.scratch_size)
        self.arrays = CalloutArrays(address, batch.reshape(-1), outputs, has_answered, columns)

    def count_use(self, n_rows: int, overlap: float, example: Any) -> None:
        """Note the rows that a kernel asked for, and raise what kept the last from an answer."""
        self._rows += n_rows
        if not self.arrays.has_answered[0]:
            self.arrays.has_answered[0] = True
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
    """As `run_observation`. False if the network raised, which `count_use` then does."""
    copy_row(observation, network.observation)
    network.has_answered[0] = False
    _call(network.address)
    copy_row(network.outputs, scratch)
    return network.has_answered[0]
