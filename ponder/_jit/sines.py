"""A vector sine and cosine, in LLVM's IR, that give the very bits of the C library's.

Each lane is worked out to a few thousandths of an ulp. glibc's result is within 0.518 ulp of
the truth, so it can only be the nearest double, unless the truth lies close to the midpoint of
two. Those lanes, one in sixteen, are left to glibc, as are huge and non-finite angles. This is
Ziv's (1991) rounding test, with the library's error in the place of our own.
"""

import math
import platform
from collections.abc import Iterable
from fractions import Fraction
from typing import Any

from llvmlite import ir
from numba.core import cgutils

_DOUBLE, _INT = ir.DoubleType(), ir.IntType(64)
_PI = Fraction("3.14159265358979323846264338327950288419716939937510")
_N_KNOTS = 256  # In a full turn.
_DOUBT = 1 / 32  # In ulps from a midpoint: glibc's 0.018, our own error, and a margin.
_ROUNDER = 1.5 * 2.0**52  # Adding it leaves the nearest integer in the lowest bits.


def are_exact(cpu_features: str) -> bool:
    """Tell whether the C library has the accuracy, and the CPU the fused multiply-add, needed."""
    library, version = platform.libc_ver()
    is_known = library == "glibc" and [*map(int, version.split(".")[:2])] >= [2, 28]
    return is_known and "+fma" in cpu_features.split(",")


