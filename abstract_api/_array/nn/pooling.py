"""Pooling over the axes after the batch and the channels. Padding never counts as a value.

The ops take the padding `before` and `after` each axis. A position counts the elements of one
channel in row-major order.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from abstract_api._array import namespace as xp
from abstract_api._array.conversion import widened
from abstract_api._array.define.inference import check_dtype, promoting, same_shape
from abstract_api._array.define.op import Op, define, floats_of, tensor_of
from abstract_api._array.define.rules import ForwardStep, Lanes, linear, per_input
from abstract_api._array.index.gathering import GATHER, SCATTER, SCATTER_ADD
from abstract_api._array.nn.windows import (
    Ints,
    Padding,
    counts_of,
    padded,
    padding_to_cover,
    per_axis,
    reduced_windows,
    spans_of,
    spatial_rank,
    strided,
    taps,
    widths_of,
)
from abstract_api._array.shape.manipulation import along
from abstract_api._array.tensor import Operand, Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.attributes import AXES, SHAPE
from abstract_api._core.dims import Size, bounds, larger, same, smaller
from abstract_api._core.dtypes import DType
from abstract_api._core.op_record import Effect
from abstract_api._core.shapes import Shape, element_count, format_shape
from abstract_api._core.specs import TensorSpec, spec_of
from abstract_api.errors import ArgumentError, ShapeError

_GEOMETRY = {"window": AXES, "stride": AXES, "before": SHAPE, "after": SHAPE}
_MOST_PLAIN_OVERLAPS = 256
"""Past this many windows on one element, the sequential sum in a backward kernel is too inexact."""


def _shape(x: TensorSpec, *, window: Shape, stride: Shape, before: Shape, after: Shape) -> Shape:
    rank = len(x.shape) - 2
    if not 1 <= rank <= 3 or set(map(len, (window, stride, before, after))) != {rank}:
        raise ShapeError(f"a window of {format_shape(window)} does not suit the axes of a {x}")
    if min(*window, *stride) < 1 or any(bounds(width)[1] < 0 for width in before + after):
        raise ArgumentError("needs a positive window and stride, and no negative padding")
    for width, span in zip(before + after, window * 2, strict=True):
        if bounds(width)[0] >= span:
            raise ArgumentError(f"a padding of {width} would fill a whole window of {span}")
    sizes = [a + n + b for a, n, b in zip(before, x.shape[2:], after, strict=True)]
    return *x.shape[:2], *counts_of(sizes, window, stride)


def _padded(x: Tensor, fill: Any, before: Shape, after: Shape) -> Tensor:
    return padded(x, list(zip(before, after, strict=True)), fill)


def _batch(lanes: Lanes) -> Any:
    """The lanes join the batch."""
    x, size = lanes.inputs[0], lanes.signature.inputs[0].shape[0]
    found = lanes.again(xp.reshape(x, (lanes.size * size, *x.shape[2:])))

    def apart(y: Tensor) -> Tensor:
        return xp.reshape(y, (lanes.size, size, *y.shape[1:]))

    return list(map(apart, found)) if lanes.signature.op.multiple else apart(found)


def _geometry(
    name: str,
    x: Tensor,
    window: Ints,
    stride: Ints | None,
    padding: Padding,
    dilation: Ints,
    ceil_mode: bool,
) -> tuple[dict[str, Any], Shape]:
    """The attributes of the op, and the dilation, which no op takes."""
    rank = spatial_rank(name, x)
    counts, gaps = (
        per_axis(name, "window", window, rank),
        per_axis(name, "dilation", dilation, rank),
    )
    steps = counts if stride is None else per_axis(name, "stride", stride, rank)
    spans = spans_of(counts, gaps)
    widths = widths_of(name, padding, padding_to_cover(x.shape[2:], spans, steps))
    before, after = zip(*widths, strict=True)
    if ceil_mode:
        after = tuple(map(_for_last_window, x.shape[2:], spans, steps, before, after))
    return {"window": counts, "stride": steps, "before": before, "after": after}, gaps


def _for_last_window(size: Size, span: Size, step: int, before: Size, after: Size) -> Size:
    """The padding after an axis for a window that overhangs it, but starts before that padding."""
    last = smaller((before + size + after - span + step - 1) // step, (before + size - 1) // step)
    return larger(last * step + span - before - size, after)


def _dilated(x: Tensor, fill: Any, gaps: Shape, **geometry: Any) -> Tensor:
    """The windows of `x`, along a new first axis."""
    values = _padded(x, fill, geometry["before"], geometry["after"])
    return xp.stack(taps(values, geometry["window"], geometry["stride"], gaps))


# The maximum


def _lowest(x: Tensor) -> float:
    return -math.inf if x.dtype in dt.FLOATING else dt.integer_range(x.dtype)[0]


def _later_if_greater(first: Sequence[Tensor], second: Sequence[Tensor]) -> list[Tensor]:
    (best, found), (value, place) = first, second
    # Later places are greater, so a maximum selects them without a branch for each element.
    place = xp.astype((value > best) | xp.isnan(value), dt.int64) * place
    return [xp.maximum(best, value), xp.maximum(found, place)]


def _max_pool(
    x: Tensor, *, window: Shape, stride: Shape, before: Shape, after: Shape
) -> list[Tensor]:
    values = _padded(x, _lowest(x), before, after)
    # Padding has the position of the nearest element, which it can beat only by being equal.
    places = xp.zeros((1, 1), dtype=dt.int64, device=x.device)
    for size, whole, width in zip(x.shape[2:], values.shape[2:], before, strict=True):
        nearest = xp.minimum(xp.arange(whole, device=x.device) - width, size - 1)
        places = places[..., None] * size + xp.maximum(nearest, 0)
    best, found = reduced_windows(_later_if_greater, [values, places], window, stride)
    return [best, xp.broadcast_to(found, best.shape)]


def _in_all_channels(positions: Tensor, shape: Shape) -> tuple[Shape, Tensor, Tensor]:
    """The shape with a row for each channel of `shape`, and the indices of `positions` in it."""
    rows = element_count(shape[:2])
    numbers = xp.arange(rows, device=positions.device)
    numbers = xp.reshape(numbers, (*shape[:2], *[1] * (positions.ndim - 2)))
    return (rows, element_count(shape[2:])), numbers, positions


def _to_positions(
    g: Tensor, positions: Tensor, *, shape: Shape, window: Shape = (), stride: Shape = (), **_: Any
) -> Tensor:
    table, *indices = _in_all_channels(positions, shape)
    zeros = xp.zeros(table, dtype=g.dtype, device=g.device)
    # Windows that do not overlap find different positions, so nothing needs adding up.
    are_apart = window and all(span <= step for span, step in zip(window, stride, strict=True))
    write = SCATTER if are_apart else SCATTER_ADD
    # A window of nothing but padding has no position.
    return xp.reshape(zeros if same(table[1], 0) else write(zeros, g, *indices), shape)


def _to_positions_shape(g: TensorSpec, positions: TensorSpec, *, shape: Shape, **_: Any) -> Shape:
    if len(shape) < 3:
        raise ShapeError(f"{format_shape(shape)} has no axis after the batch and the channels")
    same_shape(g, spec_of(shape[:2] + positions.shape[2:], g.dtype))
    same_shape(g, positions)
    return shape


def _to_positions_dtypes(g: DType, positions: DType, **_: Any) -> tuple[Sequence[DType], DType]:
    return [check_dtype(g, dt.REAL_FLOATING), check_dtype(positions, frozenset([dt.int64]))], g


MAX_POOL_BACKWARD = define(
    "max_pool_backward",
    "g positions",
    attrs={"shape": SHAPE, **{name: kind.optional(()) for name, kind in _GEOMETRY.items()}},
    dtype=_to_positions_dtypes,
    shape=_to_positions_shape,
    effect=Effect.MAY_RAISE,
    decomposition=_to_positions,
)
"""The geometry, if it is given, is that of the pooling which found the positions."""


def _max_pool_vjp(step: ForwardStep, g: Tensor, _: None) -> list[Tensor]:
    shape, positions = step.inputs[0].shape, step.outputs[1]
    pairs = zip(step.params["window"], step.params["stride"], strict=True)
    if math.prod(-(-span // stride) for span, stride in pairs) <= _MOST_PLAIN_OVERLAPS:
        return [MAX_POOL_BACKWARD(g, positions, shape=shape, **step.params)]
    return [_to_positions(g, positions, shape=shape)]


def _max_pool_jvp(step: ForwardStep, t: Tensor) -> list[Tensor | None]:
    table, *indices = _in_all_channels(step.outputs[1], t.shape)
    return [None if same(table[1], 0) else GATHER(xp.reshape(t, table), *indices), None]


MAX_POOL = define(
    "max_pool",
    "x",
    attrs=_GEOMETRY,
    dtype=lambda x, **_: ([check_dtype(x, dt.REAL)], [x, dt.int64]),
    shape=lambda x, **geometry: [_shape(x, **geometry)] * 2,
    multiple=True,
    vjp=_max_pool_vjp,
    jvp=_max_pool_jvp,
    batch=_batch,
    decomposition=_max_pool,
)
"""Gives the greatest values and their positions: the first of equals, or the last NaN."""


def max_pool(
    x: Operand,
    /,
    window: Ints,
    stride: Ints | None = None,
    padding: Padding = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """The greatest value in each window, or NaN. Of equals, the first gets the gradient.

    The stride is by default the window, and `padding` and `dilation` are as for `conv`. With
    `ceil_mode`, a last window may overhang the end.
    """
    x = tensor_of(x)
    geometry, gaps = _geometry("max_pool", x, window, stride, padding, dilation, ceil_mode)
    if max(gaps) == 1:
        return MAX_POOL.outputs(x, **geometry)[0]
    windows = _dilated(x, _lowest(x), gaps, **geometry)
    return xp.take_along_axis(windows, xp.argmax(windows, axis=0, keepdims=True), axis=0)[0]


# The mean


def _sums(x: Tensor, window: Shape, stride: Shape) -> Tensor:
    return reduced_windows(lambda a, b: [a[0] + b[0]], [x], window, stride)[0]


def _total(x: Tensor, *, window: Shape, stride: Shape, before: Shape, after: Shape) -> Tensor:
    return _sums(_padded(x, 0, before, after), window, stride)


def _counts(shape: Shape, like: Tensor, **geometry: Any) -> Tensor:
    """How many values each window holds."""
    return _total(xp.ones((1, 1, *shape[2:]), dtype=like.dtype, device=like.device), **geometry)


def _shared_out(g: Tensor, *, shape: Shape, **geometry: Any) -> Tensor:
    x = g / _counts(shape, g, **geometry)
    sides = zip(*(geometry[name] for name in _GEOMETRY), strict=True)
    for axis, (span, step, before, after) in enumerate(sides, 2):
        x = _to_elements(x, axis, span, step, before + shape[axis] + after)
        x = strided(x, axis, before, shape[axis])
    return x


def _to_elements(x: Tensor, axis: int, span: int, step: int, size: Size) -> Tensor:
    """For at least `size` elements along `axis`, the sum of `x` over the windows that hold each."""
    # The elements of a block are all in the same windows.
    block = math.gcd(span, step)
    span, step, blocks = span // block, step // block, (size + block - 1) // block
    head, tail = x.shape[:axis], x.shape[axis + 1 :]
    ends = slice(span - 1, span + (x.shape[axis] - 1) * step, step)
    spaced = xp.zeros((*head, blocks + span - 1, *tail), dtype=x.dtype, device=x.device)
    spaced = spaced.at[along(axis, ends)].set(x)
    window = tuple(span if i == axis else 1 for i in range(2, x.ndim))
    sums = xp.expand_dims(_sums(spaced, window, (1,) * len(window)), axis=axis + 1)
    repeated = xp.broadcast_to(sums, (*head, blocks, block, *tail))
    return xp.reshape(repeated, (*head, blocks * block, *tail))


def _shared_out_shape(g: TensorSpec, *, shape: Shape, **geometry: Any) -> Shape:
    same_shape(g, spec_of(_shape(spec_of(shape, g.dtype), **geometry), g.dtype))
    return shape


AVG_POOL_BACKWARD: Op = define(
    "avg_pool_backward",
    "g",
    attrs={**_GEOMETRY, "shape": SHAPE},
    dtype=promoting(dt.REAL_FLOATING),
    shape=_shared_out_shape,
    vjp=per_input(lambda h, y, g, shape, **geometry: AVG_POOL(h, **geometry)),
    jvp=linear,
    decomposition=_shared_out,
)
AVG_POOL: Op = define(
    "avg_pool",
    "x",
    attrs=_GEOMETRY,
    dtype=promoting(dt.REAL_FLOATING),
    shape=_shape,
    vjp=per_input(lambda g, y, x, **geometry: AVG_POOL_BACKWARD(g, shape=x.shape, **geometry)),
    jvp=linear,
    batch=_batch,
    decomposition=lambda x, **geometry: _total(x, **geometry) / _counts(x.shape, x, **geometry),
)


def avg_pool(
    x: Operand,
    /,
    window: Ints,
    stride: Ints | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    *,
    dilation: Ints = 1,
) -> Tensor:
    """The mean of the values in each window. The arguments are as for `max_pool`."""
    x = tensor_of(x)
    geometry, gaps = _geometry("avg_pool", x, window, stride, padding, dilation, ceil_mode)
    if max(gaps) == 1:
        return AVG_POOL(x, **geometry)
    (x,) = floats_of(x)
    wide = widened(x)
    sums, counts = (
        xp.sum(_dilated(y, 0, gaps, **geometry), axis=0) for y in (wide, xp.ones_like(wide[:1, :1]))
    )
    return xp.astype(sums / counts, x.dtype, copy=False)
