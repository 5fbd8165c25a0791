"""Choosing between values, and reading and setting signs, with negative zeros kept."""

from __future__ import annotations

import math

from abstract_api.backend import dtypes as dt
from abstract_graph._onnx.export.expr import Expr, Operand


def where(condition: Expr, a: Operand, b: Operand) -> Expr:
    """`a` where `condition` holds, and `b` elsewhere. A Python number takes the other's dtype."""
    a, b = map(next(x for x in (a, b) if isinstance(x, Expr)).like, (a, b))
    if a.dtype is dt.bool:
        return (condition & a) | (~condition & b)
    if a.dtype is dt.int64 or _is_plain_scalar(a):
        return condition.builder.node("Where", [condition, a, b], [a.dtype])[0]
    # onnxruntime's Where turns -0.0 into 0.0 unless it comes from the second choice and the first
    # is a scalar. Its optimiser would undo a Not by swapping the choices back.
    opposite = condition ^ True
    if _is_plain_scalar(b):
        return where(opposite, b, a)
    return where(opposite, 1, a) * where(condition, 1, b)


def _is_plain_scalar(x: Expr) -> bool:
    if x.known is None or x.known.ndim:
        return False
    return bool(x.number != 0 or math.copysign(1, x.number) > 0)


def some(mask: Expr) -> Expr:
    """Whether any element is true, as a 0-d bool."""
    return mask.cast(dt.float32).op("ReduceSum", keepdims=0) > 0


def isnan(x: Expr) -> Expr:
    return ~x.equals(x)


def isinf(x: Expr) -> Expr:
    return abs(x).equals(math.inf)


def signbit(x: Expr) -> Expr:
    """Whether `x` is negative or -0.0. The sign of a NaN cannot be read."""
    return (x < 0) | (x.op("Reciprocal") < 0)


def negated_where(condition: Expr, x: Expr) -> Expr:
    return x * where(condition, x.like(-1), 1)


def copysign(magnitude: Expr, sign: Expr) -> Expr:
    return negated_where(signbit(sign), abs(magnitude))