def define(module: ir.Module, name: str, function: str, width: int, paired: bool) -> ir.Function:
    """Add `function`, "sin" or "cos", of `width` doubles to a module.

    Args:
        paired: Whether to match code that takes both of one angle. That compiles to a call of
            `sincos`, whose last bit can differ from that of `sin` and `cos`.
    """
    vector = ir.VectorType(_DOUBLE, width)
    defined = ir.Function(module, ir.FunctionType(vector, [vector]), name)
    builder = ir.IRBuilder(defined.append_basic_block())
    (angles,) = defined.args
    values, sure = _estimate(_Lanes(builder, angles), _N_KNOTS // 4 * (function == "cos"))
    if function == "sin":  # Zero keeps its sign. It is common, as idle lanes hold it.
        is_zero = builder.fcmp_ordered("==", angles, vector(None))
        values, sure = builder.select(is_zero, angles, values), builder.or_(sure, is_zero)
    doubts = builder.zext(builder.bitcast(builder.not_(sure), ir.IntType(width)), _INT)
    inputs, outputs, left = (
        cgutils.alloca_once_value(builder, value) for value in (angles, values, doubts)
    )
    test, mend, done = (defined.append_basic_block() for _ in range(3))
    builder.branch(test)

    builder.position_at_end(test)
    doubts = builder.load(left)
    builder.cbranch(builder.icmp_unsigned("!=", doubts, _INT(0)), mend, done)

    builder.position_at_end(mend)
    lane = builder.cttz(doubts, cgutils.true_bit)
    source, target = (
        builder.gep(builder.bitcast(each, _DOUBLE.as_pointer()), [lane])
        for each in (inputs, outputs)
    )
    angle = builder.load(source)
    both = {
        each: builder.call(module.declare_intrinsic(f"llvm.{each}", [_DOUBLE]), [angle])
        for each in ("sin", "cos")
    }
    builder.store(both.pop(function), target)
    if paired:  # An empty piece of assembly keeps the other one in use.
        builder.asm(ir.FunctionType(ir.VoidType(), [_DOUBLE]), "", "x", [*both.values()], True)
    builder.store(builder.and_(doubts, builder.sub(doubts, _INT(1))), left)
    builder.branch(test)

    builder.position_at_end(done)
    builder.ret(builder.load(outputs))
    return defined


def _estimate(angle: "_Lanes", shift: int) -> tuple[ir.Value, ir.Value]:
    """Return the sines of angles that are `shift` knots further on, and which are beyond doubt."""
    # The angle is a knot plus a small offset. A name with `_low` is what rounding left out.
    spacing, spacing_low = _split(2 * _PI / _N_KNOTS)
    rounded = angle.fma(1 / spacing, _ROUNDER)
    knot = rounded - _ROUNDER
    offset, offset_low = knot.fma(-spacing, angle).sum(knot * -spacing_low)
    sin, sin_low, cos, cos_low = _look_up(rounded, shift)

    # sin(knot + offset) = sin(knot) cos(offset) + cos(knot) sin(offset), by Taylor's series.
    square, rise = offset * offset, cos * offset
    even = square.fma(-1 / 720, 1 / 24).fma(square, -1 / 2)
    odd = square.fma(-1 / 5040, 1 / 120).fma(square, -1 / 6)
    head, head_low = sin.sum(rise)
    lows = cos.fma(offset_low, cos_low.fma(offset, sin_low)) + cos.fma(offset, rise * -1.0)
    value, error = head.sum(square.fma(sin.fma(even, rise * odd), head_low + lows))

    builder, size = angle.builder, abs(angle)
    rounds_alike = error.fma(0.5 / (0.5 - _DOUBT), value).compare("==", value)
    # Very near a root, the error of the spacing would show.
    is_reduced = builder.and_(size.compare("<", 2.0**26), abs(value).compare(">", size * 2.0**-38))
    return value.value, builder.and_(rounds_alike, is_reduced)


def _look_up(rounded: "_Lanes", shift: int) -> list["_Lanes"]:
    """Fetch each lane's row of `_knots`. Whole rows load faster than columns are gathered."""
    builder, vector = rounded.builder, rounded.value.type
    if (table := builder.module.globals.get("ponder_knots")) is None:
        row_type = ir.VectorType(_DOUBLE, 4)
        rows = ir.ArrayType(row_type, _N_KNOTS)([row_type(row) for row in _knots()])
        table = cgutils.global_constant(builder.module, "ponder_knots", rows)
    knots = builder.bitcast(rounded.value, ir.VectorType(_INT, vector.count))
    knots = builder.and_(builder.add(knots, knots.type(shift)), knots.type(_N_KNOTS - 1))
    rows = [
        builder.load(builder.gep(table, [_INT(0), builder.extract_element(knots, _INT(lane))]))
        for lane in range(vector.count)
    ]

    def shuffle(first: ir.Value, second: ir.Value, picks: Iterable[int]) -> ir.Value:
        picks = list(picks)
        return builder.shuffle_vector(
            first, second, ir.VectorType(ir.IntType(32), len(picks))(picks)
        )

    while len(rows) > 4:
        pairs = zip(rows[::2], rows[1::2], strict=True)
        rows = [shuffle(first, second, range(2 * first.type.count)) for first, second in pairs]
    for _ in range(2):  # Parting the even from the odd, twice, turns rows of four into columns.
        rows = [
            shuffle(rows[pair], rows[pair + 1], range(odd, 2 * vector.count, 2))
            for odd in (0, 1)
            for pair in (0, 2)
        ]
    return [_Lanes(builder, column) for column in rows]


def _knots() -> list[list[float]]:
    """List the sine and cosine of each knot, each as a sum of two doubles."""
    quarter, unit = _N_KNOTS // 4, 2**160
    sines = []
    for knot in range(quarter + 1):
        angle = int(unit * 2 * _PI * knot / _N_KNOTS)
        terms = (angle**n // (unit ** (n - 1) * math.factorial(n)) for n in range(1, 45, 2))
        sines.append(Fraction(sum(term * (-1) ** n for n, term in enumerate(terms)), unit))
    sines += sines[-2:0:-1]
    sines += [-sine for sine in sines]
    cosines = sines[quarter:] + sines[:quarter]
    return [[*_split(sine), *_split(cosine)] for sine, cosine in zip(sines, cosines, strict=True)]


def _split(number: Fraction) -> tuple[float, float]:
    return float(number), float(number - Fraction(float(number)))


class _Lanes:
    """A vector of doubles, whose arithmetic writes instructions. A float stands for all lanes."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder, self.value = builder, value

    def __add__(self, other: Any) -> "_Lanes":
        return _Lanes(self.builder, self.builder.fadd(*self._with(other)))

    def __sub__(self, other: Any) -> "_Lanes":
        return _Lanes(self.builder, self.builder.fsub(*self._with(other)))

    def __mul__(self, other: Any) -> "_Lanes":
        return _Lanes(self.builder, self.builder.fmul(*self._with(other)))

    def __abs__(self) -> "_Lanes":
        return self._call("fabs")

    def fma(self, factor: Any, addend: Any) -> "_Lanes":
        """Multiply and add, rounding once."""
        return self._call("fma", factor, addend)

    def sum(self, smaller: "_Lanes") -> tuple["_Lanes", "_Lanes"]:
        """Return the rounded sum, and exactly what it lacks (Dekker, 1971)."""
        total = self + smaller
        return total, (self - total) + smaller

    def compare(self, operator: str, other: Any) -> ir.Value:
        """Return a flag for each lane, which is false for NaN."""
        return self.builder.fcmp_ordered(operator, *self._with(other))

    def _with(self, *others: Any) -> list[ir.Value]:
        vector = self.value.type
        return [
            each.value if isinstance(each, _Lanes) else vector([each] * vector.count)
            for each in (self, *others)
        ]

    def _call(self, name: str, *others: Any) -> "_Lanes":
        vector, arguments = self.value.type, self._with(*others)
        kind = ir.FunctionType(vector, [vector] * len(arguments))
        function = cgutils.get_or_insert_function(
            self.builder.module, kind, f"llvm.{name}.v{vector.count}f64"
        )
        return _Lanes(self.builder, self.builder.call(function, arguments))
