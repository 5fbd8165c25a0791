"""Ops that rearrange, join, cut and pad."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from abstract_api import linalg
from abstract_api._array import namespace as xp
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.dims import Dim, Size, larger, same, smaller
from abstract_api.errors import UnsupportedError
from abstract_api.interop._aten.ops.operands import along, axes_of, cast
from abstract_api.interop._aten.ops.scalars import holds
from abstract_api.interop._aten.ops.table import OPS, aten

_NO_END = 2**62
"""torch writes the open end of a slice as the largest int64."""


@aten("view _unsafe_view view_copy")
def view(x: Tensor, shape: Sequence[Size]) -> Tensor:
    return xp.reshape(x, tuple(shape))


@aten("permute permute_copy")
def permute(x: Tensor, dims: Sequence[int]) -> Tensor:
    return xp.permute_dims(x, tuple(dims))


@aten("unsqueeze")
def unsqueeze(x: Tensor, dim: int) -> Tensor:
    return xp.expand_dims(x, axis=dim)


@aten("squeeze.dim squeeze.dims")
def squeeze(x: Tensor, dims: int | Sequence[int]) -> Tensor:
    axes = () if dims == [] else axes_of(x, dims)
    return xp.squeeze(x, tuple(axis for axis in axes if same(x.shape[axis], 1)))


@aten("expand")
def expand(x: Tensor, shape: Sequence[Size], *, implicit: bool = False) -> Tensor:
    sizes = (x.shape[i - len(shape)] if same(n, -1) else n for i, n in enumerate(shape))
    return xp.broadcast_to(x, tuple(sizes))


@aten("repeat")
def repeat(x: Tensor, repeats: Sequence[Any]) -> Tensor:
    return xp.tile(x, tuple(repeats))


@aten("flip")
def flip(x: Tensor, dims: Sequence[int]) -> Tensor:
    return xp.flip(x, axis=axes_of(x, dims)) if dims else x


@aten("cat")
def cat(tensors: Sequence[Tensor], dim: int) -> Tensor:
    # An empty vector joins tensors of any shape, but has its say in the dtype.
    dtype = xp.result_type(*tensors)
    parts = [cast(x, dtype) for x in tensors if x.ndim != 1 or not same(x.shape[0], 0)]
    if len(parts) < 2:
        return parts[0] if parts else tensors[0]
    return xp.concat(parts, axis=dim)


def slice_of(start: Any, stop: Any, step: Any) -> slice:
    """A slice whose open ends are None, so that a symbolic size stays simple."""
    is_open = isinstance(stop, int) and stop >= _NO_END
    return slice(None if same(start, 0) else start, None if is_open else stop, step)


@aten("slice.Tensor")
def sliced(x: Tensor, dim: int, start: Any, stop: Any, step: Any) -> Tensor:
    return x[along(x, dim, slice_of(start, stop, step))]


@aten("select.int")
def select(x: Tensor, dim: int, index: Any) -> Tensor:
    return x[along(x, dim, index)]


@aten("narrow_copy")
def narrow(x: Tensor, dim: int, start: Any, length: Any) -> Tensor:
    return sliced(sliced(x, dim, start, None, 1), dim, None, length, 1)


@aten("unbind_copy.int")
def unbind(x: Tensor, dim: int) -> tuple[Tensor, ...]:
    return xp.unstack(x, axis=dim)


@aten("split_with_sizes")
def split_with_sizes(x: Tensor, sizes: Sequence[Size], dim: int) -> list[Tensor]:
    edges = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return [sliced(x, dim, start, stop, 1) for start, stop in edges]


@aten("diagonal")
def diagonal(x: Tensor, offset: int, first: int, second: int) -> Tensor:
    return linalg.diagonal(xp.moveaxis(x, (first, second), (-2, -1)), offset=offset)


@aten("tril")
def tril(x: Tensor, offset: Any) -> Tensor:
    return xp.tril(x, k=offset) if isinstance(offset, int) else _band(x, xp.less_equal, offset)


@aten("triu")
def triu(x: Tensor, offset: Any) -> Tensor:
    return xp.triu(x, k=offset) if isinstance(offset, int) else _band(x, xp.greater_equal, offset)


def _band(x: Tensor, compare: Callable[..., Tensor], offset: Dim) -> Tensor:
    offsets = xp.arange(x.shape[-1]) - xp.arange(x.shape[-2])[:, None]
    return xp.where(compare(offsets, cast(offset, None)), x, xp.zeros_like(x))


@aten("unfold")
def unfold(x: Tensor, dim: int, size: int, step: int) -> Tensor:
    if not x.ndim:
        return x[None][:size]
    starts = xp.arange((x.shape[dim] - size) // step + 1) * step
    windows = x[along(x, dim, starts[:, None] + xp.arange(size))]
    return xp.moveaxis(windows, dim % x.ndim + 1, -1)


def _storage_positions(
    x: Tensor, shape: Sequence[Size], strides: Sequence[Size], offset: Size
) -> Tensor:
    last = offset + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    is_inside = OPS["scalar.and_"](OPS["scalar.ge"](offset, 0), OPS["scalar.lt"](last, x.size))
    if not any(same(n, 0) for n in shape) and not holds(is_inside):
        raise UnsupportedError("as_strided reaches memory outside the tensor that it was given")
    positions = cast(offset, None)
    for n, stride in zip(shape, strides, strict=True):
        positions = positions[..., None] + xp.arange(n) * stride
    return positions


@aten("as_strided as_strided_copy")
def as_strided(
    x: Tensor, shape: Sequence[Size], strides: Sequence[Size], offset: Size, *, order: Sequence[int]
) -> Tensor:
    """`x` is the whole storage, and `order` has its axes as they lay in torch's memory."""
    return xp.reshape(permute(x, order), (-1,))[_storage_positions(x, shape, strides, offset)]


