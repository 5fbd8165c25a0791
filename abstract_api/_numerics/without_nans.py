"""Replacing NaN, and reductions that leave it out. A NaN that is left out gets a gradient of 0."""

from __future__ import annotations

import math
from collections.abc import Callable

from abstract_api._array import namespace as xp
from abstract_api._array.conversion import assignable, widened
from abstract_api._array.define.op import floats_of, fresh, tensor_of
from abstract_api._array.index.gathering import zero_if
from abstract_api._array.math.complex_numbers import from_parts
from abstract_api._array.reduce.statistics import finite_peak, root
from abstract_api._array.tensor import Axes, Operand, Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.dtypes import DType
from abstract_api._numerics.precision import working_floats
from abstract_api.errors import ArgumentError


def nan_to_num(
    x: Operand,
    copy: bool = True,
    nan: Operand = 0.0,
    posinf: Operand | None = None,
    neginf: Operand | None = None,
) -> Tensor:
    """`x` with numbers for NaN and the infinities: by default 0 and the dtype's extremes."""
    if copy is not True:
        raise ArgumentError("nan_to_num: it always gives a new tensor. Pass the number as `nan=`.")
    x = tensor_of(x)
    if x.dtype in dt.COMPLEX:
        return from_parts(
            *(nan_to_num(part, True, nan, posinf, neginf) for part in (x.real, x.imag))
        )
    if x.dtype not in dt.FLOATING:
        return fresh(x)
    largest = xp.finfo(x.dtype).max
    above, below = largest if posinf is None else posinf, -largest if neginf is None else neginf
    y = xp.where(xp.isnan(x), assignable(nan, x), x)
    y = xp.where(x == math.inf, assignable(above, x), y)
    return xp.where(x == -math.inf, assignable(below, x), y)


def _filled(x: Tensor, value: float) -> Tensor:
    return xp.where(xp.isnan(x), value, x) if x.dtype in dt.FLOATING else x


def nansum(
    a: Operand, axis: Axes = None, dtype: DType | None = None, *, keepdims: bool = False
) -> Tensor:
    """`sum` of the elements that are not NaN."""
    return xp.sum(_filled(tensor_of(a), 0), axis=axis, dtype=dtype, keepdims=keepdims)


def nanprod(
    a: Operand, axis: Axes = None, dtype: DType | None = None, *, keepdims: bool = False
) -> Tensor:
    """`prod` of the elements that are not NaN."""
    return xp.prod(_filled(tensor_of(a), 1), axis=axis, dtype=dtype, keepdims=keepdims)


def _mean_of(x: Tensor, counted: Tensor, axis: Axes, keepdims: bool, ddof: float = 0) -> Tensor:
    count = xp.astype(xp.sum(counted, axis=axis, keepdims=keepdims), dt.real_dtype(x.dtype)) - ddof
    total = xp.sum(xp.where(counted, x, 0), axis=axis, keepdims=keepdims)
    return xp.where(count > 0, total / xp.where(count > 0, count, 1), math.nan)


def nanmean(
    a: Operand, axis: Axes = None, dtype: DType | None = None, *, keepdims: bool = False
) -> Tensor:
    """`mean` of the elements that are not NaN. It is NaN if all are."""
    (x,) = floats_of(a if dtype is None else xp.astype(a, dtype))
    return xp.astype(_mean_of(widened(x), ~xp.isnan(x), axis, keepdims), x.dtype, copy=False)


def _spread(a: Operand, axis: Axes, ddof: float, keepdims: bool, rooted: bool) -> Tensor:
    dtype, (x,) = working_floats(a)
    counted = ~xp.isnan(x)
    for _ in range(2):  # The second time takes off the rounding error of the mean.
        x = xp.where(counted, x - _mean_of(x, counted, axis, True), 0)
    # The squares of the deviations may leave the range, although their root does not.
    scale = finite_peak(abs(x), axis) if rooted else xp.ones_like(x.real.sum(axis, keepdims=True))
    x = x / xp.where(scale > 0, scale, 1)
    variance = _mean_of((x * xp.conj(x)).real, counted, axis, keepdims, ddof)
    result = root(variance) * xp.reshape(scale, variance.shape) if rooted else variance
    return xp.astype(result, dt.real_dtype(dtype), copy=False)


def nanvar(a: Operand, axis: Axes = None, *, ddof: float = 0, keepdims: bool = False) -> Tensor:
    """`var` of the elements that are not NaN, with `ddof` as its correction."""
    return _spread(a, axis, ddof, keepdims, rooted=False)


def nanstd(a: Operand, axis: Axes = None, *, ddof: float = 0, keepdims: bool = False) -> Tensor:
    """The square root of `nanvar`."""
    return _spread(a, axis, ddof, keepdims, rooted=True)


def _extreme(
    pick: Callable[..., Tensor], x: Tensor, fill: float, axis: Axes, keepdims: bool
) -> Tensor:
    found = pick(_filled(x, fill), axis=axis, keepdims=keepdims)
    if x.dtype not in dt.FLOATING:
        return found
    return xp.where(xp.all(xp.isnan(x), axis=axis, keepdims=keepdims), math.nan, found)


def _position(name: str, is_extreme: Tensor, axis: int | None, keepdims: bool) -> Tensor:
    first = xp.argmax(xp.astype(is_extreme, dt.uint8), axis=axis, keepdims=keepdims)
    return first + zero_if(xp.any(is_extreme, axis=axis), f"{name}: a slice is all NaN")


def nanmax(a: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """`max` of the elements that are not NaN. It is NaN if all are."""
    return _extreme(xp.max, tensor_of(a), -math.inf, axis, keepdims)


def nanargmax(a: Operand, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The first position of `nanmax`. It raises `IndexingError` if all elements are NaN."""
    x = tensor_of(a)
    return _position("nanargmax", x == nanmax(x, axis, keepdims=True), axis, keepdims)


def nanmin(a: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """`min` of the elements that are not NaN. It is NaN if all are."""
    return _extreme(xp.min, tensor_of(a), math.inf, axis, keepdims)


def nanargmin(a: Operand, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The first position of `nanmin`. It raises `IndexingError` if all elements are NaN."""
    x = tensor_of(a)
    return _position("nanargmin", x == nanmin(x, axis, keepdims=True), axis, keepdims)
