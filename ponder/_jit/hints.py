"""Telling the compiler which way a branch goes."""

from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic


@intrinsic
def _rarely(typing_context: Any, condition: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        flag = ir.IntType(1)
        kind = ir.FunctionType(flag, [flag, flag])
        expect = cgutils.get_or_insert_function(builder.module, kind, "llvm.expect.i1")
        return builder.call(expect, [context.is_true(builder, condition, args[0]), flag(0)])

    return types.boolean(condition), generate


# `if rarely(condition):` keeps a branch off a hot path. Without it, the compiler may work out both
# sides and pick one, divisions and all, and it shares the registers evenly between them.
rarely: Any = bool if numba.config.DISABLE_JIT else _rarely
