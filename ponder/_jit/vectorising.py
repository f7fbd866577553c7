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


def _in_turn(function: Callable[..., None], n_lanes: int, shared: Any) -> None:
    for lane in range(n_lanes):
        function(lane, shared)


@_intrinsic(_in_turn)
def for_each_lane(typing_context: Any, function: Any, n_lanes: Any, shared: Any) -> Any:
    """Call an `inlined` `function(lane, shared)` for each lane, in a loop that may vectorise.

    LLVM would take sines and cosines one lane at a time, so it is given vector forms of them.
    """
    called = function.get_call_type(typing_context, (types.intp, shared), {})

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        compiled, features = (
            function.dispatcher.overloads[called.args],
            context.codegen().magic_tuple()[2],
        )
        library, width = compiled.library, None
        if sines.are_exact(features) and _vectorises_sines(context, compiled):
            # A sine is a long chain of steps. Four registers of them hide each other's waits.
            width = 32 if "+avx512f" in features else 16
            library = _with_vector_sines(compiled, width)
        context.add_linking_libs([library])
        _write_loop(context, builder, compiled, arguments[1], arguments[2], width)

    return types.void(function, types.intp, shared), generate


def _write_loop(
    context: Any, builder: Any, compiled: Any, n_lanes: Any, shared: Any, width: int | None = None
) -> None:
    with cgutils.for_range(builder, n_lanes) as loop:
        context.call_internal(builder, compiled.fndesc, compiled.signature, [loop.index, shared])
        latch = builder.block
    if width:
        module = builder.module
        hint = module.add_metadata(["llvm.loop.vectorize.width", ir.IntType(32)(width)])
        # A loop's metadata begins with a reference to itself.
        node = ir.MDValue(module, [], str(len(module.metadata)))
        node.operands = node, hint
        latch.terminator.set_metadata("llvm.loop", node)


def _vectorises_sines(context: Any, compiled: Any) -> bool:
    """Try the loop with no width set, since LLVM prints a complaint if it cannot keep to one."""
    if not _SINE_CALL.search(_code_of(compiled)):
        return False
    trial = context.codegen().create_library("trial")
    module, kinds = trial.create_ir_module("trial"), compiled.signature.args
    kind = context.call_conv.get_function_type(types.void, kinds)
    function = ir.Function(module, kind, f"trial_{compiled.fndesc.mangled_name}")
    builder = ir.IRBuilder(function.append_basic_block())
    _write_loop(
        context, builder, compiled, *context.call_conv.decode_arguments(builder, kinds, function)
    )
    context.call_conv.return_native_none(builder)
    trial.add_ir_module(module)
    trial.add_linking_library(_with_vector_sines(compiled, 4))
    trial.finalize()
    return "call <4 x double> @ponder_" in trial.get_llvm_str()


def _with_vector_sines(compiled: Any, width: int) -> Any:
    """Copy optimised code, and name at each call of a sine or cosine what can replace it."""
    copy = compiled.library.codegen.create_library("vector sines")
    variants = copy.create_ir_module("sines")

    def mark(block: str) -> str:
        calls = _SINE_CALL.findall(block)

        def marked(call: re.Match[str]) -> str:
            function, angle = call.groups()
            paired = ("sin", angle) in calls and ("cos", angle) in calls
            name = f"ponder_{function}{'_paired' * paired}_{width}"
            if name not in variants.globals:
                # This linkage keeps it, though nothing calls it yet.
                sines.define(variants, name, function, width, paired).linkage = "weak_odr"
            scalar = f"llvm.{function}.f64"
            attribute = f'"vector-function-abi-variant"="_ZGV_LLVM_N{width}v_{scalar}({name})"'
            return f"call double @{scalar}(double {angle}) {attribute}"

        return _SINE_CALL.sub(marked, block)

    code = binding.parse_assembly("\n\n".join(map(mark, _code_of(compiled).split("\n\n"))))
    code.get_function(compiled.fndesc.mangled_name).linkage = "external"
    copy.add_llvm_module(code)
    copy.add_ir_module(variants)
    return copy


def _code_of(compiled: Any) -> str:
    """Return a function's optimised IR, also if it came from the disk cache."""
    return str(compiled.library._get_module_for_linking())
