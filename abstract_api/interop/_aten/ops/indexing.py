"""Gathers, scatters and embeddings."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from abstract_api._array import namespace as xp
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.dims import same
from abstract_api.errors import ShapeError
from abstract_api.interop._aten.ops.autograd import without_gradient
from abstract_api.interop._aten.ops.operands import (
    along,
    cast,
    counted,
    promoted,
    scalar_as_vector,
)
from abstract_api.interop._aten.ops.reductions import vector_norm
from abstract_api.interop._aten.ops.shapes import slice_of
from abstract_api.interop._aten.ops.table import aten
from abstract_api.nn._arguments import look_up


def _key(indices: Sequence[Tensor | None]) -> tuple[Any, ...]:
    return tuple(
        slice(None) if i is None else i != 0 if i.dtype is dt.uint8 else i for i in indices
    )


def _checked(name: str, index: Tensor, count: Any) -> Tensor:
    """`index`, which may not be negative."""
    return look_up(name, "index", index, count, lambda i: i)


@aten("index.Tensor _unsafe_index.Tensor")
def index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    return x[_key(indices)]


@aten("index_put _unsafe_index_put")
def index_put(
    x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool
) -> Tensor:
    key, values = _key(indices), cast(values, x.dtype)
    while values.ndim and same(values.shape[0], 1):
        values = values[0]
    if accumulate and x.dtype is dt.bool:
        return counted(x).at[key].max(counted(values))
    return x.at[key].add(values) if accumulate else x.at[key].set(values)


@aten("put")
def put(x: Tensor, index: Tensor, values: Tensor, accumulate: bool) -> Tensor:
    flat, index, values = (xp.reshape(y, (-1,)) for y in (x, index, values))
    return xp.reshape(index_put(flat, [index], values, accumulate), x.shape)


@aten("index_select")
@scalar_as_vector
def index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    return xp.take(x, _checked("index_select", xp.reshape(index, (-1,)), x.shape[dim]), axis=dim)


def _corner(x: Tensor, shape: Sequence[Any], whole_axis: int | None = None) -> Tensor:
    """The part of `x` that an index of this shape covers."""
    for axis, size in enumerate(shape):
        if axis != whole_axis and not same(size, x.shape[axis]):
            x = x[along(x, axis, slice(size))]
    return x


def _with_axis(x: Tensor) -> Tensor:
    return x if x.ndim else x[None]


@aten("gather")
def gather(x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    if same(index.size, 0):
        return xp.zeros(index.shape, dtype=x.dtype)
    x, positions = _with_axis(x), _with_axis(index)
    x = _corner(x, positions.shape, dim % x.ndim)
    found = xp.take_along_axis(x, _checked("gather", positions, x.shape[dim]), axis=dim)
    return xp.reshape(found, index.shape)


@aten("scatter_reduce.two")
@scalar_as_vector
def scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Any, reduce: str, *, include_self: bool = True
) -> Tensor:
    if same(index.size, 0):
        return x
    index, source = _with_axis(index), cast(source, x.dtype)
    source = _corner(source, index.shape) if source.ndim else source
    key = tuple(
        _checked("scatter", index, x.shape[dim])
        if axis == dim % x.ndim
        else xp.arange(size)[(..., *[None] * (x.ndim - axis - 1))]
        for axis, size in enumerate(index.shape)
    )
    if reduce == "set":
        return x.at[key].set(source)
    if x.dtype is dt.bool:
        x, source = cast(x, dt.int64), cast(source, dt.int64)
    if not include_self:
        x = x.at[key].set(cast(_identity(reduce, x.dtype), x.dtype))
    if reduce == "mean":
        counts = xp.full(x.shape, int(include_self)).at[key].add(1)
        total, counts = x.at[key].add(source), cast(xp.maximum(counts, 1), x.dtype)
        return total / counts if x.dtype in dt.FLOATING else total // counts
    method = {"sum": "add", "prod": "multiply", "amax": "max", "amin": "min"}.get(reduce, reduce)
    return getattr(x.at[key], method)(source)  # type: ignore[no-any-return]


def _identity(reduce: str, dtype: Any) -> float:
    if reduce not in ("amax", "amin"):
        return int(reduce == "prod")
    if dtype in dt.FLOATING:
        return -math.inf if reduce == "amax" else math.inf
    return dt.integer_range(dtype)[reduce == "amin"]


@aten("scatter.src scatter.value scatter.reduce scatter.value_reduce")
def scatter(x: Tensor, dim: int, index: Tensor, source: Any, *, reduce: str = "set") -> Any:
    return scatter_reduce(x, dim, index, source, reduce)


@aten("scatter_add")
def scatter_add(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Any:
    return scatter_reduce(x, dim, index, source, "sum")


@aten("index_reduce")
def index_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Any:
    source = _with_axis(source)
    index = xp.reshape(index, (-1, *[1] * (source.ndim - dim % source.ndim - 1)))
    index = xp.broadcast_to(index, source.shape)
    return scatter_reduce(x, dim, index, source, reduce, include_self=include_self)


@aten("select_scatter")
def select_scatter(x: Tensor, source: Tensor, dim: int, index: Any) -> Tensor:
    return x.at[along(x, dim, index)].set(cast(source, x.dtype))


@aten("slice_scatter")
def slice_scatter(x: Tensor, source: Tensor, dim: int, start: Any, stop: Any, step: Any) -> Tensor:
    return x.at[along(x, dim, slice_of(start, stop, step))].set(cast(source, x.dtype))


@aten("diagonal_scatter")
def diagonal_scatter(x: Tensor, source: Tensor, offset: int, first: int, second: int) -> Tensor:
    steps, moved = xp.arange(source.shape[-1]), xp.moveaxis(x, (first, second), (-2, -1))
    place = moved.at[..., steps + max(-offset, 0), steps + max(offset, 0)]
    return xp.moveaxis(place.set(cast(source, x.dtype)), (-2, -1), (first, second))


@aten("masked_scatter")
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = xp.broadcast_arrays(x, mask)
    # Position 0 serves the elements that are kept. A source that is too short raises.
    supply = xp.concat([xp.zeros(1, dtype=source.dtype), xp.reshape(source, (-1,))])
    positions = xp.reshape(xp.cumulative_sum(cast(xp.reshape(mask, (-1,)), dt.int64)), x.shape)
    return xp.where(mask, supply[positions], x)


@aten("masked_select")
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = xp.broadcast_arrays(x, mask)
    return xp.reshape(x, (-1,))[xp.reshape(mask, (-1,))]


@aten("nonzero")
def nonzero(x: Tensor) -> Tensor:
    return xp.stack(xp.nonzero(_with_axis(x)), axis=1)[:, : x.ndim]


@aten("repeat_interleave.Tensor")
def repeat_interleave(counts: Tensor, *, output_size: Any = None) -> Tensor:
    if output_size is None:
        return xp.repeat(xp.arange(counts.shape[0]), counts)
    return xp.searchsorted(xp.cumulative_sum(counts), xp.arange(output_size), side="right")


@aten("searchsorted.Tensor searchsorted.Scalar")
def searchsorted(
    rows: Tensor,
    values: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    rows = rows if sorter is None else xp.take_along_axis(rows, sorter, axis=-1)
    rows = promoted(rows, values)[0]
    values, right = cast(values, rows.dtype), right or side == "right"
    if rows.ndim == 1:
        return xp.searchsorted(rows, values, side="right" if right else "left")
    rows, values = rows[..., None, :], values[..., None]
    return xp.count_nonzero(~(rows > values if right else rows >= values), axis=-1)


@aten("bucketize.Tensor bucketize.Scalar")
def bucketize(values: Any, boundaries: Tensor, **options: Any) -> Tensor:
    return searchsorted(boundaries, values, **options)


def _by_frequency(rows: Tensor, indices: Tensor, count: Any) -> Tensor:
    """`rows`, with each one's gradient divided by how often its index occurs."""
    times = cast(xp.zeros(count, dtype=dt.int64).at[indices].add(1)[indices], rows.dtype)
    fixed = xp.stop_gradient(rows)
    return xp.add(fixed, (rows - fixed) / times[..., None])


