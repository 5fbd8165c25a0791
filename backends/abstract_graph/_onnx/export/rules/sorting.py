"""Sorting and searching, with NaN after every number."""

from __future__ import annotations

import functools
import math

from abstract_api.backend import dtypes as dt
from abstract_graph._onnx.export.carriers import HIGHEST, ordered
from abstract_graph._onnx.export.expr import Expr
from abstract_graph._onnx.export.rule_table import Use, lowers
from abstract_graph._onnx.export.selection import isnan, where
from abstract_graph._onnx.export.sizes import Shape, filled, may_be_zero, size, vector


def stable_order(keys: Expr, shape: Shape, axis: int) -> Expr:
    """The stable order of numbers: ONNX requires TopK to put equal ones in order of index."""
    builder, padded = keys.builder, list(shape)
    # TopK must not be given an empty tensor, so an axis that may be empty gets a last element.
    grown = [i for i, n in enumerate(shape) if may_be_zero(n)]
    last = HIGHEST if keys.dtype is dt.int64 else math.inf
    for i in grown:
        edge = filled(builder, [*padded[:i], 1, *padded[i + 1 :]], last, keys.dtype)
        keys = keys.op("Concat", edge, axis=i)
        padded[i] += 1
    inputs = [keys, vector(builder, [padded[axis]])]
    order = builder.node("TopK", inputs, [keys.dtype, dt.int64], axis=axis, largest=0)[1]
    return order.op("Slice", [0] * len(grown), [-1] * len(grown), grown) if grown else order


@lowers("argsort", exact=True)
def _argsort(use: Use, x: Expr, *, axis: int) -> Expr:
    order_of = functools.partial(stable_order, shape=use.result_shape, axis=axis)
    if use.dtype not in dt.REAL_FLOATING:
        return order_of(ordered(x, use.dtype))
    # NaN has no place in TopK's order. It is sorted as infinity, and then moved behind those.
    nans = isnan(x)
    order = order_of(where(nans, math.inf, x))
    nans_last = order_of(nans.cast(dt.float32).op("GatherElements", order, axis=axis))
    return order.op("GatherElements", nans_last, axis=axis)


@lowers("searchsorted", exact=True)
def _searchsorted(use: Use, haystack: Expr, needles: Expr, *, side: str) -> Expr:
    """A binary search for all needles at once. Each answer lies from `low` to `low + width`."""
    builder = use.builder
    haystack, needles = ordered(haystack, use.dtype), ordered(needles, use.dtype)

    def less(a: Expr, b: Expr) -> Expr:
        return (a < b) | (isnan(b) & ~isnan(a)) if use.dtype in dt.REAL_FLOATING else a < b

    def step(low: Expr, width: Expr) -> list[Expr]:
        half = (width + 1) / 2
        probe = haystack.op("Gather", low + (half - 1))
        beyond = less(probe, needles) if side == "left" else ~less(needles, probe)
        return [where(beyond, low + half, low), width - half]

    start = filled(builder, use.result_shape, 0, dt.int64), size(builder, use.shapes[0][0])
    return builder.loop(lambda low, width: width > 0, step, *start)[0]
