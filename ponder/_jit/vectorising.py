"""What LLVM needs to vectorise a loop around a user's function, without changing its results."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba.core import cgutils, types
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array

from ponder._jit import IS_DISABLED, sines

_WIDTHS = 4, 8  # The doubles in a register of AVX2, and of AVX-512.
_SINE_CALL = re.compile(r"call double @llvm\.(sin|cos)\.f64\(double ([^)]+)\)(?: #\d+)?")


def _intrinsic(plain: Callable[..., Any]) -> Callable[[Any], Any]:
    """Make an intrinsic, for which `plain` stands in when Numba is switched off."""
    return lambda define: plain if IS_DISABLED else intrinsic(prefer_literal=True)(define)


@_intrinsic(lambda like, size: np.empty(size, like.dtype))
def local_array(typing_context: Any, like: Any, size: Any) -> Any:
    """Make an unfilled array on the stack, of the dtype of `like` and a constant `size`.

    LLVM knows that nothing else points to it. If it is only indexed by constants, the bounds
    checks fold and it lives in registers. It must not outlive the function that made it.
    """
    if not isinstance(size, types.IntegerLiteral):
        return None
    kind = types.Array(like.dtype, 1, "C")

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        item = context.get_data_type(like.dtype)
        memory = cgutils.alloca_once(builder, ir.ArrayType(item, size.literal_value))
        shape, strides = (
            [cgutils.intp_t(size.literal_value)],
            [cgutils.intp_t(context.get_abi_sizeof(item))],
        )
        array, data = (
            context.make_array(kind)(context, builder),
            builder.bitcast(memory, item.as_pointer()),
        )
        populate_array(array, data, shape, strides, itemsize=strides[0], meminfo=None)
        return array._getvalue()

    return kind(like, size), generate


@_intrinsic(lambda: None)
def prefer_wide_vectors(typing_context: Any) -> Any:
    """Let the calling kernel's loops use AVX-512, which LLVM avoids unless it is asked."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        # llvmlite's own `add` takes only the attributes that have no value.
        set.add(builder.function.attributes, '"prefer-vector-width"="512"')

    return types.void(), generate


@_intrinsic(lambda function, arguments: function(*arguments))
def call_vectorisable(typing_context: Any, function: Any, arguments: Any) -> Any:
    """Call a `user_function` on a tuple of arguments, with vector forms for its sines."""
    called = function.get_call_type(typing_context, tuple(arguments), {})

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        compiled = function.dispatcher.overloads[called.args]
        library = compiled.library
        if sines.are_exact(context.codegen().magic_tuple()[2]):
            library = _with_vector_sines(library)
        context.add_linking_libs([library])
        unpacked = cgutils.unpack_tuple(builder, values[1])
        return context.call_internal(builder, compiled.fndesc, compiled.signature, unpacked)

    return called.return_type(function, arguments), generate


def _with_vector_sines(library: Any) -> Any:
    """Copy optimised code, and name at each call of a sine or cosine what can replace it."""
    module, variants = ir.Module(), {}

    def mark(call: re.Match[str], block: list[tuple[str, str]]) -> str:
        function, angle = call.groups()
        paired = ("sin", angle) in block and ("cos", angle) in block
        names = []
        for width in _WIDTHS:
            name = f"ponder_{function}{'_paired' * paired}_{width}"
            if name not in variants:
                variants[name] = sines.define(module, name, function, width, paired)
                variants[name].linkage = "weak_odr"  # Kept, though nothing calls it yet.
            names.append(f"_ZGV_LLVM_N{width}v_llvm.{function}.f64({name})")
        attribute = f'"vector-function-abi-variant"="{",".join(names)}"'
        return f"call double @llvm.{function}.f64(double {angle}) {attribute}"

    blocks = [
        _SINE_CALL.sub(lambda call: mark(call, _SINE_CALL.findall(block)), block)  # noqa: B023
        for block in library.get_llvm_str().split("\n\n")
    ]
    if not variants:
        return library
    copy = library.codegen.create_library(library.name)
    copy.add_llvm_module(binding.parse_assembly("\n\n".join(blocks)))
    module.triple, module.data_layout = (
        library._final_module.triple,
        library._final_module.data_layout,
    )
    copy.add_ir_module(module)
    return copy
