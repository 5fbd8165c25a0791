"""Exponentials, logarithms, roots and trigonometry. Integers are taken as float32."""

from __future__ import annotations

import math

from abstract_api._array import namespace as xp
from abstract_api._array.conversion import widened
from abstract_api._array.define.elementwise import binary, elementwise, unary
from abstract_api._array.define.inference import promoting
from abstract_api._array.define.op import Op, apply1, apply2, floats_of
from abstract_api._array.math.complex_numbers import from_parts, on_each_part
from abstract_api._array.tensor import Operand, Tensor
from abstract_api._core.dtypes import COMPLEX, FLOATING, REAL_FLOATING

__all__ = [
    "acos",
    "acosh",
    "asin",
    "asinh",
    "atan",
    "atan2",
    "atanh",
    "cos",
    "cosh",
    "erf",
    "erfc",
    "exp",
    "expm1",
    "hypot",
    "log",
    "log1p",
    "log2",
    "log10",
    "logaddexp",
    "rsqrt",
    "sin",
    "sinh",
    "sqrt",
    "tan",
    "tanh",
]

EXP = unary("exp", FLOATING, lambda g, y, x: g * y)


def exp(x: Operand, /) -> Tensor:
    """The exponential."""
    return apply1(EXP, x)


def _complex_expm1(z: Tensor) -> Tensor:
    a, b = xp.real(z), xp.imag(z)
    plain = exp(z)
    near_zero = expm1(a) * cos(b) - 2 * sin(b / 2) ** 2
    re = xp.where(abs(a) < 1, near_zero, xp.real(plain) - 1)
    return from_parts(xp.where(z == 0, 0, re), xp.imag(plain))


EXPM1 = unary("expm1", FLOATING, lambda g, y, x: g * exp(x), by_parts=_complex_expm1)


def expm1(x: Operand, /) -> Tensor:
    """`exp(x) - 1`, accurate near zero."""
    return apply1(EXPM1, x)


LOG = unary("log", FLOATING, lambda g, y, x: g / x)


def log(x: Operand, /) -> Tensor:
    """The natural logarithm."""
    return apply1(LOG, x)


def _complex_log1p(z: Tensor) -> Tensor:
    a, b = xp.real(z), xp.imag(z)
    plain = log(from_parts(1 + a, b))
    near_zero = log1p(a * (2 + a) + b * b) / 2
    return from_parts(xp.where(abs(z) < 0.5, near_zero, xp.real(plain)), xp.imag(plain))


LOG1P = unary("log1p", FLOATING, lambda g, y, x: g / (1 + x), by_parts=_complex_log1p)


def log1p(x: Operand, /) -> Tensor:
    """`log(1 + x)`, accurate near zero."""
    return apply1(LOG1P, x)


def _logarithm(base: int) -> Op:
    ln = math.log(base)
    rescale = on_each_part(lambda x: x / ln)
    return unary(
        f"log{base}", FLOATING, lambda g, y, x: g / (x * ln), by_parts=lambda z: rescale(log(z))
    )


LOG2 = _logarithm(2)


def log2(x: Operand, /) -> Tensor:
    """The logarithm to base 2."""
    return apply1(LOG2, x)


LOG10 = _logarithm(10)


def log10(x: Operand, /) -> Tensor:
    """The logarithm to base 10."""
    return apply1(LOG10, x)


SQRT = unary("sqrt", FLOATING, lambda g, y, x: g / (y + y))


def sqrt(x: Operand, /) -> Tensor:
    """The square root."""
    return apply1(SQRT, x)


def _gaussian(x: Tensor) -> Tensor:
    return exp(-x * x) * (2 / math.sqrt(math.pi))


ERF = unary("erf", REAL_FLOATING, lambda g, y, x: g * _gaussian(x))


def erf(x: Operand, /) -> Tensor:
    """The error function."""
    return apply1(ERF, x)


ERFC = unary("erfc", REAL_FLOATING, lambda g, y, x: -g * _gaussian(x))


def erfc(x: Operand, /) -> Tensor:
    """`1 - erf(x)`, accurate for large `x`."""
    return apply1(ERFC, x)


SIN = unary("sin", FLOATING, lambda g, y, x: g * cos(x))


def sin(x: Operand, /) -> Tensor:
    """The sine of an angle in radians."""
    return apply1(SIN, x)


COS = unary("cos", FLOATING, lambda g, y, x: -g * sin(x))


def cos(x: Operand, /) -> Tensor:
    """The cosine of an angle in radians."""
    return apply1(COS, x)


TAN = unary("tan", FLOATING, lambda g, y, x: g * (1 + y * y))


def tan(x: Operand, /) -> Tensor:
    """The tangent of an angle in radians."""
    return apply1(TAN, x)


ASIN = unary("asin", FLOATING, lambda g, y, x: g / sqrt((1 - x) * (1 + x)))


def asin(x: Operand, /) -> Tensor:
    """The inverse sine, in radians."""
    return apply1(ASIN, x)


ACOS = unary("acos", FLOATING, lambda g, y, x: -g / sqrt((1 - x) * (1 + x)))


def acos(x: Operand, /) -> Tensor:
    """The inverse cosine, in radians."""
    return apply1(ACOS, x)


