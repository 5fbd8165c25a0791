"""Medians and quantiles, by sorting."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Literal

import numpy as np

from abstract_api._array import namespace as xp
from abstract_api._array.define.arguments import check_choice, checked_axes
from abstract_api._array.define.inference import check_dtype
from abstract_api._array.index.gathering import zero_if
from abstract_api._array.tensor import Axes, Operand, Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.dims import same
from abstract_api._core.shapes import element_count
from abstract_api._numerics.precision import widest_float, working_floats
from abstract_api.errors import ArgumentError

_Method = Literal["linear", "lower", "higher", "midpoint", "nearest"]
_POSITIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "linear": xp.positive,
    "lower": xp.floor,
    "higher": xp.ceil,
    "midpoint": lambda at: (xp.floor(at) + xp.ceil(at)) / 2,
    "nearest": xp.round,
}


def _quantile(
    name: str, a: Operand, q: Operand, axis: Axes, method: str, keepdims: bool, skips_nan: bool
) -> Tensor:
    check_choice(name, "method", method, _POSITIONS)
    dtype, (x,) = working_floats(a)
    check_dtype(dtype, dt.REAL_FLOATING)
    fractions = _fractions(name, q, x)
    axes = checked_axes(name, axis, x.ndim)
    kept = [n for i, n in enumerate(x.shape) if i not in axes]
    shape = [1 if i in axes else n for i, n in enumerate(x.shape)] if keepdims else kept
    count = element_count([x.shape[i] for i in axes])
    if same(count, 0):
        return xp.full((*fractions.shape, *shape), math.nan, dtype=dtype, device=x.device)
    rows = xp.reshape(xp.moveaxis(x, axes, range(-len(axes), 0)), (element_count(kept), count))
    ordered = xp.sort(rows)  # NaN comes last.
    numbers, flat = xp.sum(~xp.isnan(rows), axis=1, keepdims=True), xp.flatten(fractions)
    is_valid = numbers > 0 if skips_nan else numbers == count
    at = _POSITIONS[method](xp.where(is_valid, flat * (numbers - 1), 0))
    below = xp.astype(xp.floor(at), dt.int64)
    low = xp.take_along_axis(ordered, below)
    high = xp.take_along_axis(ordered, xp.minimum(below + 1, xp.maximum(numbers - 1, 0)))
    found = xp.where(is_valid, _between(low, high, xp.astype(at - below, low.dtype)), math.nan)
    return xp.astype(xp.reshape(found.T, (*fractions.shape, *shape)), dtype, copy=False)


def _fractions(name: str, q: Operand, x: Tensor) -> Tensor:
    """`q` in double precision if the device has it, since it multiplies a count."""
    if not isinstance(q, Tensor) and not all(0 <= value <= 1 for value in np.ravel(np.array(q))):
        raise ArgumentError(f"{name}: `q` must be from 0 to 1, not {q!r:.80}")
    shares = xp.asarray(q, dtype=widest_float(x), device=x.device)
    if not isinstance(q, Tensor):
        return shares
    is_valid = (shares >= 0) & (shares <= 1)
    return xp.where(is_valid, shares, 0) + zero_if(is_valid, f"{name}: `q` must be from 0 to 1")


def _between(low: Tensor, high: Tensor, share: Tensor) -> Tensor:
    """The point this `share` of the way up. It is exact at 0, and between equal ends."""
    is_low = (share == 0) & ~xp.isfinite(high) | (low == high) & xp.isinf(low)
    start, end = xp.where(is_low, 0, low), xp.where(is_low, 0, high)
    mixed = start * (1 - share) + end * share
    # Rounding must not take it outside the ends. The correction is a constant to gradients.
    error = xp.stop_gradient(xp.where(xp.isfinite(mixed), xp.clip(mixed, start, end) - mixed, 0))
    return xp.where(is_low, low, mixed + error)


def quantile(
    a: Operand, q: Operand, axis: Axes = None, *, method: _Method = "linear", keepdims: bool = False
) -> Tensor:
    """The values below which the fractions `q` of the elements lie. The axes of `q` come first.

    It is NaN if there is a NaN among them.
    """
    return _quantile("quantile", a, q, axis, method, keepdims, skips_nan=False)


def median(a: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The middle element, or the mean of the two in the middle."""
    return _quantile("median", a, 0.5, axis, "linear", keepdims, skips_nan=False)


def nanquantile(
    a: Operand, q: Operand, axis: Axes = None, *, method: _Method = "linear", keepdims: bool = False
) -> Tensor:
    """`quantile` of the elements that are not NaN."""
    return _quantile("nanquantile", a, q, axis, method, keepdims, skips_nan=True)


def nanmedian(a: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """`median` of the elements that are not NaN."""
    return _quantile("nanmedian", a, 0.5, axis, "linear", keepdims, skips_nan=True)
