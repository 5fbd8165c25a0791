"""Changes of element type, with the rounding of the types that are narrower than ours."""

from __future__ import annotations

import math

import ml_dtypes

from abstract_api._array import namespace as xp
from abstract_api._array.conversion import BITCAST
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api.errors import UnsupportedError
from abstract_api.interop._onnx.element_types import NAMES, NARROW, dtype_of
from abstract_api.interop._onnx.ops.table import chosen, op


@op
def Cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    name = NAMES.get(to, "")
    if name not in NARROW:
        return xp.astype(x, dtype_of(to), copy=False)
    bits, holder = NARROW[name]
    if holder in dt.INTEGRAL:
        lowest = integer_range(name)[0]
        return xp.astype((xp.astype(x, dt.int64) - lowest) % 2**bits + lowest, holder)
    x = x if x.dtype is dt.float64 else xp.astype(x, dt.float32)
    if name == "float8_e8m0fnu":
        return _as_power_of_two(xp.astype(x, holder), saturate, round_mode)
    return xp.astype(_as_small_float(x, name, saturate), holder)


@op
def CastLike(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return xp.astype(x, like.dtype, copy=False)


@op
def BitCast(x: Tensor, *, to: int) -> Tensor:
    dtype = dtype_of(to)
    if x.dtype in dt.COMPLEX or dtype in dt.COMPLEX:
        raise UnsupportedError("BitCast cannot take or give complex numbers")
    x = xp.astype(x, dt.uint8) if x.dtype is dt.bool else x
    return BITCAST(x, dtype=dt.uint8) != 0 if dtype is dt.bool else BITCAST(x, dtype=dtype)


def integer_range(name: str) -> tuple[int, int]:
    """The least and the greatest value of an integer type of any width."""
    bits = int(name.lstrip("uint"))
    lowest = 0 if name.startswith("u") else -(2 ** (bits - 1))
    return lowest, lowest + 2**bits - 1


def _power_below(x: Tensor) -> Tensor:
    """The greatest power of two that `abs(x)` reaches, which is `x` without its fraction bits."""
    bits = BITCAST(xp.astype(xp.stop_gradient(x), dt.float32), dtype=dt.int32)
    return xp.astype(BITCAST(bits & 0x7F800000, dtype=dt.float32), x.dtype)


def _as_small_float(x: Tensor, name: str, saturate: int) -> Tensor:
    info = ml_dtypes.finfo(getattr(ml_dtypes, name))  # type: ignore[no-untyped-call]
    largest, smallest = float(info.max), float(info.smallest_normal)
    step = xp.clip(_power_below(x), smallest, 2.0**info.maxexp) * float(info.eps)
    y = xp.round(x / step) * step
    if name.endswith("uz"):
        y = xp.where(y == 0, 0, y)
    if NARROW[name].bits < 8:  # These have neither infinity nor NaN.
        return xp.where(xp.isnan(y), 0, xp.clip(y, -largest, largest))
    if saturate:
        return xp.clip(y, -largest, largest)
    return xp.where(xp.abs(y) > largest, y * math.inf if name == "float8_e5m2" else math.nan, y)


def _as_power_of_two(x: Tensor, saturate: int, round_mode: str) -> Tensor:
    x, least, most = xp.abs(x), 2.0**-127, 2.0**127
    below = xp.clip(_power_below(x), least, most)
    rounds_up = {"up": x > below, "down": x < 0, "nearest": x >= 1.5 * below}
    y = xp.where(chosen("round_mode", round_mode, rounds_up), 2 * below, below)
    is_lost = xp.isnan(x) if saturate else xp.isnan(x) | (y > most) | (x < least)
    return xp.where(is_lost, math.nan, xp.clip(y, max=most))
