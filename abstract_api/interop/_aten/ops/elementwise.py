"""Arithmetic, comparisons, logic and special functions."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from abstract_api import special
from abstract_api._array import namespace as xp
from abstract_api._array.math.complex_numbers import from_parts
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api.interop._aten.ops.operands import (
    arithmetic,
    cast,
    common_dtype,
    counted,
    floating,
    promoted,
)
from abstract_api.interop._aten.ops.table import aten


def _of_floats(f: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def function(*operands: Any, out: Any = None) -> Tensor:
        dtype = common_dtype(*operands, 1.0)
        return f(*(cast(x, dtype) for x in operands))

    return function


def _of_promoted(f: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *operands: f(*promoted(*operands))


def _of_numbers(f: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *operands: f(
        *(counted(x) if isinstance(x, Tensor) else x for x in promoted(*operands))
    )


def _of_bools(f: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *operands: f(*(cast(x, dt.bool) for x in operands))


def _rounding(f: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda x: f(x) if x.dtype in dt.FLOATING else x


for _name in (
    *("acos", "acosh", "asin", "asinh", "atan", "atanh", "cos", "cosh", "erf", "erfc", "exp"),
    *("expm1", "log", "log10", "log1p", "log2", "reciprocal", "rsqrt", "sin", "sinh", "sqrt"),
    *("tan", "tanh", "hypot", "logaddexp", "nextafter"),
):
    aten(_name)(_of_floats(getattr(xp, _name)))

_function: Any
for _name, _function in {
    "atan2 atan2.out": xp.atan2,
    "copysign.Tensor copysign.Scalar": xp.copysign,
    "digamma": special.digamma,
    "erfinv": special.erfinv,
    "exp2": lambda x: 2.0**x,
    "i0 special_modified_bessel_i0": lambda x: special.i0e(x) * xp.exp(abs(x)),
    "igamma": special.gammainc,
    "igammac": special.gammaincc,
    "ldexp.Tensor": lambda x, exponent: x * 2.0**exponent,
    "lgamma": special.gammaln,
    "special_erfcx": special.erfcx,
    "special_i0e": special.i0e,
    "special_i1 special_modified_bessel_i1": lambda x: special.i1e(x) * xp.exp(abs(x)),
    "special_i1e": special.i1e,
    "special_log_ndtr": special.log_ndtr,
    "special_ndtr": special.ndtr,
    "special_ndtri": special.ndtri,
}.items():
    aten(_name)(_of_floats(_function))

for _name, _function in {
    "eq.Tensor eq.Scalar": xp.equal,
    "ne.Tensor ne.Scalar": xp.not_equal,
    "bitwise_and.Tensor bitwise_and.Scalar bitwise_and.Scalar_Tensor": xp.bitwise_and,
    "bitwise_or.Tensor bitwise_or.Scalar bitwise_or.Scalar_Tensor": xp.bitwise_or,
    "bitwise_xor.Tensor bitwise_xor.Scalar bitwise_xor.Scalar_Tensor": xp.bitwise_xor,
    "bitwise_not": xp.bitwise_invert,
    "bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar": xp.bitwise_left_shift,
    "bitwise_left_shift.Scalar_Tensor __lshift__.Tensor __lshift__.Scalar": xp.bitwise_left_shift,
    "bitwise_right_shift.Tensor bitwise_right_shift.Tensor_Scalar": xp.bitwise_right_shift,
    "bitwise_right_shift.Scalar_Tensor __rshift__.Tensor __rshift__.Scalar": xp.bitwise_right_shift,
}.items():
    aten(_name)(_of_promoted(_function))

for _name, _function in {
    "abs": xp.abs,
    "neg": xp.negative,
    "ge.Tensor ge.Scalar": xp.greater_equal,
    "gt.Tensor gt.Scalar": xp.greater,
    "le.Tensor le.Scalar": xp.less_equal,
    "lt.Tensor lt.Scalar": xp.less,
    "isinf": xp.isinf,
    "isnan": xp.isnan,
    "isfinite": xp.isfinite,
    "maximum": xp.maximum,
    "minimum": xp.minimum,
    "remainder.Tensor remainder.Scalar remainder.Scalar_Tensor": xp.remainder,
}.items():
    aten(_name)(_of_numbers(_function))

for _name in ("logical_and", "logical_not", "logical_or", "logical_xor"):
    aten(_name)(_of_bools(getattr(xp, _name)))

for _name in ("ceil", "floor", "round", "trunc"):
    aten(_name)(_rounding(getattr(xp, _name)))

aten("_conj _conj_physical conj_physical")(lambda x: xp.conj(counted(x)))


def _is_one(number: Any) -> bool:
    return isinstance(number, int | float) and number == 1


def scaled(x: Any, factor: Any) -> Any:
    """`x * factor` in the dtype of `x`, with no work for a factor of 1."""
    if _is_one(factor):
        return x
    return x * cast(factor, x.dtype) if isinstance(x, Tensor) else x * factor


@aten("add.Tensor add.Scalar")
def add(x: Any, y: Any, alpha: Any = 1) -> Tensor:
    x, y = arithmetic(x, y)
    return xp.add(x, scaled(y, alpha))


@aten("sub.Tensor sub.Scalar")
def sub(x: Any, y: Any, alpha: Any = 1) -> Tensor:
    x, y = arithmetic(x, y)
    return xp.subtract(x, scaled(y, alpha))


@aten("mul.Tensor mul.Scalar")
def mul(x: Any, y: Any) -> Tensor:
    return xp.multiply(*arithmetic(x, y))


@aten("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode")
def div(x: Any, y: Any, *, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode is None:
        return xp.divide(*arithmetic(x, y, 1.0)[:2])
    x, y = (cast(operand, common_dtype(x, y)) for operand in (x, y))
    if x.dtype not in dt.FLOATING:
        return xp.floor_divide(x - fmod(x, y) if rounding_mode == "trunc" else x, y)
    if rounding_mode == "trunc":
        return xp.trunc(x / y)
    # With an infinity, torch follows Python and we follow `/`.
    quotient = xp.where(xp.isinf(y) & (xp.sign(x) == -xp.sign(y)), -1, xp.floor_divide(x, y))
    return xp.where(xp.isinf(x) & (y != 0), math.nan, quotient)


@aten("fmod.Tensor fmod.Scalar")
def fmod(x: Any, y: Any) -> Tensor:
    x, y = (cast(operand, common_dtype(x, y)) for operand in (x, y))
    if x.dtype in dt.FLOATING:
        sign = xp.where(xp.signbit(x), -1, xp.ones_like(x))
        return sign * xp.remainder(sign * x, abs(y))
    rest = xp.remainder(x, y)
    return xp.where((rest != 0) & ((x < 0) != (y < 0)), rest - y, rest)


@aten("pow.Tensor_Tensor pow.Tensor_Scalar pow.Scalar")
def power(x: Any, y: Any) -> Tensor:
    x, y = (counted(a) if isinstance(a, Tensor) else a for a in arithmetic(x, y))
    if type(y) is float and abs(y) == 0.5:  # As torch does, which shows at -inf.
        return xp.sqrt(x) if y > 0 else xp.rsqrt(x)
    return xp.pow(x, y)


@aten("round.decimals")
def round_decimals(x: Tensor, *, decimals: int) -> Tensor:
    x, scale = floating(x), 10.0 ** abs(decimals)
    return xp.round(x * scale) / scale if decimals >= 0 else xp.round(x / scale) * scale


@aten("sign")
def sign(x: Tensor) -> Tensor:
    return xp.where(xp.isnan(x), 0, xp.sign(x)) if x.dtype in dt.FLOATING else xp.sign(counted(x))


@aten("signbit")
def signbit(x: Tensor) -> Tensor:
    return xp.signbit(x) if x.dtype in dt.FLOATING else counted(x) < 0


@aten("clamp clamp.Tensor")
def clamp(x: Tensor, low: Any, high: Any) -> Tensor:
    x, low, high = (counted(a) if isinstance(a, Tensor) else a for a in promoted(x, low, high))
    if isinstance(low, Tensor) or isinstance(high, Tensor) or (low or 0) > (high or 0):
        # Limits may cross, and then the upper one wins.
        x = x if low is None else xp.clip(x, low, None)
        return x if high is None else xp.clip(x, None, high)
    return xp.clip(x, low, high)


@aten("where.self")
def where(condition: Tensor, x: Any, y: Any) -> Tensor:
    return xp.where(cast(condition, dt.bool), *promoted(x, y))


@aten("masked_fill.Scalar masked_fill.Tensor")
def masked_fill(x: Tensor, mask: Tensor, value: Any) -> Tensor:
    return xp.where(mask, cast(value, x.dtype), x)


@aten("fmax")
def fmax(x: Tensor, y: Tensor) -> Tensor:
    x, y = map(counted, promoted(x, y))
    return xp.where((x >= y) | xp.isnan(y), x, y)


@aten("fmin")
def fmin(x: Tensor, y: Tensor) -> Tensor:
    x, y = map(counted, promoted(x, y))
    return xp.where((x <= y) | xp.isnan(y), x, y)


@aten("polygamma")
def polygamma(n: int, x: Tensor) -> Tensor:
    return special.polygamma(n, floating(x))


@aten("complex")
def make_complex(real: Tensor, imag: Tensor) -> Tensor:
    return from_parts(floating(real), floating(imag))


@aten("polar")
def polar(length: Tensor, angle: Tensor) -> Tensor:
    return make_complex(length * xp.cos(angle), length * xp.sin(angle))


@aten("view_as_complex")
def view_as_complex(x: Tensor) -> Tensor:
    return make_complex(x[..., 0], x[..., 1])


@aten("view_as_real")
def view_as_real(x: Tensor) -> Tensor:
    return xp.stack([xp.real(x), xp.imag(x)], axis=-1)


@aten("angle")
def angle(x: Tensor) -> Tensor:
    if x.dtype in dt.COMPLEX:
        return xp.atan2(xp.imag(x), xp.real(x))
    x = floating(x)
    return xp.where(xp.isnan(x), x, cast(x < 0, x.dtype) * math.pi)


@aten("sinc")
def sinc(x: Tensor) -> Tensor:
    angle = math.pi * floating(x)
    safe = xp.where(angle == 0, 1, angle)
    # The series has the derivatives at 0, where the quotient's would be NaN.
    near = xp.where(angle == 0, angle, 0)
    return xp.where(angle == 0, 1 - near * near / 6, xp.sin(safe) / safe)
