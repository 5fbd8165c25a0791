"""Means, variances and logsumexp. Integers give float32."""

from __future__ import annotations

import functools
import math
from typing import Any

from abstract_api._array import namespace as xp
from abstract_api._array.conversion import widened
from abstract_api._array.define.arguments import checked_axes
from abstract_api._array.define.inference import promoting
from abstract_api._array.define.op import tensor_of
from abstract_api._array.define.rules import linear
from abstract_api._array.reduce.reductions import Axis, count_along, reduction
from abstract_api._array.tensor import Axes, Operand, Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.attributes import FLOAT
from abstract_api._core.default_float import as_floating
from abstract_api._core.promotion import floating_dtype

__all__ = ["logsumexp", "mean", "std", "var"]


def _mean(x: Tensor, *, axis: Axis, keepdims: bool) -> Tensor:
    return xp.sum(x, axis=axis, keepdims=keepdims) / count_along(x, axis)  # type: ignore[no-any-return]


def _mean_gradient(g: Tensor, y: Tensor, x: Tensor, axis: Axis) -> Tensor:
    # The count may be beyond the range of a 16-bit float.
    wide = widened(g)
    return xp.broadcast_to(xp.astype(wide / count_along(x, axis), g.dtype, copy=False), x.shape)


MEAN = reduction("mean", promoting(dt.FLOATING), _mean_gradient, jvp=linear, decomposition=_mean)


def mean(x: Operand, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The arithmetic mean, which is NaN for no elements."""
    return MEAN(x, axis=axis, keepdims=keepdims)


def _spread(x: Tensor, *, axis: Axis, keepdims: bool, correction: float, rooted: bool) -> Tensor:
    """The variance, or its root. Deviations whose squares could leave the range are scaled."""
    centred = x - mean(x, axis=axis, keepdims=True)
    # Centre twice, or the mean's rounding error would give equal elements a variance above zero.
    centred = centred - mean(centred, axis=axis, keepdims=True)
    freedom = xp.asarray(count_along(x, axis), dtype=dt.real_dtype(x.dtype)) - correction
    peak, safe = finite_peak(abs(centred), axis), float(xp.finfo(x.dtype).max) ** 0.25
    scale = xp.where((peak > safe) | ((peak > 0) & (peak < 1 / safe)), peak, 1)
    # A variance is multiplied by the square of the scale, and so is its gradient on the way back.
    scale = scale if rooted else xp.clip(scale, 1, safe)
    parts = [xp.real(centred), xp.imag(centred)] if x.dtype in dt.COMPLEX else [centred]
    first, *rest = (xp.square(part / scale) for part in parts)
    squares = xp.sum(sum(rest, first), axis=axis, keepdims=keepdims)
    variance = squares / xp.where(freedom > 0, freedom, math.nan)
    scale = xp.reshape(scale, variance.shape)
    return root(variance) * scale if rooted else variance * scale * scale


def spread_dtype(x: dt.DType, **_: Any) -> tuple[list[dt.DType], dt.DType]:
    operand = floating_dtype(x)
    return [operand], dt.real_dtype(operand)


def _with_exact_differences(name: str, given: Operand, axis: Axes) -> Tensor:
    """Wide integers less the first along the axes, so that rounding them keeps their spread."""
    x = tensor_of(given)
    if x.dtype not in dt.INTEGRAL or x.dtype.bits <= 16 or x.spec.shape is None:
        return x
    axes = checked_axes(name, axis, x.ndim)
    head = x[tuple(slice(1 if i in axes else None) for i in range(x.ndim))]
    first = xp.sum(head, axis=axes, keepdims=True, dtype=x.dtype)
    gap = xp.astype(xp.maximum(x, first) - xp.minimum(x, first), as_floating(x.dtype))
    gap = xp.where(gap < 0, gap + 2.0**x.dtype.bits, gap)  # A signed difference may have wrapped.
    return xp.where(x < first, -gap, gap)


_CORRECTION = {"correction": FLOAT.optional(0.0)}

VAR = reduction(
    "var", spread_dtype, attrs=_CORRECTION, decomposition=functools.partial(_spread, rooted=False)
)


def var(
    x: Operand, /, *, axis: Axes = None, correction: float = 0.0, keepdims: bool = False
) -> Tensor:
    """The variance: squared deviations over `N - correction`, or NaN if that is not positive."""
    return VAR(
        _with_exact_differences("var", x, axis), axis=axis, keepdims=keepdims, correction=correction
    )


def root(squares: Tensor) -> Tensor:
    """The square root, with a gradient of 0 at 0."""
    zero = squares == 0
    return xp.where(zero, 0, xp.sqrt(xp.where(zero, 1, squares)))


STD = reduction(
    "std", spread_dtype, attrs=_CORRECTION, decomposition=functools.partial(_spread, rooted=True)
)


def std(
    x: Operand, /, *, axis: Axes = None, correction: float = 0.0, keepdims: bool = False
) -> Tensor:
    """The square root of `var`. Where it is 0, so is its gradient."""
    return STD(
        _with_exact_differences("std", x, axis), axis=axis, keepdims=keepdims, correction=correction
    )


def _finite_peak(x: Tensor, **params: Any) -> Tensor:
    if count_along(x, params["axis"]) == 0:
        return xp.sum(x, **params)
    peak = xp.max(x, **params)
    return xp.where(xp.isfinite(peak), peak, 0)


# An op of its own, so that an axis of symbolic size is found empty only at the call.
FINITE_PEAK = reduction(
    "finite_peak", promoting(dt.REAL_FLOATING), differentiable=False, decomposition=_finite_peak
)


def finite_peak(x: Tensor, axis: Axes) -> Tensor:
    """A constant to scale by: the maximum if there is a finite one, or else 0. Axes are kept."""
    return FINITE_PEAK(x, axis=axis, keepdims=True)


def _logsumexp(x: Tensor, **params: Any) -> Tensor:
    peak = finite_peak(x, params["axis"])
    powers = xp.exp(x - peak)
    # The peak's own 1 is kept out of the sum, where it would swallow the small terms.
    ones = xp.astype(powers == 1, x.dtype)
    shifted = xp.log1p(xp.sum(powers - ones, **params) + (xp.sum(ones, **params) - 1))
    return shifted + xp.reshape(peak, shifted.shape)


def _logsumexp_gradient(g: Tensor, y: Tensor, x: Tensor, axis: Axis) -> Tensor:
    """`g` times the softmax of `x`. An infinite result is shared by the elements that equal it."""
    at_infinity = xp.where(x == y, xp.zeros((), dtype=x.dtype, device=x.device), -math.inf)
    powers = xp.exp(xp.where(xp.isinf(y), at_infinity, x - finite_peak(x, axis)))
    return powers * (g / xp.sum(powers, axis=axis, keepdims=True))


LOGSUMEXP = reduction(
    "logsumexp", promoting(dt.REAL_FLOATING), _logsumexp_gradient, decomposition=_logsumexp
)


def logsumexp(x: Operand, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """`log(sum(exp(x)))`, without overflow on the way."""
    return LOGSUMEXP(x, axis=axis, keepdims=keepdims)
