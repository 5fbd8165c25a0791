"""Sums and means of floats. A runtime adds in a row, so long sums are cut into blocks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from abstract_api.backend import LONGEST_PLAIN_SUM, Signature, dtypes as dt
from abstract_api.backend.tracing import bounds, same
from abstract_graph._onnx.export.expr import Expr
from abstract_graph._onnx.export.rule_table import NARROW_FLOATS, Use, lowers
from abstract_graph._onnx.export.sizes import Shape, are_fixed, filled, reshape, size

_BLOCK = 32
_LEVELS_OF_BLOCKS = 4


def _longest(shape: Shape, axes: Sequence[int]) -> int:
    """How many terms one ReduceSum may add. Along the last axes it keeps several sums."""
    is_contiguous = all(same(n, 1) or i in axes for i, n in enumerate(shape) if i > min(axes))
    return LONGEST_PLAIN_SUM * (4 if is_contiguous else 1)


def _is_short(shape: Shape, axes: Sequence[int]) -> bool:
    return not axes or bounds(math.prod(shape[i] for i in axes))[1] <= _longest(shape, axes)


def total(x: Expr, shape: Shape, axes: Sequence[int], keepdims: bool) -> Expr:
    """The sum along these axes."""
    if _is_short(shape, axes):
        return x.reduce("ReduceSum", axes, keepdims)
    *earlier, last = sorted(axes)
    first = last
    while earlier and earlier[-1] == first - 1:
        first = earlier.pop()
    run = range(first, last + 1)
    remaining = [*shape[:first], *[1] * (len(run) * keepdims), *shape[last + 1 :]]
    count = math.prod(shape[first : last + 1])

    def plain() -> list[Expr]:
        return [x.reduce("ReduceSum", run, keepdims)]

    def in_blocks() -> list[Expr]:
        outer, inner = math.prod(shape[:first]), math.prod(shape[last + 1 :])
        return [reshape(_by_blocks(x, outer, count, inner), remaining)]

    if _is_short(shape, run):
        (sums,) = plain()
    elif are_fixed(count):
        (sums,) = in_blocks()
    else:
        is_short = size(x.builder, count) <= _longest(shape, run)
        (sums,) = x.builder.branch(is_short, [x.dtype], plain, in_blocks)
    return total(sums, remaining, earlier, keepdims)


def _by_blocks(x: Expr, outer: Any, count: Any, inner: Any) -> Expr:
    """The sums along the middle axis, if `x` is taken to have these three."""
    for _ in range(_LEVELS_OF_BLOCKS):
        if bounds(count)[1] <= _BLOCK:
            break
        # A block that divides the axis needs no padding, and so no copy.
        sizes = range(_BLOCK, _BLOCK // 4, -1) if are_fixed(count) else []
        block = next((n for n in sizes if count % n == 0), _BLOCK)
        if not same(count % block, 0):
            zeros = filled(x.builder, [outer, -count % block, inner], 0, x.dtype)
            x = reshape(x, [outer, count, inner]).op("Concat", zeros, axis=1)
        count = (count + block - 1) // block
        blocks = [outer * count, block] if same(inner, 1) else [outer * count, block, inner]
        x = reshape(x, blocks).reduce("ReduceSum", [1], False)
    return reshape(x, [outer, count, inner]).reduce("ReduceSum", [1], False)


@lowers("sum", dtypes=dt.REAL_FLOATING)
def _sum(use: Use, x: Expr, *, axis: Sequence[int], keepdims: bool) -> Expr:
    return total(x, use.shapes[0], axis, keepdims)


def _is_of_images(shape: Shape, axis: Sequence[int]) -> bool:
    """Whether the axes are the height and the width, and neither is long."""
    if len(shape) != 4 or sorted(axis) != [2, 3] or not are_fixed(*shape[1:]):
        return False
    return all(n != 0 for n in shape[1:]) and all(n <= LONGEST_PLAIN_SUM for n in shape[2:])


def _has_plain_mean(signature: Signature) -> bool:
    shape, axis = signature.inputs[0].shape, signature.params["axis"]
    has_terms = all(bounds(shape[i])[0] > 0 for i in axis)
    return has_terms and (_is_short(shape, axis) or _is_of_images(shape, axis))


@lowers("mean", dtypes=NARROW_FLOATS, when=_has_plain_mean)
def _mean(use: Use, x: Expr, *, axis: Sequence[int], keepdims: bool) -> Expr:
    (shape,) = use.shapes
    if not _is_of_images(shape, axis):
        return x.reduce("ReduceMean", axis, keepdims)
    # Pooling keeps the layout that onnxruntime gives to convolutions.
    if shape[2] * shape[3] > LONGEST_PLAIN_SUM:
        x = x.op("AveragePool", kernel_shape=[1, shape[3]])
    means = x.op("GlobalAveragePool")
    return means if keepdims else means.op("Squeeze", [2, 3])
