"""Arithmetic, rounding and comparisons."""

from __future__ import annotations

import operator
from collections.abc import Callable

from abstract_api.backend import dtypes as dt
from abstract_graph._onnx.export.carriers import ordered
from abstract_graph._onnx.export.expr import Expr
from abstract_graph._onnx.export.rule_table import Use, elementwise, lowers, native
from abstract_graph._onnx.export.rules.bits import shift_right
from abstract_graph._onnx.export.selection import copysign, isinf, isnan, signbit, some, where

# Bools and integers

elementwise({"add": operator.or_, "multiply": operator.and_}, dt.BOOLEAN)
elementwise(
    {
        "add": operator.add,
        "subtract": operator.sub,
        "multiply": operator.mul,
        "negative": operator.neg,
    },
    dt.INTEGRAL,
)
elementwise({"abs": abs}, dt.SIGNED)
elementwise({"abs": lambda x: x}, dt.UNSIGNED, exact=True)
elementwise(dict.fromkeys(["floor", "ceil", "round"], lambda x: x), dt.INTEGRAL, exact=True)


def _signed_quotient(a: Expr, b: Expr) -> Expr:
    # Dividing by 0, or the least int64 by -1, is a trap that ends the process.
    trap = b.equals(0) | b.equals(-1)
    divisor = where(trap, 1, b)
    truncated = a / divisor
    rest = a - truncated * divisor
    floored = truncated - (~rest.equals(0) & ((rest < 0) ^ (divisor < 0))).cast(dt.int64)
    return where(trap, a * b, floored)


def _unsigned_quotient(a: Expr, b: Expr) -> Expr:
    # Half of `a` fits an int64, and twice its quotient is short by at most one.
    estimate = where(b > 0, shift_right(a, a.like(1)) / where(b > 0, b, 1) * 2, 0)
    short = ordered(a - estimate * b, dt.uint64) >= ordered(b, dt.uint64)
    return where(b.equals(0), 0, estimate + short.cast(dt.int64))


@lowers("floor_divide", dtypes=dt.INTEGRAL)
def _quotient(use: Use, a: Expr, b: Expr) -> Expr:
    return (_unsigned_quotient if use.dtype is dt.uint64 else _signed_quotient)(a, b)


@lowers("remainder", dtypes=dt.INTEGRAL, exact=True)
def _integer_remainder(use: Use, a: Expr, b: Expr) -> Expr:
    return where(b.equals(0), 0, a - _quotient(use, a, b) * b)


@lowers("pow", dtypes=dt.INTEGRAL)
def _integer_power(use: Use, base: Expr, exponent: Expr) -> Expr:
    """By repeated squaring, as onnxruntime's Pow goes through float64."""

    def step(result: Expr, square: Expr, bits: Expr) -> list[Expr]:
        result = where(bits.op("Mod", 2).equals(1), result * square, result)
        return [result, square * square, shift_right(bits, bits.like(1))]

    ones = base * 0 + exponent * 0 + 1
    start = ones, base, exponent
    power = use.builder.loop(lambda result, square, bits: some(~bits.equals(0)), step, *start)[0]
    if use.dtype in dt.UNSIGNED:
        return power
    return where((exponent < 0) & ~abs(base).equals(1), 0, power)


# Floats


def _truncated_remainder(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """C's `fmod`, and whether it is on the wrong side of zero for a division that floors."""
    rest = a.op("Mod", b, fmod=1)
    return rest, ~rest.equals(0) & ((rest < 0) ^ (b < 0))


def _float_remainder(a: Expr, b: Expr) -> Expr:
    rest, wrong = _truncated_remainder(a, b)
    return copysign(where(wrong, rest + b, rest), b)


def _float_quotient(a: Expr, b: Expr) -> Expr:
    # Flooring a / b would be off by one where that rounds up to a whole number.
    rest, wrong = _truncated_remainder(a, b)
    whole = ((a - rest) / b).op("Round") - wrong.cast(a.dtype)
    plain = a / b
    return where(isinf(a) | isinf(b) | b.equals(0), plain, copysign(whole, plain))


elementwise(
    {"floor_divide": _float_quotient, "remainder": _float_remainder, "pow": native("Pow")},
    dt.REAL_FLOATING,
)
elementwise(
    {
        "negative": operator.neg,
        "abs": abs,
        "floor": native("Floor"),
        "ceil": native("Ceil"),
        "round": native("Round"),
        "maximum": native("Max"),
        "minimum": native("Min"),
        "signbit": signbit,
        "copysign": copysign,
        "isnan": isnan,
    },
    dt.REAL_FLOATING,
    exact=True,
)

# Comparisons

elementwise({"equal": Expr.equals, "where": where}, exact=True)


def _comparison(compare: Callable[[Expr, Expr], Expr]) -> Callable[..., Expr]:
    return lambda use, a, b: compare(ordered(a, use.dtype), ordered(b, use.dtype))


_less = lowers("less")(_comparison(operator.lt))
lowers("less_equal")(_comparison(operator.le))

# Some releases of onnxruntime compare only 32 bits in Max and Min.
lowers("maximum", dtypes=dt.BOOLEAN | dt.INTEGRAL, exact=True)(
    lambda use, a, b: where(_less(use, a, b), b, a)
)
lowers("minimum", dtypes=dt.BOOLEAN | dt.INTEGRAL, exact=True)(
    lambda use, a, b: where(_less(use, a, b), a, b)
)
