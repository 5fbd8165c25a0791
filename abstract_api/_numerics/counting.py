"""Counting and reducing by groups: segments, bins and histograms."""

from __future__ import annotations

import math
from typing import Any

from abstract_api._array import namespace as xp
from abstract_api._array.conversion import widened
from abstract_api._array.define.arguments import checked_count, sizes_agree
from abstract_api._array.define.inference import check_dtype
from abstract_api._array.define.op import floats_of, fresh, tensor_of, tensors_of
from abstract_api._array.index.gathering import zero_if
from abstract_api._array.index.masks import data_dependent
from abstract_api._array.tensor import Operand, Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.dims import Size, bounds, same
from abstract_api._core.promotion import promote
from abstract_api._numerics.precision import with_all_digits, working_floats
from abstract_api.errors import ArgumentError, DTypeError, ShapeError


def _size_for(name: str, argument: str, ids: Tensor) -> int:
    with data_dependent(name, f"Give it `{argument}`"):
        return int(xp.max(ids)) + 1 if ids.size else 0


def _by_segment(name: str, data: Operand, ids: Operand, count: Size | None, how: str) -> Tensor:
    x, ids = tensors_of((data, ids))
    if ids.dtype not in dt.INTEGRAL and not same(ids.size, 0):
        raise DTypeError(f"{name}: `segment_ids` must be integers, not {ids.dtype}")
    if not sizes_agree(x, x.shape[: ids.ndim], ids.shape):
        raise ShapeError(f"{name}: the ids {ids.spec} do not fit the first axes of {x.spec}")
    ids = xp.astype(ids, dt.int64, copy=False)
    count = max(_size_for(name, "num_segments", ids), 0) if count is None else count
    count = checked_count(name, "num_segments", count)
    if x.dtype is dt.bool:
        x = xp.astype(x, dt.int64)
    least, greatest = dt.integer_range(x.dtype) if x.dtype in dt.INTEGRAL else (-math.inf, math.inf)
    start = {"add": 0, "multiply": 1, "max": least, "min": greatest}[how]
    # An extra row takes the elements that belong to no segment.
    rows = xp.full((count + 1, *x.shape[ids.ndim :]), start, dtype=x.dtype, device=x.device)
    return fresh(getattr(rows.at[xp.where((ids < 0) | (ids > count), count, ids)], how)(x)[:count])


def segment_sum(data: Operand, segment_ids: Operand, num_segments: Size | None = None) -> Tensor:
    """For each `i` below `num_segments`, the sum of `data[segment_ids == i]`.

    As in JAX, an id outside that range leaves its element out, which serves for padding. To be
    traced it needs `num_segments`, which is otherwise one more than the greatest id.
    """
    return _by_segment("segment_sum", data, segment_ids, num_segments, "add")


def segment_prod(data: Operand, segment_ids: Operand, num_segments: Size | None = None) -> Tensor:
    """Like `segment_sum`, with products."""
    return _by_segment("segment_prod", data, segment_ids, num_segments, "multiply")


def segment_max(data: Operand, segment_ids: Operand, num_segments: Size | None = None) -> Tensor:
    """Like `segment_sum`, with maxima. An empty segment gives the dtype's least value."""
    return _by_segment("segment_max", data, segment_ids, num_segments, "max")


def segment_min(data: Operand, segment_ids: Operand, num_segments: Size | None = None) -> Tensor:
    """Like `segment_sum`, with minima. An empty segment gives the dtype's greatest value."""
    return _by_segment("segment_min", data, segment_ids, num_segments, "min")


def segment_mean(data: Operand, segment_ids: Operand, num_segments: Size | None = None) -> Tensor:
    """Like `segment_sum`, with means. An empty segment gives 0."""
    x, ids = tensors_of((data, segment_ids))
    (x,) = floats_of(x)
    sums = _by_segment("segment_mean", widened(x), ids, num_segments, "add")
    counts = segment_sum(xp.ones_like(ids, dtype=dt.int64), ids, sums.shape[0])
    return xp.astype(sums / xp.maximum(counts, 1)[(..., *[None] * (sums.ndim - 1))], x.dtype)


def bincount(
    x: Operand, /, weights: Operand | None = None, minlength: int = 0, *, length: Size | None = None
) -> Tensor:
    """How often each integer from 0 occurs in a vector, or the sum of its `weights`.

    A negative one raises. To be traced it needs a `length`, and leaves out what is beyond that.
    """
    x = tensor_of(x, weights)
    if x.ndim != 1:
        raise ShapeError(f"bincount: takes a vector, not a {x.spec}")
    if x.dtype in dt.FLOATING and not same(x.size, 0):
        raise DTypeError(f"bincount: takes integers, not {x.dtype}")
    x = xp.astype(x, dt.int64) + zero_if(x >= 0, "bincount: an element is negative")
    if length is None:
        length = max(
            _size_for("bincount", "length", x), checked_count("bincount", "minlength", minlength)
        )
    weights = xp.ones_like(x) if weights is None else _summable(tensor_of(weights, x))
    return _by_segment("bincount", weights, x, length, "add")


def _summable(x: Tensor) -> Tensor:
    return x if x.dtype in dt.FLOATING else xp.astype(x, dt.int64)


def histogram(
    a: Operand,
    bins: Operand = 10,
    range: tuple[Any, Any] | None = None,
    density: bool = False,
    weights: Operand | None = None,
) -> tuple[Tensor, Tensor]:
    """How many elements fall in each bin, and the bins' edges. The last bin holds both of its own.

    `bins` is the edges, or a number of equal bins over `range`, or else from the least element to
    the greatest. With `density`, the result integrates to 1. The edges are float64 for int32 and
    int64 data, which float32 could not tell apart.
    """
    dtype, (x,) = working_floats(a)
    check_dtype(dtype, dt.REAL_FLOATING)
    shares = (
        xp.ones_like(x, dtype=dt.int64) if weights is None else _summable(tensor_of(weights, x))
    )
    if not sizes_agree(x, x.shape, shares.shape):
        raise ShapeError(f"histogram: the weights {shares.spec} do not fit a {x.spec}")
    x, shares = xp.flatten(x), xp.flatten(shares)
    edges = _edges(xp.stop_gradient(x), bins, range)
    count = edges.shape[0] - 1
    fault = "histogram: the edges must rise, and so the data or `range` must be finite"
    ids = xp.searchsorted(edges, x, side="right") - 1 + zero_if(edges[1:] >= edges[:-1], fault)
    counts = segment_sum(shares, xp.where(x == edges[-1], count - 1, ids), count)
    return counts / xp.diff(edges) / xp.sum(counts) if density else counts, edges


def _edges(x: Tensor, bins: Any, limits: tuple[Any, Any] | None) -> Tensor:
    if isinstance(bins, list | tuple | range) or (hasattr(bins, "shape") and bins.shape):
        edges = with_all_digits(tensor_of(bins, x))
        if edges.ndim != 1 or bounds(edges.shape[0])[1] < 2:
            raise ShapeError(f"histogram: `bins` is a count or a vector of edges, not {edges.spec}")
        return xp.astype(edges, promote(edges.dtype, x.dtype))
    if (count := checked_count("histogram", "bins", bins)) == 0:
        raise ArgumentError("histogram: needs at least one bin")
    if limits is None:
        limits = (0, 1) if same(x.size, 0) else (xp.min(x), xp.max(x))
    low, high = limits
    margin: Any = low == high
    margin = (xp.astype(margin, x.dtype) if isinstance(margin, Tensor) else margin) / 2
    return xp.linspace(low - margin, high + margin, count + 1, dtype=x.dtype, device=x.device)
