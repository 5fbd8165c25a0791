"""Pooling, over fixed and adaptive windows."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from abstract_api import nn
from abstract_api._array import namespace as xp
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.dims import larger, smaller
from abstract_api._transforms.autodiff.grad import vjp
from abstract_api.errors import UnsupportedError
from abstract_api.interop._aten.ops.operands import batched, each
from abstract_api.interop._aten.ops.table import aten


def _count(size: Any, span: int, stride: int, padding: int, ceil_mode: bool) -> Any:
    """How many windows an axis has. None starts in the padding at its end."""
    room = size + 2 * padding - span
    if not ceil_mode:
        return room // stride + 1
    return smaller(-(-room // stride), (size + padding - 1) // stride) + 1


def avg_pool(
    n: int,
    x: Tensor,
    window: Any,
    stride: Any,
    padding: Any,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: int | None = None,
) -> Any:
    if x.dtype not in dt.FLOATING:
        raise UnsupportedError(f"avg_pool: the importer takes floats, not {x.dtype}")
    window, stride, padding = each(window, n), each(stride or window, n), each(padding, n)

    def pool(x: Tensor) -> Tensor:
        if divisor is None and not (count_include_pad and any(padding)):
            return nn.avg_pool(x, window, stride, padding, ceil_mode)
        # Our mean leaves padding out, so zeros that count must be part of the input.
        axes = list(zip(x.shape[2:], window, stride, padding, strict=True))
        counts = [_count(*axis, ceil_mode) for axis in axes]
        widths: Any = [
            (p, p if divisor is None else larger((count - 1) * s + k - size - p, 0))
            for count, (size, k, s, p) in zip(counts, axes, strict=True)
        ]
        y = nn.avg_pool(xp.pad(x, [(0, 0), (0, 0), *widths]), window, stride, 0, ceil_mode)
        y = y[(..., *map(slice, counts))] if ceil_mode else y
        return y if divisor is None else y * (math.prod(window) / divisor)

    return batched(x, n, pool)


def max_pool(
    n: int, x: Tensor, window: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> Any:
    if x.dtype not in dt.FLOATING:
        return max_pool_with_indices(n, x, window, stride, padding, dilation, ceil_mode)[0]
    geometry: Any = [each(values, n) for values in (window, stride or window, padding, dilation)]
    geometry.append(ceil_mode)
    return batched(x, n, lambda x: nn.max_pool(x, *geometry))


def _greatest(x: Tensor, windows: Sequence[Any]) -> tuple[Tensor, Tensor]:
    """The maxima and their flat indices. Each axis has a table of positions, a row a window."""
    n = len(windows)
    flat = np.zeros([1] * 2 * n, np.int64)
    for axis, (size, table) in enumerate(zip(x.shape[-n:], windows, strict=True)):
        others = [i for i in range(2 * n) if i not in (axis, n + axis)]
        flat = flat * int(size) + np.expand_dims(table, others)
    positions = xp.asarray(flat.reshape(*flat.shape[:n], -1))
    values = xp.flatten(x, -n)[..., positions]
    best = xp.argmax(values, axis=-1, keepdims=True)
    values, indices = (
        xp.take_along_axis(xp.broadcast_to(table, values.shape), best, axis=-1)[..., 0]
        for table in (values, positions)
    )
    return values, indices


def max_pool_with_indices(
    n: int, x: Tensor, window: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> tuple[Tensor, Tensor]:
    geometry = (each(values, n) for values in (window, stride or window, padding, dilation))
    windows = []
    for size, k, s, p, d in zip(map(int, x.shape[-n:]), *geometry, strict=True):
        starts = np.arange(_count(size, d * (k - 1) + 1, s, p, ceil_mode))[:, None] * s - p
        # In place of padding, a window repeats its nearest element.
        steps = np.clip(np.arange(k), -(starts // d), (size - 1 - starts) // d)
        windows.append(starts + d * steps)
    return _greatest(x, windows)


def adaptive_max_pool(n: int, x: Tensor, shape: Any) -> tuple[Tensor, Tensor]:
    windows = []
    for size, count in zip(map(int, x.shape[-n:]), each(shape, n), strict=True):
        edges = np.arange(count + 1)[:, None] * size
        starts, stops = edges[:-1] // count, -(-edges[1:] // count)
        windows.append(np.minimum(starts + np.arange(np.max(stops - starts)), stops - 1))
    return _greatest(x, windows)


def adaptive_avg_pool(n: int, x: Tensor, shape: Any) -> Any:
    return batched(x, n, lambda x: nn.adaptive_avg_pool(x, each(shape, n)))


for _n in (1, 2, 3):
    aten(f"avg_pool{_n}d")(functools.partial(avg_pool, _n))
    aten(f"max_pool{_n}d")(functools.partial(max_pool, _n))
for _n in (2, 3):
    aten(f"max_pool{_n}d_with_indices")(functools.partial(max_pool_with_indices, _n))
    aten(f"adaptive_max_pool{_n}d")(functools.partial(adaptive_max_pool, _n))
    aten(f"_adaptive_avg_pool{_n}d")(functools.partial(adaptive_avg_pool, _n))
aten("adaptive_avg_pool1d")(functools.partial(adaptive_avg_pool, 1))


@aten("avg_pool2d_backward")
def avg_pool_backward(g: Tensor, x: Tensor, *options: Any) -> Any:
    return vjp(lambda x: avg_pool(2, x, *options), x)[1](g)[0]


@aten("_adaptive_avg_pool2d_backward")
def adaptive_avg_pool_backward(g: Tensor, x: Tensor) -> Any:
    return vjp(lambda x: adaptive_avg_pool(2, x, g.shape[-2:]), x)[1](g)[0]


@aten("max_pool2d_with_indices_backward")
def max_pool_backward(g: Tensor, x: Tensor, *options: Any) -> Any:
    indices = xp.flatten(options[-1], -2)
    _, pull_back = vjp(lambda x: xp.take_along_axis(xp.flatten(x, -2), indices, axis=-1), x)
    return pull_back(xp.flatten(g, -2))[0]
