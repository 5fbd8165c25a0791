"""Ops that read, make or rearrange shapes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from abstract_api._array import namespace as xp
from abstract_api._array.conversion import widened
from abstract_api._array.define.arguments import checked_axis, sizes_agree
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.dims import Dim, Size, bounds, larger, same
from abstract_api._core.host import HostArray
from abstract_api._core.shapes import element_count
from abstract_api.errors import FormatError, ShapeError, TracingError, UnsupportedError
from abstract_api.interop._onnx.element_types import NARROW, dtype_of
from abstract_api.interop._onnx.limits import check_size
from abstract_api.interop._onnx.ops.table import (
    Ints,
    Number,
    Static,
    Tensors,
    chosen,
    op,
    raw_op,
    register,
)
from abstract_api.interop._onnx.values import (
    Ratio,
    Value,
    as_tensor,
    dtype_of_value,
    known,
    readable,
)


@raw_op
def Identity(x: Value) -> Value:
    return x


@raw_op
def Shape(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    sizes = list(x.shape[start:end])
    return known(sizes, (len(sizes),), dt.int64)


def _size(x: Value) -> Value:
    return known([math.prod(x.shape)], (), dt.int64)


register("Size", _size, is_raw=True)


@op
def ConstantOfShape(shape: Static, *, value: HostArray | None = None) -> Tensor:
    fill = np.zeros((), np.float32) if value is None else value.reshape(())
    if fill.dtype.name in NARROW:
        raise UnsupportedError(f"ConstantOfShape cannot give {fill.dtype.name}")
    check_size(shape)
    return xp.broadcast_to(xp.asarray(fill), tuple(shape))


@raw_op
def Range(start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Tensor:
    first, end, step = numbers = [readable(x) for x in (start, limit, delta)]
    dtype = dtype_of_value(start)
    if any(isinstance(n, Ratio) and n.denominator != 1 for n in numbers) or any(
        n is None for n in numbers
    ):
        raise TracingError(
            "the length of an ONNX Range depends on data, so it cannot be traced. Call the model "
            "eagerly, outside jit, trace and vmap."
        )
    if any(isinstance(n, Dim | Ratio) for n in numbers):
        numbers = [n.numerator if isinstance(n, Ratio) else n for n in numbers]
        numbers = [int(n) if isinstance(n, float) and n.is_integer() else n for n in numbers]
        first, end, step = numbers
        if isinstance(step, Dim) and bounds(step)[0] >= 0:  # arange takes only a fixed step.
            places = xp.arange(larger((end - first + step - 1) // step, 0))
            return xp.astype(places * xp.asarray(step) + xp.asarray(first), dtype, copy=False)
        return xp.astype(xp.arange(first, end, step), dtype, copy=False)
    if dtype in dt.INTEGRAL:
        check_size([-((first - end) // step)] if (end - first) * step > 0 else [])
        return xp.arange(first, end, step, dtype=dtype)
    count = max(math.ceil((end - first) / step), 0)
    check_size([count])
    start, delta = (widened(xp.reshape(as_tensor(x), ())) for x in (start, delta))
    return xp.astype(start + xp.arange(count) * delta, dtype, copy=False)


@op
def EyeLike(x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    rows, columns = x.shape
    return xp.eye(rows, columns, k=k, dtype=x.dtype if dtype is None else dtype_of(dtype))


@op
def Reshape(x: Tensor, shape: Static, *, allowzero: int = 0) -> Tensor:
    sizes = [x.shape[i] if same(n, 0) and not allowzero else n for i, n in enumerate(shape)]
    return xp.reshape(x, tuple(sizes))


@op
def Flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    if axis != x.ndim:
        checked_axis("Flatten", axis, x.ndim)
    return xp.reshape(x, (element_count(x.shape[:axis]), element_count(x.shape[axis:])))


@op
def Squeeze(x: Tensor, axes: Static | None = None) -> Tensor:
    # Without axes, `==` refuses a symbolic size, as the rank would depend on it.
    axes = axes or [axis for axis, size in enumerate(x.shape) if size == 1]
    return xp.squeeze(x, tuple(axes))


@op
def Unsqueeze(x: Tensor, axes: Static) -> Tensor:
    return xp.expand_dims(x, tuple(axes))


@op
def Transpose(x: Tensor, *, perm: Ints | None = None) -> Tensor:
    return xp.permute_dims(x, tuple(range(x.ndim))[::-1] if perm is None else tuple(perm))


@op
def Expand(x: Tensor, shape: Static) -> Tensor:
    pairs = itertools.zip_longest(reversed(x.shape), reversed(shape), fillvalue=1)
    sizes = [own if same(wanted, 1) else wanted for own, wanted in pairs][::-1]
    check_size(sizes)
    return xp.broadcast_to(x, tuple(sizes))


@op
def Tile(x: Tensor, repeats: Static) -> Tensor:
    check_size([size * count for size, count in zip(x.shape, repeats, strict=True)])
    return xp.tile(x, tuple(repeats))


@op
def Concat(*xs: Tensor, axis: int) -> Tensor:
    return xp.concat(xs, axis=axis)


@op
def Split(
    x: Tensor,
    split: Static | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
    output_count: int,
) -> Tensors:
    size = x.shape[checked_axis("Split", axis, x.ndim)]
    if not split:
        if num_outputs is None:
            return tuple(xp.split(x, output_count, axis))
        if num_outputs != output_count:
            raise FormatError(f"a Split into {num_outputs} parts has {output_count} outputs")
        width = (size + num_outputs - 1) // num_outputs
        return tuple(xp.split(x, [width * i for i in range(1, num_outputs)], axis))
    if any(bounds(n)[1] < 0 for n in split) or not sizes_agree(x, [sum(split)], [size]):
        raise ShapeError(f"Split: cannot cut axis {axis} of {x.spec} into {list(split)}")
    return tuple(xp.split(x, list(itertools.accumulate(split[:-1])), axis))


@op
def Pad(
    x: Tensor,
    pads: Static,
    value: Number = None,
    axes: Static | None = None,
    *,
    mode: str = "constant",
) -> Tensor:
    widths: list[tuple[Size, Size]] = [(0, 0)] * x.ndim
    count = len(pads) // 2
    listed = range(x.ndim) if axes is None else axes
    for axis, before, after in zip(listed, pads[:count], pads[count:], strict=True):
        widths[checked_axis("Pad", axis, x.ndim)] = before, after
    if not x.ndim:
        return x
    added = [(larger(before, 0), larger(after, 0)) for before, after in widths]
    shape = [size + before + after for size, (before, after) in zip(x.shape, widths, strict=True)]
    check_size(shape)
    cuts = [larger(-before, 0) for before, _ in widths]
    if not chosen("mode", mode, {"constant": True, "edge": False, "reflect": False, "wrap": False}):
        # A negative width cuts, and what is cut off is not there to be repeated.
        ends = [size - larger(-after, 0) for size, (_, after) in zip(x.shape, widths, strict=True)]
        return xp.pad(_cut(x, cuts, ends), added, mode)  # type: ignore[arg-type]
    fill = xp.reshape(value, ()) if isinstance(value, Tensor) else False if value is None else value
    ends = [cut + size for cut, size in zip(cuts, shape, strict=True)]
    return _cut(xp.pad(x, added, constant_values=fill), cuts, ends)


def _cut(x: Tensor, starts: Sequence[Size], ends: Sequence[Size]) -> Tensor:
    if all(same(n, 0) for n in starts) and all(map(same, ends, x.shape)):
        return x
    return x[tuple(map(slice, starts, ends))]


@op
def CenterCropPad(x: Tensor, shape: Static, *, axes: Ints | None = None) -> Tensor:
    listed = range(x.ndim) if axes is None else axes
    gaps = [size - x.shape[axis] for axis, size in zip(listed, shape, strict=True)]
    before = [larger(gap, 0) // 2 - larger(-gap, 0) // 2 for gap in gaps]
    return Pad(x, [*before, *(gap - n for gap, n in zip(gaps, before, strict=True))], None, listed)


@op
def DepthToSpace(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    (batch, channels, height, width), n = x.shape, blocksize
    depth = channels // (n * n)
    layouts = {
        "DCR": ((n, n, depth), (0, 3, 4, 1, 5, 2)),
        "CRD": ((depth, n, n), (0, 1, 4, 2, 5, 3)),
    }
    parts, order = chosen("mode", mode, layouts)
    blocks = xp.permute_dims(xp.reshape(x, (batch, *parts, height, width)), order)
    return xp.reshape(blocks, (batch, depth, height * n, width * n))


@op
def SpaceToDepth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    (batch, channels, height, width), n = x.shape, blocksize
    order = chosen("mode", mode, {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)})
    blocks = xp.permute_dims(xp.reshape(x, (batch, channels, height // n, n, width // n, n)), order)
    return xp.reshape(blocks, (batch, channels * n * n, height // n, width // n))


@op
def Trilu(x: Tensor, k: Number = None, *, upper: int = 1) -> Tensor:
    k = xp.reshape(k, ()) if isinstance(k, Tensor) else 0 if k is None else k
    diagonals = xp.arange(x.shape[-1]) - xp.arange(x.shape[-2])[:, None]
    return xp.where(diagonals >= k if upper else diagonals <= k, x, False)
