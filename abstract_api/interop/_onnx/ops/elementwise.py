"""Arithmetic, comparisons and bits, element by element."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from abstract_api._array import namespace as xp
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.dims import Dim, same
from abstract_api.interop._onnx.ops.table import Number, chosen, op, register

_SAME_AS_OURS: dict[str, Callable[..., Tensor]] = {
    "Abs": xp.abs,
    "Acos": xp.acos,
    "Acosh": xp.acosh,
    "Add": xp.add,
    "And": xp.logical_and,
    "Asin": xp.asin,
    "Asinh": xp.asinh,
    "Atan": xp.atan,
    "Atanh": xp.atanh,
    "BitwiseAnd": xp.bitwise_and,
    "BitwiseNot": xp.bitwise_invert,
    "BitwiseOr": xp.bitwise_or,
    "BitwiseXor": xp.bitwise_xor,
    "Ceil": xp.ceil,
    "Cos": xp.cos,
    "Cosh": xp.cosh,
    "Equal": xp.equal,
    "Exp": xp.exp,
    "Expm1": xp.expm1,
    "Floor": xp.floor,
    "Greater": xp.greater,
    "GreaterOrEqual": xp.greater_equal,
    "IsNaN": xp.isnan,
    "Less": xp.less,
    "LessOrEqual": xp.less_equal,
    "Log": xp.log,
    "Log1p": xp.log1p,
    "Mul": xp.multiply,
    "Neg": xp.negative,
    "Not": xp.logical_not,
    "Or": xp.logical_or,
    "Reciprocal": xp.reciprocal,
    "Round": xp.round,
    "Sign": xp.sign,
    "Sin": xp.sin,
    "Sinh": xp.sinh,
    "Sqrt": xp.sqrt,
    "Sub": xp.subtract,
    "Tan": xp.tan,
    "Tanh": xp.tanh,
    "Where": xp.where,
    "Xor": xp.logical_xor,
}
for _name, _function in _SAME_AS_OURS.items():
    register(_name, _function)


@op
def Div(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype not in dt.INTEGRAL:
        return a / b
    # Integers round towards zero, where `//` rounds down.
    return a // b + xp.astype((a % b != 0) & ((a < 0) != (b < 0)), a.dtype)


@op
def Mod(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    if not fmod:
        return a % b
    if a.dtype in dt.INTEGRAL:
        return a - Div(a, b) * b
    return xp.copysign(xp.abs(a) % xp.abs(b), a)


@op
def Pow(x: Tensor, y: Number) -> Tensor:
    if not isinstance(y, Tensor):
        if x.dtype in dt.FLOATING or isinstance(y, int | Dim):
            return x * x if same(y, 2) else x**y
        y = xp.asarray(y, dtype=dt.float64)
    if x.dtype in dt.INTEGRAL and y.dtype in dt.FLOATING:
        y = xp.astype(y, dt.float64)  # float32 cannot hold every int32.
    elif x.dtype in dt.HALF and y.dtype in dt.INTEGRAL:
        y = xp.astype(y, dt.float32)
    elif x.dtype in dt.INTEGRAL and y.dtype is dt.uint64:
        y = xp.astype(y, dt.int64)
    return xp.astype(x**y, x.dtype, copy=False)


@op
def Erf(x: Tensor) -> Tensor:
    return xp.astype(xp.erf(x), x.dtype, copy=False)


@op
def Max(*xs: Tensor) -> Tensor:
    return functools.reduce(xp.maximum, xs)


@op
def Min(*xs: Tensor) -> Tensor:
    return functools.reduce(xp.minimum, xs)


@op
def Sum(*xs: Tensor) -> Tensor:
    return functools.reduce(xp.add, xs)


@op
def Mean(*xs: Tensor) -> Tensor:
    return Sum(*xs) / len(xs)


@op
def Clip(x: Tensor, min: Number = None, max: Number = None) -> Tensor:
    return xp.clip(x, min, max)


@op
def IsInf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    if detect_negative and detect_positive:
        return xp.isinf(x)
    if detect_negative or detect_positive:
        return x == (math.inf if detect_positive else -math.inf)
    return xp.zeros_like(x, dtype=dt.bool)


@op
def BitShift(x: Tensor, y: Tensor, *, direction: str) -> Tensor:
    shifts = {"LEFT": xp.bitwise_left_shift, "RIGHT": xp.bitwise_right_shift}
    return chosen("direction", direction, shifts)(x, y)
