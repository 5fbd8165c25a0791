"""Reductions. onnxruntime adds and multiplies integers as float64, so those take other ops."""

from __future__ import annotations

import math
from typing import Any

from abstract_api import Dim
from abstract_api.backend import LONGEST_PLAIN_SUM, dtypes as dt
from abstract_graph._onnx.export.builder import Expr
from abstract_graph._onnx.export.carriers import ordered
from abstract_graph._onnx.export.rule_table import Use, lowers
from abstract_graph._onnx.export.rules.cumulative import running_product, widened
from abstract_graph._onnx.export.rules.shapes import transpose
from abstract_graph._onnx.export.selection import isinf, isnan, where
from abstract_graph._onnx.export.sizes import filled, may_be_zero, reshape, size

Axes = tuple[int, ...]

_BLOCK = 32
_LEVELS_OF_BLOCKS = 3


def _count(use: Use, axis: Axes) -> Any:
    return math.prod(use.shapes[0][i] for i in axis)


def _reduce(kind: str, x: Expr, axis: Axes, keepdims: bool) -> Expr:
    return x.op(kind, list(axis), keepdims=int(keepdims)) if axis else x


def _as_rows(use: Use, x: Expr, axis: Axes) -> tuple[Expr, Any, Any]:
    """`x` as a matrix with a row for each result, and the shape of that."""
    shape = use.shapes[0]
    kept = [i for i in range(len(shape)) if i not in axis]
    rows, count = math.prod(shape[i] for i in kept), _count(use, axis)
    return reshape(transpose(x, [*kept, *axis]), [rows, count]), rows, count


def _append(x: Expr, rows: int | Dim, count: int | Dim, number: int) -> Expr:
    return x.op("Concat", filled(x.builder, [rows, count], number, x.dtype), axis=1)


@lowers("sum", dtypes=dt.INTEGRAL)
def _integer_sum(use: Use, x: Expr, *, axis: Axes, keepdims: bool) -> Expr:
    x, rows, _ = _as_rows(use, x, axis)
    totals = _append(x, rows, 1, 0).op("CumSum", 1)
    return reshape(totals.op("Gather", -1, axis=1), use.result_shape)


@lowers("sum", dtypes=dt.REAL_FLOATING)
def _float_sum(use: Use, x: Expr, *, axis: Axes, keepdims: bool) -> Expr:
    """ReduceSum adds in a row, so that its error grows with the length."""
    count = _count(use, axis)
    if isinstance(count, int) and count <= LONGEST_PLAIN_SUM:
        return _reduce("ReduceSum", x, axis, keepdims)
    if x.dtype is dt.float32:
        return _reduce("ReduceSum", widened(x), axis, keepdims)
    x, rows, count = _as_rows(use, x, axis)
    for _ in range(_LEVELS_OF_BLOCKS):
        x = _append(x, rows, -count % _BLOCK, 0)
        count = (count + _BLOCK - 1) // _BLOCK
        x = _reduce("ReduceSum", reshape(x, [rows, count, _BLOCK]), (2,), False)
    return reshape(_reduce("ReduceSum", x, (1,), False), use.result_shape)


@lowers("prod", dtypes=dt.INTEGRAL)
def _integer_product(use: Use, x: Expr, *, axis: Axes, keepdims: bool) -> Expr:
    x, rows, count = _as_rows(use, x, axis)
    products = running_product(_append(x, rows, 1, 1), 1, count + 1)
    return reshape(products.op("Gather", -1, axis=1), use.result_shape)


@lowers("prod", dtypes=dt.REAL_FLOATING)
def _float_product(use: Use, x: Expr, *, axis: Axes, keepdims: bool) -> Expr:
    return _reduce("ReduceProd", x, axis, keepdims)


def _any(x: Expr, axis: Axes, keepdims: bool) -> Expr:
    return _reduce("ReduceSum", x.cast(dt.float32), axis, keepdims) > 0


lowers("any")(lambda use, x, axis, keepdims: _any(x, axis, keepdims))


def _expect_elements(use: Use, axis: Axes) -> None:
    builder, count = use.builder, _count(use, axis)
    if may_be_zero(count):
        message = f"{builder.origin} has no elements to choose from"
        builder.expect(size(builder, count) > 0, message)


@lowers("max", "min", dtypes=dt.REAL_FLOATING, exact=True)
def _float_extremum(use: Use, x: Expr, *, axis: Axes, keepdims: bool) -> Expr:
    _expect_elements(use, axis)
    kind = "ReduceMax" if use.signature.op.name == "max" else "ReduceMin"
    return where(_any(isnan(x), axis, keepdims), math.nan, _reduce(kind, x, axis, keepdims))


@lowers("finite_peak", exact=True)
def _finite_peak(use: Use, x: Expr, *, axis: Axes, keepdims: bool) -> Expr:
    peak = _reduce("ReduceMax", x, axis, keepdims)
    return where(_any(isnan(x), axis, keepdims) | isinf(peak), 0, peak)


@lowers("vector_norm", exact=True, ord=math.inf)
def _peak_norm(use: Use, x: Expr, *, axis: Axes, keepdims: bool, ord: float) -> Expr:
    """The decomposition has to know whether there are elements. The norm of none is 0."""
    peak = _reduce("ReduceMax", abs(x), axis, keepdims)
    return where(_any(isnan(x), axis, keepdims), math.nan, peak.op("Max", 0))


def _best(use: Use, x: Expr, axis: Axes) -> tuple[Expr, Expr]:
    """`x` as a matrix, and a column that holds the position of each row's extremum or first NaN."""
    _expect_elements(use, axis)
    x = _as_rows(use, x, axis)[0]

    def find(kind: str, keys: Expr) -> Expr:
        return use.builder.node(kind, [keys], [dt.int64], axis=1)[0]

    kind = "ArgMax" if use.signature.op.name.endswith("max") else "ArgMin"
    best = find(kind, ordered(x, use.dtype))
    if use.dtype in dt.REAL_FLOATING:
        nans = isnan(x)
        best = where(_any(nans, (1,), True), find("ArgMax", nans.cast(dt.float32)), best)
    return x, best


@lowers("argmax", "argmin", exact=True)
def _position(use: Use, x: Expr, *, axis: Axes, keepdims: bool) -> Expr:
    return reshape(_best(use, x, axis)[1], use.result_shape)


@lowers("max", "min", dtypes=dt.BOOLEAN | dt.INTEGRAL, exact=True)
def _integer_extremum(use: Use, x: Expr, *, axis: Axes, keepdims: bool) -> Expr:
    rows, best = _best(use, x, axis)
    return reshape(rows.op("GatherElements", best, axis=1), use.result_shape)
