"""The rules for dtypes, shapes and attributes that many ops share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from abstract_api._core import dtypes as dt
from abstract_api._core.dtypes import DType, DTypes
from abstract_api._core.promotion import floating_dtype, promote
from abstract_api._core.shapes import Shape, normalize_axis, unify
from abstract_api._core.specs import TensorSpec
from abstract_api.errors import DTypeError, ShapeError

_DESCRIPTIONS = {
    dt.BOOLEAN: "bool",
    dt.INTEGRAL: "integer",
    dt.BOOLEAN | dt.INTEGRAL: "integer or bool",
    dt.REAL: "real numeric",
    dt.ORDERED: "real",
    dt.REAL_FLOATING: "real",
    dt.NUMERIC: "numeric",
}

DTypeRule = Callable[..., tuple[Sequence[DType], Any]]


def check_dtype(dtype: DType, accepted: DTypes) -> DType:
    """`dtype`, which must be one of `accepted`."""
    if dtype not in accepted:
        wanted = _DESCRIPTIONS.get(accepted) or " or ".join(map(str, dt.in_order(accepted)))
        raise DTypeError(f"takes {wanted} tensors, not {dtype}")
    return dtype


def promoting(accepted: DTypes = dt.ALL_DTYPES, result: DType | None = None) -> DTypeRule:
    """The rule that casts all inputs to their common dtype, which is the result's unless given.

    An op that accepts only floats takes integers and bools as float32.
    """
    floats_only = accepted <= dt.FLOATING

    def rule(*dtypes: DType, **attrs: Any) -> tuple[Sequence[DType], DType]:
        common = promote(*dtypes)
        if floats_only:
            common = floating_dtype(common)
        return [check_dtype(common, accepted)] * len(dtypes), result or common

    return rule


def promoting_each(accepted: DTypes, count: int) -> DTypeRule:
    """`promoting`, for an op with `count` outputs."""
    single = promoting(accepted)

    def rule(*dtypes: DType, **attrs: Any) -> tuple[Sequence[DType], list[DType]]:
        operands, result = single(*dtypes)
        return operands, [result] * count

    return rule


def same_shape(a: TensorSpec, b: TensorSpec, **_: Any) -> Shape:
    """The shape rule of an op whose two inputs do not broadcast."""
    if len(a.shape) != len(b.shape) or None in map(unify, a.shape, b.shape):
        raise ShapeError(f"{a} and {b} differ in shape")
    return tuple(b.shape)


def axis_params(x: TensorSpec, *others: TensorSpec, axis: int, **_: Any) -> dict[str, Any]:
    """The `normalize` rule of an op that works along one axis."""
    return {"axis": normalize_axis(axis, len(x.shape))}
