"""Pooling over the axes after the batch and the channels. Padding never counts as a value."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from abstract_api._array import namespace as xp
from abstract_api._array.op import check_dtype, tensor_of
from abstract_api._array.tensor import Operand, Tensor
from abstract_api._array.windows import (
    Ints,
    Padding,
    padded,
    padding_to_cover,
    per_axis,
    spatial_rank,
    taps,
    widths_of,
)
from abstract_api._core import dtypes as dt
from abstract_api._core.dims import bounds
from abstract_api._core.promotion import floating_dtype, promote
from abstract_api.errors import ArgumentError, ShapeError


def _sliding(
    name: str, x: Tensor, window: Ints, stride: Ints | None, padding: Padding
) -> Callable[[Tensor, Any], list[Tensor]]:
    """The function that pads a tensor like `x` with a value, and gives its `taps`."""
    rank = spatial_rank(name, x)
    spans = per_axis(name, "window", window, rank)
    steps = spans if stride is None else per_axis(name, "stride", stride, rank)
    widths = widths_of(name, padding, padding_to_cover(x.shape[2:], spans, steps))
    if any(bounds(w)[0] >= span for pair, span in zip(widths, spans, strict=True) for w in pair):
        raise ArgumentError(f"{name}: a padding of {padding} would fill a whole window of {window}")

    def slide(y: Tensor, fill: Any) -> list[Tensor]:
        try:
            return taps(padded(y, widths, fill), spans, steps, [1] * rank)
        except ShapeError as error:
            raise ShapeError(f"{name}: {error}") from None

    return slide


def max_pool(
    x: Operand, /, window: Ints, stride: Ints | None = None, padding: Padding = 0
) -> Tensor:
    """The greatest value in each window, or NaN. Of equals, the first gets the gradient.

    The stride is by default the window, and `padding` is as for `conv`.
    """
    x = tensor_of(x)
    is_float = check_dtype(x.dtype, dt.REAL) in dt.FLOATING
    lowest = -math.inf if is_float else dt.integer_range(x.dtype)[0]
    found = _sliding("max_pool", x, window, stride, padding)(x, lowest)
    return functools.reduce(lambda best, y: xp.where((y > best) | xp.isnan(y), y, best), found)


def avg_pool(
    x: Operand, /, window: Ints, stride: Ints | None = None, padding: Padding = 0
) -> Tensor:
    """The mean of the values in each window. The arguments are as for `max_pool`."""
    x = tensor_of(x)
    slide = _sliding("avg_pool", x, window, stride, padding)
    dtype = floating_dtype(x.dtype)
    wide = xp.astype(x, promote(dtype, dt.float32), copy=False)
    ones = xp.ones((1, 1, *x.shape[2:]), dtype=wide.dtype, device=x.device)
    total, count = (functools.reduce(xp.add, slide(y, 0)) for y in (wide, ones))
    return xp.astype(total / count, dtype, copy=False)
