"""Casts of values, and of bits."""

from __future__ import annotations

import math

from abstract_api import finfo
from abstract_api.backend import DType, dtypes as dt
from abstract_graph._onnx.export.carriers import rounded
from abstract_graph._onnx.export.expr import Expr
from abstract_graph._onnx.export.rule_table import Use, lowers
from abstract_graph._onnx.export.rules.bits import shift_right
from abstract_graph._onnx.export.selection import isinf, isnan, negated_where, signbit, where


@lowers("astype", exact=True)
def _astype(use: Use, x: Expr, *, dtype: DType) -> Expr:
    if dtype is use.dtype or (dtype is dt.float32 and use.dtype in dt.HALF):
        return x
    if dtype is dt.bool:
        return ~x.equals(0)
    if use.dtype in dt.REAL_FLOATING and dtype in dt.INTEGRAL:
        return _saturate(x, dtype)
    return rounded(x.cast(dt.uint64) if use.dtype is dt.uint64 else x, dtype)


def _saturate(x: Expr, dtype: DType) -> Expr:
    """Cast leaves NaN and values out of range undefined, so it never sees one."""
    low, high = dt.integer_range(dtype)
    below, above = x < float(low), x >= float(high + 1)
    inside = where(below | above | isnan(x), 0, x)
    if dtype is dt.uint64:
        inside, high = where(inside >= 2.0**63, inside - 2.0**64, inside), -1
    return where(below, low, where(above, high, inside.cast(dt.int64)))


@lowers("bitcast", exact=True)
def _bitcast(use: Use, x: Expr, *, dtype: DType) -> Expr:
    """By arithmetic, as BitCast needs opset 26. A NaN loses its sign and its payload."""
    if dtype is use.dtype:
        return x
    bits = _encode(x, use.dtype) if use.dtype in dt.REAL_FLOATING else x
    if dtype in dt.INTEGRAL:
        return rounded(bits, dtype)
    return _decode(bits, dtype)


def _layout(dtype: DType) -> tuple[int, int]:
    """The number of bits of the fraction, and the bias of the exponent."""
    fraction = round(-math.log2(finfo(dtype).eps))
    return fraction, 2 ** (dtype.bits - fraction - 2) - 1


def _two_to(exponent: Expr) -> Expr:
    return exponent.like(2).op("Pow", exponent)


def _encode(x: Expr, dtype: DType) -> Expr:
    width, bias = _layout(dtype)
    special = isnan(x) | isinf(x)
    magnitude = where(special, 0, abs(x))
    nearest = (magnitude.op("Log") / math.log(2)).op("Round").op("Min", bias)
    exponent = (nearest - (magnitude < _two_to(nearest)).cast(x.dtype)).op("Max", 1 - bias)
    # The leading bit of a normal number's significand carries into the exponent's field.
    significand = (magnitude / _two_to(exponent - width)).cast(dt.int64)
    bits = (exponent.cast(dt.int64) + (bias - 1)) * 2**width + significand
    infinity = (2 * bias + 1) << width
    bits = where(isnan(x), infinity | 1 << (width - 1), where(special, infinity, bits))
    return where(signbit(x), bits | -(1 << (dtype.bits - 1)), bits)


def _decode(bits: Expr, dtype: DType) -> Expr:
    width, bias = _layout(dtype)
    real = dt.float32 if dtype in dt.HALF else dtype
    fraction = bits & (2**width - 1)
    field = shift_right(bits, bits.like(width)) & (2 * bias + 1)
    significand = where(field > 0, fraction + 2**width, fraction).cast(real)
    magnitude = significand * _two_to(field.cast(real).op("Max", 1) - (bias + width))
    special = where(fraction > 0, magnitude.like(math.nan), math.inf)
    negative = ~(bits & -(1 << (dtype.bits - 1))).equals(0)
    return negated_where(negative, where(field.equals(2 * bias + 1), special, magnitude))
