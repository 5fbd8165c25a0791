"""Reductions, running totals and sorting."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from abstract_api import linalg
from abstract_api._array import namespace as xp
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.dims import same
from abstract_api._core.dtypes import DType
from abstract_api._transforms.control.associative_scan import associative_scan
from abstract_api.interop._aten.ops.operands import (
    along,
    axes_of,
    cast,
    counted,
    floating,
    scalar_as_vector,
)
from abstract_api.interop._aten.ops.table import aten


def _reduction(f: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def reduce(
        x: Tensor, dims: Any = None, keepdim: bool = False, *, dtype: DType | None = None
    ) -> Tensor:
        return f(counted(cast(x, dtype)), axis=axes_of(x, dims), keepdims=keepdim)

    return reduce


def _logical(f: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def reduce(x: Tensor, dims: Any = None, keepdim: bool = False) -> Tensor:
        # Here alone, an empty list of axes reduces none.
        return f(cast(x, dt.bool), axis=() if dims == [] else axes_of(x, dims), keepdims=keepdim)

    return reduce


aten("sum sum.dim_IntList")(_reduction(xp.sum))
aten("prod prod.dim_int")(_reduction(xp.prod))
aten("mean mean.dim")(_reduction(xp.mean))
aten("amax max")(_reduction(xp.max))
aten("amin min")(_reduction(xp.min))
aten("logsumexp")(_reduction(xp.logsumexp))
aten("any any.dim any.dims")(_logical(xp.any))
aten("all all.dim all.dims")(_logical(xp.all))


def _position(f: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, dim, keepdim: f(counted(x), axis=dim if x.ndim else None, keepdims=keepdim)


aten("argmax")(_position(xp.argmax))
aten("argmin")(_position(xp.argmin))


def _picked(x: Tensor, indices: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    """The values at `indices`, which alone get a gradient, and those indices."""
    values = xp.take_along_axis(x, indices, axis=dim)
    return (values, indices) if keepdim else (xp.squeeze(values, dim), xp.squeeze(indices, dim))


@aten("max.dim")
@scalar_as_vector
def max_along(x: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    return _picked(x, xp.argmax(counted(x), axis=dim, keepdims=True), dim, keepdim)


@aten("min.dim")
@scalar_as_vector
def min_along(x: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    return _picked(x, xp.argmin(counted(x), axis=dim, keepdims=True), dim, keepdim)


@aten("var.correction")
def var(x: Tensor, dims: Any, *, correction: float | None = None, keepdim: bool = False) -> Tensor:
    axes, correction = axes_of(x, dims), 1 if correction is None else correction
    count = math.prod(x.shape[axis] for axis in axes)
    if x.dtype in dt.COMPLEX:
        parts = xp.real(x), xp.imag(x)
        return xp.add(*(var(part, dims, correction=correction, keepdim=keepdim) for part in parts))
    if isinstance(count, int) and correction >= count:  # torch divides by zero, and we give NaN.
        return xp.var(x, axis=axes, keepdims=keepdim) / 0
    return xp.var(x, axis=axes, correction=correction, keepdims=keepdim)


@aten("var.dim")
def var_along(x: Tensor, dims: Any, unbiased: bool, keepdim: bool) -> Tensor:
    return var(x, dims, correction=int(unbiased), keepdim=keepdim)


@aten("var_mean.correction")
def var_mean(x: Tensor, dims: Any, **options: Any) -> tuple[Tensor, Tensor]:
    mean = xp.mean(x, axis=axes_of(x, dims), keepdims=options.get("keepdim", False))
    return var(x, dims, **options), mean


@aten("std.correction")
def std(x: Tensor, dims: Any, **options: Any) -> Tensor:
    variance = var(floating(x), dims, **options)
    is_constant = variance == 0  # The slope there is undefined, and torch takes it as 0.
    return xp.where(is_constant, 0, xp.sqrt(xp.where(is_constant, 1, variance)))


@aten("std_mean.correction")
def std_mean(x: Tensor, dims: Any, **options: Any) -> tuple[Tensor, Tensor]:
    return std(x, dims, **options), var_mean(x, dims, **options)[1]


@aten("linalg_vector_norm")
def vector_norm(
    x: Tensor, order: float, dims: Any, keepdim: bool, *, dtype: DType | None = None
) -> Tensor:
    x = cast(x, dtype)
    if order <= 1:  # Where the slope is infinite or undefined, torch takes it as 0.
        x = xp.where((x == 0) | ~xp.isfinite(x), xp.stop_gradient(x), x)
    return linalg.vector_norm(x, axis=axes_of(x, dims), keepdims=keepdim, ord=order)


@aten("cumsum")
@scalar_as_vector
def cumsum(x: Tensor, dim: int, *, dtype: DType | None = None) -> Tensor:
    return xp.cumulative_sum(counted(cast(x, dtype)), axis=dim)


@aten("cumprod")
@scalar_as_vector
def cumprod(x: Tensor, dim: int, *, dtype: DType | None = None) -> Tensor:
    return xp.cumulative_prod(counted(cast(x, dtype)), axis=dim)


@aten("logcumsumexp")
@scalar_as_vector
def logcumsumexp(x: Tensor, dim: int) -> Any:
    return associative_scan(xp.logaddexp, floating(x), axis=dim)


def _running_extreme(pick: Callable[..., Tensor]) -> Callable[..., Any]:
    def running(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
        numbers = xp.stop_gradient(counted(x))
        is_record = (associative_scan(pick, numbers, axis=dim) == numbers) | xp.isnan(numbers)
        steps = xp.reshape(xp.arange(x.shape[dim]), (-1, *[1] * (x.ndim - dim % x.ndim - 1)))
        latest = associative_scan(xp.maximum, xp.where(is_record, steps, 0), axis=dim)
        return _picked(x, latest, dim, True)

    return scalar_as_vector(running)


aten("cummax")(_running_extreme(xp.maximum))
aten("cummin")(_running_extreme(xp.minimum))


@aten("sort sort.stable")
@scalar_as_vector
def sort(
    x: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = None
) -> tuple[Tensor, Tensor]:
    return _picked(x, xp.argsort(counted(x), axis=dim, descending=descending), dim, True)


@aten("topk")
@scalar_as_vector
def topk(x: Tensor, k: int, dim: int, largest: bool, sorted: bool) -> tuple[Tensor, Tensor]:
    values, indices = xp.top_k(counted(x), k, axis=dim, mode="largest" if largest else "smallest")
    return values, indices


@aten("kthvalue")
@scalar_as_vector
def kthvalue(x: Tensor, k: int, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    return _picked(x, xp.argsort(x, axis=dim)[along(x, dim, slice(k - 1, k))], dim, keepdim)


@aten("nanmedian.dim")
@scalar_as_vector
def nanmedian_along(x: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    count = xp.count_nonzero(~xp.isnan(x), axis=dim, keepdims=True)
    middle = xp.maximum(count - 1, 0) // 2
    return _picked(x, xp.take_along_axis(xp.argsort(x, axis=dim), middle, axis=dim), dim, keepdim)


@aten("median.dim")
@scalar_as_vector
def median_along(x: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    has_nan = xp.any(xp.isnan(x), axis=dim, keepdims=True)
    first_nan = xp.argmax(x, axis=dim, keepdims=True)
    return _picked(x, xp.where(has_nan, first_nan, nanmedian_along(x, dim, True)[1]), dim, keepdim)


def _of_all(f: Callable[..., Any]) -> Callable[..., Any]:
    def reduce(x: Tensor) -> Any:
        return xp.asarray(math.nan) if same(x.size, 0) else f(xp.reshape(x, (-1,)), 0, False)[0]

    return reduce


aten("median")(_of_all(median_along))
aten("nanmedian")(_of_all(nanmedian_along))


@aten("mode")
@scalar_as_vector
def mode(x: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    order = xp.argsort(counted(x), axis=dim)
    rows = xp.moveaxis(xp.take_along_axis(x, order, axis=dim), dim, -1)
    steps = xp.arange(x.shape[dim])
    starts = xp.where(rows != xp.roll(rows, 1, axis=-1), steps, 0)
    longest = xp.argmax(steps - associative_scan(xp.maximum, starts, axis=-1), axis=-1)
    last = xp.take_along_axis(order, xp.expand_dims(longest, axis=dim), axis=dim)
    return _picked(x, last, dim, keepdim)


@aten("bincount")
def bincount(x: Tensor, weights: Tensor | None, least: int) -> Tensor:
    size = max(least, int(xp.max(x)) + 1) if x.size else least
    zeros = xp.zeros(size, dtype=dt.int64 if weights is None else floating(weights).dtype)
    return zeros.at[cast(x, dt.int64)].add(1 if weights is None else cast(weights, zeros.dtype))


@aten("histc")
def histc(x: Tensor, bins: int, low: Any, high: Any) -> Tensor:
    x = xp.reshape(floating(xp.stop_gradient(x)), (-1,))
    if low == high and not same(x.size, 0):
        low, high = xp.min(x), xp.max(x)
    margin = cast(low == high, x.dtype)
    low, high = low - margin, high + margin
    positions = xp.clip(cast((x - low) * bins / (high - low), dt.int64), 0, bins - 1)
    return (
        xp.zeros(bins, dtype=dt.int64).at[positions].add(cast((x >= low) & (x <= high), dt.int64))
    )


@aten("_unique2")
def unique(x: Tensor, sorted: bool, with_inverse: bool, with_counts: bool) -> tuple[Tensor, ...]:
    found, nothing = xp.unique_all(x), xp.zeros(0, dtype=dt.int64)
    inverse = found.inverse_indices if with_inverse else nothing
    return found.values, inverse, found.counts if with_counts else nothing
