"""Running sums and products, and the recurrence behind the gradient of those."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from abstract_api import Dim
from abstract_api.backend import LONGEST_PLAIN_SUM, dtypes as dt
from abstract_api.backend.tracing import bounds
from abstract_graph._onnx.export.carriers import HIGHEST
from abstract_graph._onnx.export.expr import Expr
from abstract_graph._onnx.export.rule_table import Use, lowers
from abstract_graph._onnx.export.selection import where
from abstract_graph._onnx.export.sizes import filled, reshape, vector

_BLOCK = 64


@lowers("cumulative_sum")
def _cumulative_sum(use: Use, x: Expr, *, axis: int) -> Expr:
    """CumSum adds in a row, so a long axis of float32 is cut into blocks."""
    builder, shape = use.builder, use.result_shape
    length = shape[axis]
    if x.dtype is not dt.float32 or bounds(length)[1] <= LONGEST_PLAIN_SUM:
        return _sums(x, axis)
    outer, inner = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    count = (length + _BLOCK - 1) // _BLOCK
    zeros = filled(builder, [outer, -length % _BLOCK, inner], 0, x.dtype)
    x = reshape(x, [outer, length, inner]).op("Concat", zeros, axis=1)
    within = _sums(reshape(x, [outer, count, _BLOCK, inner]), 2)
    totals = within.op("Slice", [-1], [HIGHEST], [2])
    before = _sums(totals, 1, exclusive=1)
    # What each addition of a block's total lost to rounding is added up too.
    lost = _sums(totals - (_sums(totals, 1) - before), 1, exclusive=1)
    sums = before + (where(abs(lost) < math.inf, lost, 0) + within)
    sums = reshape(sums, [outer, count * _BLOCK, inner])
    return reshape(sums.op("Slice", [0], vector(builder, [length]), [1]), shape)


def _sums(x: Expr, axis: int, **attrs: int) -> Expr:
    return x.op("CumSum", x.builder.constant(axis, dt.int64), **attrs)


def _running(
    combine: Callable[..., Sequence[Expr]], xs: Sequence[Expr], axis: int, length: int | Dim
) -> list[Expr]:
    """Fold along an axis by `combine(*earlier, *later)`. Each trip doubles how far back it sees."""
    builder = xs[0].builder
    end = vector(builder, [length])

    def step(distance: Expr, *current: Expr) -> list[Expr]:
        earlier = [x.op("Slice", [0], -distance, [axis]) for x in current]
        later = [x.op("Slice", distance, [HIGHEST], [axis]) for x in current]
        done = [x.op("Slice", [0], distance, [axis]) for x in current]
        pairs = zip(done, combine(*earlier, *later), strict=True)
        return [distance * 2, *(head.op("Concat", tail, axis=axis) for head, tail in pairs)]

    def unfinished(distance: Expr, *current: Expr) -> Expr:
        return (distance < end).reshape([])

    return builder.loop(unfinished, step, vector(builder, [1]), *xs)[1:]


def running_product(x: Expr, axis: int, length: int | Dim) -> Expr:
    return _running(lambda a, b: [a * b], [x], axis, length)[0]


@lowers("cumulative_prod")
def _cumulative_prod(use: Use, x: Expr, *, axis: int) -> Expr:
    return running_product(x, axis, use.result_shape[axis])


@lowers("linear_recurrence")
def _linear_recurrence(use: Use, a: Expr, b: Expr, *, axis: int) -> Expr:
    def combine(a0: Expr, b0: Expr, a1: Expr, b1: Expr) -> list[Expr]:
        return [a1 * a0, b1 + a1 * b0]

    return _running(combine, [a, b], axis, use.result_shape[axis])[1]