@aten("embedding")
def embedding(
    weight: Tensor, indices: Tensor, padding: int, scale_grad_by_freq: bool, sparse: bool
) -> Tensor:
    rows: Tensor = look_up("embedding", "token", indices, weight.shape[0], weight.__getitem__)
    if scale_grad_by_freq:
        rows = _by_frequency(rows, indices, weight.shape[0])
    if padding < 0:
        return rows
    return xp.where((indices == padding)[..., None], xp.stop_gradient(rows), rows)


@aten("embedding_renorm")
def embedding_renorm(weight: Tensor, indices: Tensor, limit: float, order: float) -> Tensor:
    """The gradient passes as if nothing were scaled, since torch scales in place."""
    fixed = xp.stop_gradient(weight)
    norms = vector_norm(fixed[indices], order, -1, True)
    scales = xp.where(norms > limit, limit / (norms + 1e-7), 1)
    return xp.add(fixed * xp.ones_like(fixed[:, :1]).at[indices].set(scales), weight - fixed)


@aten("embedding_dense_backward")
def embedding_backward(
    g: Tensor, indices: Tensor, count: int, padding: int, scale_grad_by_freq: bool
) -> Tensor:
    g = xp.where((indices == padding)[..., None], 0, g)
    total = xp.zeros((count, g.shape[-1]), dtype=g.dtype).at[indices].add(g)
    if not scale_grad_by_freq:
        return total
    return total / xp.maximum(xp.zeros(count, dtype=g.dtype).at[indices].add(1), 1)[:, None]


@aten("_embedding_bag _embedding_bag_forward_only")
def embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    sample_weights: Tensor | None,
    include_last_offset: bool,
    padding: int,
) -> tuple[Tensor | None, ...]:
    """The bags. The other three results serve only torch's own backward pass."""
    if indices.ndim != 1:
        raise ShapeError(f"embedding_bag: takes a vector of indices, not {indices.spec}")
    count = offsets.shape[0] - int(include_last_offset)
    rows = embedding(weight, indices, -1, False, sparse)
    if scale_grad_by_freq:
        rows = without_gradient("embedding_bag", "the importer lacks its scale_grad_by_freq", rows)
    rows = rows if sample_weights is None else rows * sample_weights[:, None]
    bags = xp.searchsorted(cast(offsets, dt.int64), xp.arange(indices.shape[0]), side="right") - 1
    bags = xp.where(indices == padding, count, bags)  # One more bag takes what is left out.
    sizes = xp.zeros((count + 1, 1), dtype=rows.dtype).at[bags].add(1)
    empty = xp.zeros((count + 1, weight.shape[1]), dtype=rows.dtype)
    if mode == 2:
        result = xp.where(sizes > 0, (empty - math.inf).at[bags].max(rows), 0)
    else:
        result = empty.at[bags].add(rows) / (xp.maximum(sizes, 1) if mode == 1 else 1)
    return result[:count], None, None, None
