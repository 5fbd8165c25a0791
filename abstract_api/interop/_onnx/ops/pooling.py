"""Pooling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from abstract_api import linalg, nn
from abstract_api._array import namespace as xp
from abstract_api._array.conversion import widened
from abstract_api._array.nn.windows import padded
from abstract_api._array.tensor import Tensor
from abstract_api._core.dims import Size, larger, same, smaller
from abstract_api.errors import UnsupportedError
from abstract_api.interop._onnx.ops.convolution import Windows, is_symbolic, windows_of
from abstract_api.interop._onnx.ops.reductions import dtype_range
from abstract_api.interop._onnx.ops.table import Ints, Static, Tensors, op


def _with_overhang(windows: Windows, sizes: Sequence[Size]) -> Windows:
    """More padding, for the last window of `ceil_mode`, which must start before any padding."""
    padding = []
    axes = zip(sizes, windows.padding, windows.spans, windows.strides, strict=True)
    for size, (before, after), span, step in axes:
        last = (before + size + after - span + step - 1) // step
        last = smaller(last, (before + size - 1) // step)
        padding.append((before, larger(last * step + span - before - size, 0)))
    return windows._replace(padding=padding)


def _geometry(
    x: Tensor, kernel_shape: Ints, ceil_mode: int, **given: Any
) -> tuple[Windows, Windows]:
    """The windows as they are declared, and as they are with any overhang."""
    windows = windows_of(x.shape[2:], kernel_shape, **given)
    overhangs = ceil_mode and not given.get("auto_pad", "").startswith("SAME")
    return windows, _with_overhang(windows, x.shape[2:]) if overhangs else windows


def _means(x: Tensor, windows: Windows) -> Tensor:
    """The mean of each window, in which padding counts as zeros."""
    x = padded(x, windows.padding)
    return nn.avg_pool(x, windows.kernel, windows.strides, dilation=windows.dilations)


@op
def MaxPool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    ceil_mode: int = 0,
    storage_order: int = 0,
    output_count: int,
    **geometry: Any,
) -> Tensors:
    _, windows = _geometry(x, kernel_shape, ceil_mode, **geometry)
    kernel, strides, dilations, padding = windows
    if is_symbolic(padding):
        y = nn.max_pool(padded(x, padding, dtype_range(x.dtype)[0]), kernel, strides, 0, dilations)
    else:
        y = nn.max_pool(x, kernel, strides, padding, dilations)
    if output_count == 1:
        return (y,)

    def stacked(values: Tensor, fill: Any) -> Tensor:
        values = padded(values, windows.padding, fill)
        return xp.stack([values[key] for key in windows.taps(y.shape[2:])])

    order = (0, 1, *range(2, x.ndim)[:: -1 if storage_order else 1])
    places = xp.reshape(xp.arange(x.size), tuple(x.shape[axis] for axis in order))
    places, values = stacked(xp.permute_dims(places, order), -1), stacked(x, 0)
    is_best = (places >= 0) & ((values == y) | xp.isnan(values))
    return y, xp.take_along_axis(places, xp.argmax(is_best, axis=0, keepdims=True), axis=0)[0]


@op
def AveragePool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    **geometry: Any,
) -> Tensor:
    declared, windows = _geometry(x, kernel_shape, ceil_mode, **geometry)
    padding = windows.padding
    if count_include_pad:  # The overhang still does not count.
        pairs = list(zip(declared.padding, padding, strict=True))
        x = padded(x, [(before, smaller(after, end)) for (before, after), (_, end) in pairs])
        padding = [(0, larger(end - after, 0)) for (_, after), (_, end) in pairs]
        if max(windows.dilations) > 1 and not all(same(after, 0) for _, after in padding):
            raise UnsupportedError(
                "onnx and onnxruntime disagree on the mean of a dilated window that overhangs its "
                "padding, so this AveragePool cannot have both ceil_mode and count_include_pad"
            )
    if is_symbolic(padding):
        windows = windows._replace(padding=padding)
        return _means(x, windows) / _means(xp.ones_like(x[:1, :1]), windows)
    return nn.avg_pool(x, windows.kernel, windows.strides, padding, dilation=windows.dilations)


@op
def LpPool(
    x: Tensor, *, kernel_shape: Ints, ceil_mode: int = 0, p: int = 2, **geometry: Any
) -> Tensor:
    _, windows = _geometry(x, kernel_shape, ceil_mode, **geometry)
    sums = _means(xp.abs(widened(x)) ** p, windows) * math.prod(kernel_shape)
    return xp.astype(sums ** (1 / p), x.dtype, copy=False)


@op
def GlobalAveragePool(x: Tensor) -> Tensor:
    return xp.mean(x, axis=tuple(range(2, x.ndim)), keepdims=True)


@op
def GlobalMaxPool(x: Tensor) -> Tensor:
    return xp.max(x, axis=tuple(range(2, x.ndim)), keepdims=True)


@op
def GlobalLpPool(x: Tensor, *, p: int = 2) -> Tensor:
    return linalg.vector_norm(x, axis=tuple(range(2, x.ndim)), keepdims=True, ord=p)


@op
def MaxUnpool(
    x: Tensor,
    indices: Tensor,
    output_shape: Static | None = None,
    *,
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    windows = windows_of(x.shape[2:], kernel_shape, strides, (), pads)
    axes = zip(x.shape[2:], windows.strides, kernel_shape, windows.padding, strict=True)
    sizes = [(count - 1) * step + width - sum(cuts) for count, step, width, cuts in axes]
    shape = tuple(output_shape or (*x.shape[:2], *sizes))
    return xp.reshape(xp.zeros(math.prod(shape), dtype=x.dtype).at[indices].set(x), shape)
