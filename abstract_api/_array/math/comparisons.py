"""Comparing numbers, classifying them, and choosing between them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from abstract_api._array import namespace as xp
from abstract_api._array.define.elementwise import binary, elementwise, unary
from abstract_api._array.define.op import (
    Op,
    apply1,
    apply2,
    as_tensors,
    common_dtype,
    device_of,
    scalar_handle,
    wrap,
)
from abstract_api._array.tensor import Operand, Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.dtypes import ALL_DTYPES, ORDERED, DType
from abstract_api._core.promotion import promote
from abstract_api.errors import DTypeError

__all__ = [
    "equal",
    "greater",
    "greater_equal",
    "isfinite",
    "isinf",
    "isnan",
    "less",
    "less_equal",
    "not_equal",
    "where",
]


def _comparable(value: Any, other: Any) -> Any:
    """`value`, or an infinity for an integer beyond the dtype of `other`: they compare alike."""
    if isinstance(value, (int, np.integer)) and isinstance(other, Tensor):
        dtype = dt.int64 if other.dtype is dt.bool else other.dtype
        if dtype in dt.INTEGRAL:
            low, high = dt.integer_range(dtype)
            return -math.inf if int(value) < low else math.inf if int(value) > high else value
    return value


def _compare(op: Op, x1: Operand, x2: Operand) -> Tensor:
    if type(x1) is Tensor and (type(x2) is Tensor or type(x2) is float):
        return apply2(op, x1, x2)
    return apply2(op, _comparable(x1, x2), _comparable(x2, x1))


EQUAL = binary("equal", ALL_DTYPES, result=dt.bool)


def equal(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 == x2`."""
    return _compare(EQUAL, x1, x2)


NOT_EQUAL = binary("not_equal", ALL_DTYPES, result=dt.bool, decomposition=lambda a, b: ~(a == b))


def not_equal(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 != x2`."""
    return _compare(NOT_EQUAL, x1, x2)


LESS = binary("less", ORDERED, result=dt.bool)


def less(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 < x2`."""
    return _compare(LESS, x1, x2)


LESS_EQUAL = binary("less_equal", ORDERED, result=dt.bool)


def less_equal(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 <= x2`."""
    return _compare(LESS_EQUAL, x1, x2)


GREATER = binary("greater", ORDERED, result=dt.bool, decomposition=lambda a, b: b < a)


def greater(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 > x2`."""
    return _compare(GREATER, x1, x2)


GREATER_EQUAL = binary("greater_equal", ORDERED, result=dt.bool, decomposition=lambda a, b: b <= a)


def greater_equal(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 >= x2`."""
    return _compare(GREATER_EQUAL, x1, x2)


ISNAN = unary("isnan", ALL_DTYPES, result=dt.bool, decomposition=lambda x: x != x)


def isnan(x: Operand, /) -> Tensor:
    """Whether each element is NaN."""
    return apply1(ISNAN, x)


def _isinf(x: Tensor) -> Tensor:
    if x.dtype in dt.COMPLEX:
        return isinf(xp.real(x)) | isinf(xp.imag(x))
    return abs(x) == math.inf if x.dtype in dt.FLOATING else xp.zeros_like(x, dtype=dt.bool)


ISINF = unary("isinf", ALL_DTYPES, result=dt.bool, decomposition=_isinf)


def isinf(x: Operand, /) -> Tensor:
    """Whether each element is infinite."""
    return apply1(ISINF, x)


ISFINITE = unary(
    "isfinite", ALL_DTYPES, result=dt.bool, decomposition=lambda x: ~(isnan(x) | isinf(x))
)


def isfinite(x: Operand, /) -> Tensor:
    """Whether each element is neither infinite nor NaN."""
    return apply1(ISFINITE, x)


def _where_dtype(condition: DType, a: DType, b: DType) -> tuple[Sequence[DType], DType]:
    if condition is not dt.bool:
        raise DTypeError(f"the condition must be bool, not {condition}; compare it with 0")
    common = promote(a, b)
    return (condition, common, common), common


WHERE = elementwise(
    "where",
    "condition x1 x2",
    _where_dtype,
    None,
    lambda g, y, c, a, b: where(c, g, 0),
    lambda g, y, c, a, b: where(c, 0, g),
    typed_by=1,
    linear=True,
)


def where(condition: Operand, x1: Operand, x2: Operand, /) -> Tensor:
    """`x1` where `condition` holds, and `x2` elsewhere."""
    if type(condition) is Tensor:
        if type(x1) is Tensor and type(x2) is Tensor:
            return WHERE(condition, x1, x2)
        device = condition.device
    else:
        device = device_of((x1, x2))
        condition = xp.asarray(condition, device=device)
    choices = as_tensors((x1, x2), device)
    dtype = common_dtype(choices)
    a, b = (x if isinstance(x, Tensor) else wrap(scalar_handle(x, dtype, device)) for x in choices)
    return WHERE(condition, a, b)
