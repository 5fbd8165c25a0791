"""Running sums and products, and the recurrence behind the gradient of those."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from abstract_api import Dim
from abstract_api.backend import dtypes as dt
from abstract_graph._onnx.export.builder import Expr
from abstract_graph._onnx.export.carriers import HIGHEST
from abstract_graph._onnx.export.rule_table import Use, lowers
from abstract_graph._onnx.export.sizes import vector


def widened(x: Expr) -> Expr:
    """`x` in the dtype that long sums and products accumulate in."""
    return x.cast(dt.float64) if x.dtype is dt.float32 else x


@lowers("cumulative_sum")
def _cumulative_sum(use: Use, x: Expr, *, axis: int) -> Expr:
    return widened(x).op("CumSum", use.builder.constant(axis, dt.int64))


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
    return running_product(widened(x), axis, use.result_shape[axis])


@lowers("linear_recurrence")
def _linear_recurrence(use: Use, a: Expr, b: Expr, *, axis: int) -> Expr:
    def combine(a0: Expr, b0: Expr, a1: Expr, b1: Expr) -> list[Expr]:
        return [a1 * a0, b1 + a1 * b0]

    return _running(combine, [a, b], axis, use.result_shape[axis])[1]
