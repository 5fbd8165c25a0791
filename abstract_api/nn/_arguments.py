"""Checks for the arguments of layers and losses."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import Any, TypeVar

from abstract_api._array import namespace as xp
from abstract_api._array.define.arguments import checked_int, sizes_agree
from abstract_api._array.define.op import tensor_of
from abstract_api._array.index.gathering import CHECKED_INDEX
from abstract_api._array.tensor import Operand, Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.default_float import or_default
from abstract_api._core.dims import Size, bounds
from abstract_api._core.dtypes import DType
from abstract_api.errors import ArgumentError, DTypeError, IndexingError, ShapeError, TracingError

_T = TypeVar("_T")


def checked_size(name: str, argument: str, value: object) -> Any:
    """An argument of `name` that must be a positive int."""
    size = checked_int(name, argument, value)
    if bounds(size)[1] < 1:
        raise ArgumentError(f"{name}: `{argument}` must be at least 1, not {size}")
    return size


def checked_fraction(name: str, argument: str, value: object) -> float:
    """An argument of `name` that must be a number from 0 to 1."""
    if not isinstance(value, numbers.Real) or not 0 <= float(value) <= 1:
        raise ArgumentError(f"{name}: `{argument}` must be a number from 0 to 1, not {value!r:.80}")
    return float(value)


def with_features(name: str, x: Operand, weight: Tensor, ndim: int = 1) -> Tensor:
    """The input of a layer that multiplies it by `weight`. It has at least `ndim` axes."""
    x, size = tensor_of(x, weight), weight.shape[-1]
    if x.ndim < ndim or not sizes_agree(x, x.shape[-1:], [size]):
        wanted = f"(..., {'length, ' * (ndim - 1)}{size})"
        raise ShapeError(f"{name}: takes an input of shape {wanted}, not a {x.spec}")
    return x


def look_up(
    name: str, noun: str, indices: Tensor, count: Size, take: Callable[[Tensor], Tensor]
) -> Tensor:
    """`take(indices)` along an axis of `count`, where a negative index raises too."""
    return within_range(name, noun, indices, count, lambda i: take(CHECKED_INDEX(i, size=count)))


def within_range(
    name: str, noun: str, indices: Tensor, count: Size, take: Callable[[Tensor], _T]
) -> _T:
    """`take(indices)` as int64. Its error for one that is not from 0 to `count - 1` is reworded."""
    if indices.dtype not in dt.INTEGRAL:
        raise DTypeError(f"{name}: each {noun} must be an integer, not {indices.dtype}")
    indices = xp.astype(indices, dt.int64, copy=False)
    try:
        return take(indices)
    except IndexingError:
        try:
            culprit = f"the {noun} {indices[(indices < 0) | (indices >= count)].tolist()[0]}"
        except TracingError:
            culprit = f"a {noun}"
        raise IndexingError(
            f"{name}: {culprit} is out of range. It must be from 0 to {count - 1}."
        ) from None


def parameter_dtype(name: str, dtype: DType | None) -> DType:
    """The `dtype=` of a layer."""
    if (dtype := or_default(dtype)) not in dt.REAL_FLOATING:
        raise DTypeError(f"{name}: `dtype` must be a real float, not {dtype}")
    return dtype