ATAN = unary("atan", FLOATING, lambda g, y, x: g / (1 + x * x))


def atan(x: Operand, /) -> Tensor:
    """The inverse tangent, in radians."""
    return apply1(ATAN, x)


SINH = unary("sinh", FLOATING, lambda g, y, x: g * cosh(x))


def sinh(x: Operand, /) -> Tensor:
    """The hyperbolic sine."""
    return apply1(SINH, x)


COSH = unary("cosh", FLOATING, lambda g, y, x: g * sinh(x))


def cosh(x: Operand, /) -> Tensor:
    """The hyperbolic cosine."""
    return apply1(COSH, x)


def bell(name: str, rate: float) -> Op:
    """Define the backward op of sigmoid (rate 1) or tanh (rate 2): `g` times a bell-shaped slope.

    It is computed from `x`, since in the tails the rounded result no longer gives the slope.
    """

    def decomposition(g: Tensor, x: Tensor) -> Tensor:
        small = exp(abs(x) * -rate)
        return g * (small * rate**2 / xp.square(1 + small))

    op: Op = elementwise(
        name,
        "g x",
        promoting(REAL_FLOATING),
        lambda h, y, g, x: apply2(op, h, x),
        lambda h, y, g, x: h * y * tanh(x * (rate / 2)) * -rate,
        decomposition=decomposition,
    )
    return op


TANH_BACKWARD = bell("tanh_backward", 2)


def _tanh_gradient(g: Tensor, y: Tensor, x: Tensor) -> Tensor:
    if x.spec.dtype not in COMPLEX:
        return apply2(TANH_BACKWARD, g, x)
    # Of 1 - y and 1 + y, the one that would cancel is the other times a small exponential.
    left = xp.real(x) < 0
    return g * exp(xp.where(left, x, -x) * 2) * xp.square(1 + xp.where(left, -y, y))


TANH = unary("tanh", FLOATING, _tanh_gradient)


def tanh(x: Operand, /) -> Tensor:
    """The hyperbolic tangent."""
    return apply1(TANH, x)


ASINH = unary(
    "asinh", FLOATING, lambda g, y, x: g / (sqrt(1 + x * x) if x.dtype in COMPLEX else hypot(x, 1))
)


def asinh(x: Operand, /) -> Tensor:
    """The inverse hyperbolic sine."""
    return apply1(ASINH, x)


ACOSH = unary("acosh", FLOATING, lambda g, y, x: g / (sqrt(x - 1) * sqrt(x + 1)))


def acosh(x: Operand, /) -> Tensor:
    """The inverse hyperbolic cosine."""
    return apply1(ACOSH, x)


ATANH = unary("atanh", FLOATING, lambda g, y, x: g / ((1 - x) * (1 + x)))


def atanh(x: Operand, /) -> Tensor:
    """The inverse hyperbolic tangent."""
    return apply1(ATANH, x)


def _over_radius(x: Tensor, radius: Tensor) -> Tensor:
    """`x / radius`, and 0 at the origin."""
    return x / xp.where(radius == 0, 1, radius)


HYPOT = binary(
    "hypot",
    REAL_FLOATING,
    lambda g, y, a, b: g * _over_radius(a, y),
    lambda g, y, a, b: g * _over_radius(b, y),
)


def hypot(x1: Operand, x2: Operand, /) -> Tensor:
    """`sqrt(x1**2 + x2**2)`, without overflow on the way."""
    return apply2(HYPOT, x1, x2)


def _over_squares(own: Tensor, other: Tensor) -> Tensor:
    radius = hypot(own, other)
    return _over_radius(_over_radius(own, radius), radius)


ATAN2 = binary(
    "atan2",
    REAL_FLOATING,
    lambda g, y, a, b: g * _over_squares(b, a),
    lambda g, y, a, b: -g * _over_squares(a, b),
)


def atan2(x1: Operand, x2: Operand, /) -> Tensor:
    """The angle of the point `(x2, x1)`, in radians."""
    return apply2(ATAN2, x1, x2)


def _gap(a: Tensor, b: Tensor) -> Tensor:
    """`a - b`, and 0 for equal infinities."""
    tied = xp.isinf(a) & (a == b)
    return xp.where(tied, 0, a) - xp.where(tied, 0, b)


LOGADDEXP = binary(
    "logaddexp",
    REAL_FLOATING,
    lambda g, y, a, b: g * activations.sigmoid(_gap(a, b)),
    lambda g, y, a, b: g * activations.sigmoid(_gap(b, a)),
    decomposition=lambda a, b: xp.maximum(a, b) + log1p(exp(-abs(_gap(a, b)))),
)


def logaddexp(x1: Operand, x2: Operand, /) -> Tensor:
    """`log(exp(x1) + exp(x2))`, without overflow on the way."""
    return apply2(LOGADDEXP, x1, x2)


# The activations are defined with these ops, and are needed here only when a rule runs.
from abstract_api._array.nn import activations  # noqa: E402


def rsqrt(x: Operand, /) -> Tensor:
    """`1 / sqrt(x)`."""
    (x,) = floats_of(x)
    return xp.astype(1 / sqrt(widened(x)), x.dtype, copy=False)
