"""Arithmetic and rounding, element by element."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from math import nan
from typing import Any

from abstract_api._array import namespace as xp
from abstract_api._array.define.elementwise import binary, elementwise, unary
from abstract_api._array.define.inference import check_dtype, promoting
from abstract_api._array.define.op import apply1, apply2, as_tensors, tensor_of
from abstract_api._array.define.rules import summed
from abstract_api._array.math.complex_numbers import from_parts, on_each_part
from abstract_api._array.tensor import Operand, Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.dtypes import ALL_DTYPES, FLOATING, NUMERIC, ORDERED, REAL
from abstract_api._core.promotion import kind_rank

__all__ = [
    "abs",
    "add",
    "ceil",
    "clip",
    "divide",
    "floor",
    "floor_divide",
    "maximum",
    "minimum",
    "multiply",
    "negative",
    "positive",
    "pow",
    "reciprocal",
    "remainder",
    "round",
    "sign",
    "square",
    "subtract",
    "trunc",
]

ADD = binary(
    "add",
    ALL_DTYPES,
    lambda g, y, a, b: g,
    lambda g, y, a, b: g,
    by_parts=on_each_part(operator.add),
    linear=True,
)


def add(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 + x2`. Integers wrap on overflow."""
    return apply2(ADD, x1, x2)


SUBTRACT = binary(
    "subtract",
    NUMERIC,
    lambda g, y, a, b: g,
    lambda g, y, a, b: -g,
    by_parts=on_each_part(operator.sub),
    linear=True,
)


