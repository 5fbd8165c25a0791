"""Bitwise ops and shifts."""

from __future__ import annotations

import operator

from abstract_api.backend import dtypes as dt
from abstract_graph._onnx.export.expr import Expr
from abstract_graph._onnx.export.rule_table import Use, elementwise, lowers
from abstract_graph._onnx.export.selection import where

elementwise(
    {"bitwise_and": operator.and_, "bitwise_or": operator.or_, "bitwise_xor": operator.xor},
    exact=True,
)
elementwise({"bitwise_invert": operator.invert})


def _shift(x: Expr, count: Expr, direction: str) -> Expr:
    """ONNX shifts only unsigned integers, and leaves counts beyond the width undefined."""
    wide = x.cast(dt.uint64).op(
        "BitShift", count.op("Mod", 64).cast(dt.uint64), direction=direction
    )
    return where((count >= 0) & (count < 64), wide.cast(dt.int64), 0)


def shift_right(x: Expr, count: Expr) -> Expr:
    """The 64 bits of `x` moved right, with zeros coming in."""
    return _shift(x, count, "RIGHT")


elementwise({"bitwise_left_shift": lambda x, count: _shift(x, count, "LEFT")})


@lowers("bitwise_right_shift", exact=True)
def _right_shift(use: Use, x: Expr, count: Expr) -> Expr:
    if use.dtype in dt.UNSIGNED:
        return shift_right(x, count)
    sign = -(x < 0).cast(dt.int64)
    return shift_right(x ^ sign, count) ^ sign
