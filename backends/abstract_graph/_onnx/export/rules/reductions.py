"""Reductions. onnxruntime adds and multiplies integers as float64, so those take other ops."""

from __future__ import annotations

import math
from typing import Any

from abstract_api import Dim
from abstract_api.backend import dtypes as dt
from abstract_graph._onnx.export.carriers import ordered
from abstract_graph._onnx.export.expr import Expr
from abstract_graph._onnx.export.rule_table import Use, lowers
from abstract_graph._onnx.export.rules.cumulative import running_product
from abstract_graph._onnx.export.rules.shapes import transpose
from abstract_graph._onnx.export.selection import isinf, isnan, where
from abstract_graph._onnx.export.sizes import filled, may_be_zero, reshape, size

Axes = tuple[int, ...]


def _count(use: Use, axis: Axes) -> Any:
    return math.prod(use.shapes[0][i] for i in axis)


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


@lowers("prod", dtypes=dt.INTEGRAL)
def _integer_product(use: Use, x: Expr, *, axis: Axes, keepdims: bool) -> Expr:
    x, rows, count = _as_rows(use, x, axis)
    products = running_product(_append(x, rows, 1, 1), 1, count + 1)
    return reshape(products.op("Gather", -1, axis=1), use.result_shape)


@lowers("prod", dtypes=dt.REAL_FLOATING)
def _float_product(use: Use, x: Expr, *, axis: Axes, keepdims: bool) -> Expr:
    return x.reduce("ReduceProd", axis, keepdims)


def _any(x: Expr, axis: Axes, keepdims: bool) -> Expr:
    return x.cast(dt.float32).reduce("ReduceSum", axis, keepdims) > 0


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
    return where(_any(isnan(x), axis, keepdims), math.nan, x.reduce(kind, axis, keepdims))


@lowers("finite_peak", exact=True)
def _finite_peak(use: Use, x: Expr, *, axis: Axes, keepdims: bool) -> Expr:
    peak = x.reduce("ReduceMax", axis, keepdims)
    return where(_any(isnan(x), axis, keepdims) | isinf(peak), 0, peak)


@lowers("vector_norm", exact=True, when=lambda signature: signature.params["ord"] == math.inf)
def _peak_norm(use: Use, x: Expr, *, axis: Axes, keepdims: bool, ord: float) -> Expr:
    """The decomposition has to know whether there are elements. The norm of none is 0."""
    peak = abs(x).reduce("ReduceMax", axis, keepdims)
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