@aten("as_strided_scatter")
def as_strided_scatter(
    x: Tensor,
    source: Tensor,
    shape: Sequence[Size],
    strides: Sequence[Size],
    offset: Size,
    *,
    order: Sequence[int],
) -> Tensor:
    stored = permute(x, order)
    positions = _storage_positions(x, shape, strides, offset)
    written = xp.reshape(xp.reshape(stored, (-1,)).at[positions].set(source), stored.shape)
    return permute(written, sorted(range(x.ndim), key=order.__getitem__))


@aten("resize resize_")
def resize(x: Tensor, shape: Sequence[Size], *, order: Sequence[int]) -> Tensor:
    flat = xp.reshape(permute(x, order), (-1,))
    return view(constant_pad(flat, [0, math.prod(shape) - flat.shape[0]], 0), shape)


def _widths(x: Tensor, pad: Sequence[Size]) -> list[tuple[Size, Size]]:
    """A pair for each axis. torch lists them from the last."""
    pairs = list(zip(pad[::2], pad[1::2], strict=True))
    return [(0, 0)] * (x.ndim - len(pairs)) + pairs[::-1]


def _padded(x: Tensor, pad: Sequence[Size], mode: Any, **options: Any) -> Tensor:
    """A negative width cuts."""
    widths: Any = _widths(x, pad)
    grown = [(larger(before, 0), larger(after, 0)) for before, after in widths]
    x = xp.pad(x, grown, mode, **options) if x.ndim else x
    for axis, (before, after) in enumerate(widths):
        start, short = -smaller(before, 0), smaller(after, 0)
        if not (same(start, 0) and same(short, 0)):
            x = sliced(x, axis, start, x.shape[axis] + short, 1)
    return x


@aten("constant_pad_nd")
def constant_pad(x: Tensor, pad: Sequence[Size], value: Any) -> Tensor:
    if x.dtype not in dt.FLOATING:
        value = bool(value) if x.dtype is dt.bool else int(value)
    return _padded(x, pad, "constant", constant_values=value)


@aten("reflection_pad1d reflection_pad2d reflection_pad3d")
def reflection_pad(x: Tensor, pad: Sequence[Size]) -> Tensor:
    return _padded(x, pad, "reflect")


@aten("replication_pad1d replication_pad2d replication_pad3d")
def replication_pad(x: Tensor, pad: Sequence[Size]) -> Tensor:
    return _padded(x, pad, "edge")