def subtract(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 - x2`."""
    return apply2(SUBTRACT, x1, x2)


MULTIPLY = binary(
    "multiply", ALL_DTYPES, lambda g, y, a, b: g * b, lambda g, y, a, b: g * a, bilinear=True
)


def multiply(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 * x2`."""
    return apply2(MULTIPLY, x1, x2)


DIVIDE = binary("divide", FLOATING, lambda g, y, a, b: g / b, lambda g, y, a, b: -g * y / b)


def divide(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 / x2`. Integers are divided as float32."""
    return apply2(DIVIDE, x1, x2)


FLOOR_DIVIDE = binary("floor_divide", REAL, None, None)


def floor_divide(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 // x2`, rounded towards minus infinity. An integer divided by zero gives 0."""
    return apply2(FLOOR_DIVIDE, x1, x2)


REMAINDER = binary("remainder", REAL, lambda g, y, a, b: g, lambda g, y, a, b: -g * (a // b))


def remainder(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 % x2`, which has the sign of `x2`. An integer's remainder by zero is 0."""
    return apply2(REMAINDER, x1, x2)


def _pow_by_base(g: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Tensor:
    # a ** 0 is constant, but the formula gives 0 * inf where 1 / a overflows.
    constant = (b == 0) & ~xp.isfinite(1 / a)
    return g * b * a ** xp.where(constant, 0, b - 1)


def _pow_by_exponent(g: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return g * y * xp.log(xp.where(a == 0, 1, a))


def _complex_pow(a: Tensor, b: Tensor) -> Tensor:
    at_zero = xp.where(xp.real(b) > 0, 0, xp.full((), complex(nan, nan), dtype=a.dtype))
    return xp.where(b == 0, 1, xp.where(a == 0, at_zero, xp.exp(b * xp.log(a))))


POW = binary("pow", NUMERIC, _pow_by_base, _pow_by_exponent, by_parts=_complex_pow)


def _is_wide_float(x: Operand) -> bool:
    return isinstance(x, Tensor) and x.dtype in (dt.float32, dt.float64)


def pow(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 ** x2`. An integer to a negative power truncates: it is 0 unless the base is 1 or -1."""
    if type(x2) is int and x2 == 2 and isinstance(x1, Tensor) and x1.dtype in NUMERIC:
        return square(x1)
    if type(x2) in (int, float) and x2 in (2, 3, 4) and _is_wide_float(x1):
        # Products are many times quicker, and at most two roundings away.
        squared = square(x1)
        return squared if x2 == 2 else squared * x1 if x2 == 3 else square(squared)
    if type(x2) is int and 0 < x2 <= 64 and isinstance(x1, Tensor) and x1.dtype in dt.COMPLEX:
        # Multiplying keeps 1j ** 3 exact, which the logarithm would not.
        if x2 == 1:
            return positive(x1)
        return pow(x1, x2 - 1) * x1 if x2 % 2 else square(pow(x1, x2 // 2))
    return apply2(POW, x1, x2)


SQUARE = unary("square", NUMERIC, lambda g, y, x: g * (x + x), decomposition=lambda x: x * x)


def square(x: Operand, /) -> Tensor:
    """`x * x`."""
    return apply1(SQUARE, x)


RECIPROCAL = unary(
    "reciprocal", FLOATING, lambda g, y, x: -g * y * y, decomposition=lambda x: 1 / x
)


def reciprocal(x: Operand, /) -> Tensor:
    """`1 / x`."""
    return apply1(RECIPROCAL, x)


NEGATIVE = unary(
    "negative", NUMERIC, lambda g, y, x: -g, by_parts=on_each_part(operator.neg), linear=True
)


def negative(x: Operand, /) -> Tensor:
    """`-x`."""
    return apply1(NEGATIVE, x)


POSITIVE = unary("positive", NUMERIC, lambda g, y, x: g, decomposition=lambda x: x, linear=True)


def positive(x: Operand, /) -> Tensor:
    """`+x`."""
    return apply1(POSITIVE, x)


ABS = elementwise(
    "abs",
    "x",
    lambda x: ([check_dtype(x, NUMERIC)], dt.real_dtype(x)),
    lambda g, y, x: g * sign(x),
    jvp=summed(lambda t, y, x: xp.real(t * xp.conj(sign(x)))),
    holomorphic=False,
    by_parts=lambda z: xp.hypot(xp.real(z), xp.imag(z)),
)


def abs(x: Operand, /) -> Tensor:
    """The absolute value. Its gradient at 0 is 0."""
    return apply1(ABS, x)


def _sign(x: Tensor) -> Tensor:
    if x.dtype in dt.UNSIGNED:
        return minimum(x, 1)
    return xp.where(x > 0, 1, xp.where(x < 0, -1, abs(x)))


def _direction(z: Tensor) -> Tensor:
    """`z / abs(z)`, scaled first, as the modulus may overflow or underflow."""
    scale = maximum(abs(xp.real(z)), abs(xp.imag(z)))
    re, im = (part / xp.where(scale == 0, 1, scale) for part in (xp.real(z), xp.imag(z)))
    radius = xp.where(scale == 0, 1, xp.hypot(re, im))
    return xp.where(scale == 0, 0, from_parts(re / radius, im / radius))


def _sign_gradient(g: Tensor, y: Tensor, x: Tensor) -> Tensor:
    """The part of `g` perpendicular to `y`. A projection, so it serves as both jvp and vjp."""
    if x.dtype not in dt.COMPLEX:
        return xp.zeros_like(g)
    return 1j * y * xp.imag(xp.conj(y) * g) / xp.where(x == 0, 1, abs(x))


SIGN = unary(
    "sign", NUMERIC, _sign_gradient, holomorphic=False, decomposition=_sign, by_parts=_direction
)


def sign(x: Operand, /) -> Tensor:
    """`x / abs(x)`, and 0 at 0."""
    return apply1(SIGN, x)


def _share(g: Tensor, y: Tensor, own: Tensor, other: Tensor) -> Tensor:
    return xp.where(own == y, xp.where(own == other, g * 0.5, g), 0)


MAXIMUM = binary("maximum", ORDERED, _share, lambda g, y, a, b: _share(g, y, b, a))


def maximum(x1: Operand, x2: Operand, /) -> Tensor:
    """The greater of each pair, or NaN if either is. A tie shares the gradient evenly."""
    return apply2(MAXIMUM, x1, x2)


MINIMUM = binary("minimum", ORDERED, _share, lambda g, y, a, b: _share(g, y, b, a))


def minimum(x1: Operand, x2: Operand, /) -> Tensor:
    """The lesser of each pair, or NaN if either is. A tie shares the gradient evenly."""
    return apply2(MINIMUM, x1, x2)


FLOOR = unary("floor", REAL, None)


def floor(x: Operand, /) -> Tensor:
    """Round towards minus infinity, keeping the dtype."""
    return apply1(FLOOR, x)


CEIL = unary("ceil", REAL, None, decomposition=lambda x: -floor(-x))


def ceil(x: Operand, /) -> Tensor:
    """Round towards infinity, keeping the dtype."""
    return apply1(CEIL, x)


TRUNC = unary("trunc", REAL, None, decomposition=lambda x: xp.where(x < 0, ceil(x), floor(x)))


def trunc(x: Operand, /) -> Tensor:
    """Round towards zero, keeping the dtype."""
    return apply1(TRUNC, x)


ROUND = unary("round", NUMERIC, None, by_parts=on_each_part(lambda x: round(x)))


def round(x: Operand, /) -> Tensor:
    """Round to the nearest integer, and halves to the even one, keeping the dtype."""
    return apply1(ROUND, x)


def _limited(x: Tensor, limit: Any, beyond: Callable[..., Tensor]) -> Tensor:
    return xp.where(beyond(x, limit) | (limit != limit), limit, x)


CLIP = elementwise(
    "clip",
    "x min max",
    promoting(dt.REAL_FLOATING),
    decomposition=lambda x, low, high: _limited(_limited(x, low, xp.less), high, xp.greater),
)


def clip(x: Operand, /, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """`x` limited to `[min, max]`, or NaN if one of them is. At a limit, `x` has the gradient."""
    x, *limits = as_tensors([x, *(0 if limit is None else limit for limit in (min, max))])
    result = x = tensor_of(x, *limits)
    check_dtype(x.dtype, ORDERED)
    if x.dtype in dt.REAL_FLOATING and all(type(limit) in (int, float) for limit in limits):
        return CLIP(x, -math.inf if min is None else min, math.inf if max is None else max)
    for limit, given, beyond in zip(limits, (min, max), (xp.less, xp.greater), strict=True):
        if given is None:
            continue
        if type(limit) is int and result.dtype in dt.INTEGRAL:
            low, high = dt.integer_range(result.dtype)
            if limit < low if beyond is xp.less else limit > high:
                continue
        result = _limited(result, limit, beyond)
    if kind_rank(result.dtype) > kind_rank(x.dtype):
        return result
    # Limits of the same kind do not widen the result. One beyond its range saturates.
    if result.dtype is not x.dtype and x.dtype in dt.INTEGRAL:
        result = clip(result, *dt.integer_range(x.dtype))
    return xp.astype(result, x.dtype)


ADD_PRODUCT = elementwise(
    "add_product",
    "x a b",
    promoting(dt.REAL_FLOATING),
    lambda g, y, x, a, b: g,
    lambda g, y, x, a, b: g * b,
    lambda g, y, x, a, b: g * a,
    decomposition=lambda x, a, b: x + a * b,
)
"""`x + a * b`, the bulk of an optimiser's step. A kernel may round the product, or only the sum."""
