"""Slicing, gathering and scattering."""

from __future__ import annotations

from typing import Any

from abstract_api._array import namespace as xp
from abstract_api._array.conversion import widened
from abstract_api._array.define.arguments import checked_axis
from abstract_api._array.shape.manipulation import along
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.dims import Dim, Size, larger
from abstract_api.errors import ShapeError
from abstract_api.interop._onnx.ops.table import (
    Number,
    Static,
    Tensors,
    chosen,
    op,
    op_in,
    register,
)

_FAR = 2**31 - 1
"""Exporters write a number at least this large for "to the end", and no axis is so long."""


def _positions(size: Size, axis: int, ndim: int) -> Tensor:
    """`arange(size)`, along this axis of `ndim`."""
    return xp.arange(size)[(..., *[None] * (ndim - axis - 1))]


@op
def Slice(
    x: Tensor, starts: Static, ends: Static, axes: Static | None = None, steps: Static | None = None
) -> Tensor:
    key = [slice(None)] * x.ndim
    listed = zip(axes or range(len(starts)), starts, ends, steps or [1] * len(starts), strict=True)
    for axis, start, end, step in listed:
        size = x.shape[checked_axis("Slice", axis, x.ndim)]
        if step < 0 and isinstance(start, int) and start < 0:
            start = larger(size + start, 0)  # Python would give nothing from before the first.
        if isinstance(size, Dim) and isinstance(end, int) and abs(end) >= _FAR and end * step > 0:
            end = None
        key[axis] = slice(start, end, step)
    return x[tuple(key)]


@op
def Gather(x: Tensor, indices: Number, *, axis: int = 0) -> Tensor:
    return x[along(checked_axis("Gather", axis, x.ndim), indices)]


def _grid(indices: Tensor, axis: int) -> tuple[Tensor, ...]:
    """The index whose entry along `axis` is `indices`, and along any other the position itself."""
    axis = checked_axis("index", axis, indices.ndim)
    sizes = enumerate(indices.shape)
    return tuple(indices if i == axis else _positions(n, i, indices.ndim) for i, n in sizes)


def _check_ranks(x: Tensor, indices: Tensor) -> None:
    if x.ndim != indices.ndim:
        raise ShapeError(f"the data {x.spec} and the indices {indices.spec} must have one rank")


@op
def GatherElements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    _check_ranks(x, indices)
    return x[_grid(indices, axis)]


@op
def GatherND(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    batch = [_positions(indices.shape[i], i, indices.ndim - 1) for i in range(batch_dims)]
    if key := (*batch, *xp.unstack(indices, axis=-1)):
        return x[key]
    return xp.broadcast_to(x, (*indices.shape[:-1], *x.shape))


def _scattered(x: Tensor, key: tuple[Any, ...], updates: Tensor, reduction: str) -> Tensor:
    if reduction == "mean":
        is_whole = x.dtype in dt.INTEGRAL
        wide = xp.astype(x, dt.int64) if is_whole and x.dtype.bits < 64 else widened(x)
        total = wide.at[key].add(xp.astype(updates, wide.dtype))
        counts = xp.ones_like(wide).at[key].add(1)
        return xp.astype(total // counts if is_whole else total / counts, x.dtype, copy=False)
    at = x.at[key]
    ways = {"none": at.set, "add": at.add, "mul": at.multiply, "max": at.max, "min": at.min}
    return chosen("reduction", reduction, ways)(updates)


@op
def ScatterElements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    _check_ranks(x, indices)
    return _scattered(x, _grid(indices, axis), updates, reduction)


register("Scatter", ScatterElements)


@op
def ScatterND(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    if key := tuple(xp.unstack(indices, axis=-1)):
        return _scattered(x, key, updates, reduction)
    # An index of no entries names the whole of x.
    first = xp.zeros(indices.shape[:-1], dtype=dt.int64)
    return _scattered(x[None], (first,), updates, reduction)[0]


@op
def TensorScatter(
    cache: Tensor,
    update: Tensor,
    starts: Tensor | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Tensor:
    places = xp.arange(update.shape[axis]) + (0 if starts is None else starts[:, None])
    if chosen("mode", mode, {"linear": False, "circular": True}):
        places = places % cache.shape[axis]
    rows = xp.moveaxis(cache, axis, 1).at[_positions(cache.shape[0], 0, 2), places]
    return xp.moveaxis(rows.set(xp.moveaxis(update, axis, 1)), 1, axis)


@op
def OneHot(indices: Tensor, depth: Static, values: Tensor, *, axis: int = -1) -> Tensor:
    (count,) = (n if isinstance(n, Dim) else int(n) for n in depth)
    labels = xp.astype(indices, dt.int64)
    is_on = xp.where(labels < 0, labels + count, labels)[..., None] == xp.arange(count)
    return xp.moveaxis(xp.where(is_on, values[1], values[0]), -1, axis)


@op
def ReverseSequence(
    x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    y = xp.moveaxis(x, (time_axis, batch_axis), (0, 1))
    times = _positions(y.shape[0], 0, 2)
    y = y[xp.where(times < lengths, lengths - 1 - times, times), xp.arange(y.shape[1])]
    return xp.moveaxis(y, (0, 1), (time_axis, batch_axis))


@op
def TopK(x: Tensor, k: Static, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> Tensors:
    (count,) = k
    return tuple(xp.top_k(x, count, axis=axis, mode="largest" if largest else "smallest"))


@op
def NonZero(x: Tensor) -> Tensor:
    if not x.ndim:
        return xp.stack(xp.nonzero(x[None]))[:0]
    return xp.stack(xp.nonzero(x))


@op
def Compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    (kept,) = xp.nonzero(condition)
    return xp.reshape(x, (-1,))[kept] if axis is None else xp.take(x, kept, axis=axis)


@op
def Unique(x: Tensor, *, axis: int | None = None, sorted: int = 1) -> Tensors:
    if axis is None:
        x, axis = xp.reshape(x, (-1,)), 0
    values, first, inverse, counts = xp.unique(x, True, True, True, axis if x.ndim > 1 else None)
    if sorted:
        return values, first, inverse, counts
    order = xp.argsort(first)
    return (
        xp.take(values, order, axis=axis),
        first[order],
        xp.argsort(order)[inverse],
        counts[order],
    )


@op_in("ai.onnx.ml")
def ArrayFeatureExtractor(x: Tensor, indices: Tensor) -> Tensor:
    return (x[None] if x.ndim == 1 else x)[..., xp.reshape(indices, (-1,))]
