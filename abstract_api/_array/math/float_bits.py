"""Ops on the bits of floats: their sign, and their neighbours."""

from __future__ import annotations

from abstract_api._array import namespace as xp
from abstract_api._array.conversion import BITCAST
from abstract_api._array.define.elementwise import binary, unary
from abstract_api._array.define.op import apply1, apply2
from abstract_api._array.tensor import Operand, Tensor
from abstract_api._core import dtypes as dt

__all__ = ["copysign", "nextafter", "signbit"]


def bits_of(x: Tensor) -> Tensor:
    """The bits of each float, as a signed integer."""
    return BITCAST(x, dtype=dt.integer_dtype(x.dtype.bits, signed=True))


SIGNBIT = unary(
    "signbit",
    dt.REAL_FLOATING,
    result=dt.bool,
    decomposition=lambda x: bits_of(x) < 0,
    widens=False,
)


def signbit(x: Operand, /) -> Tensor:
    """Whether the sign bit is set, as it is for -0.0."""
    return apply1(SIGNBIT, x)


def _copysign(a: Tensor, b: Tensor) -> Tensor:
    sign, magnitude = dt.integer_range(bits_of(a).dtype)
    return BITCAST(bits_of(a) & magnitude | bits_of(b) & sign, dtype=a.dtype)


COPYSIGN = binary(
    "copysign",
    dt.REAL_FLOATING,
    lambda g, y, a, b: g * xp.sign(a) * xp.sign(y),
    None,
    decomposition=_copysign,
    widens=False,
)


def copysign(x1: Operand, x2: Operand, /) -> Tensor:
    """The magnitude of `x1` with the sign of `x2`."""
    return apply2(COPYSIGN, x1, x2)


def _nextafter(a: Tensor, b: Tensor) -> Tensor:
    # Floats of one sign are ordered as their bits are.
    start = xp.where(a == 0, copysign(a, b), a)
    outwards = (a == 0) | ((a < b) == (a > 0))
    moved = BITCAST(xp.where(outwards, bits_of(start) + 1, bits_of(start) - 1), dtype=a.dtype)
    return xp.where(xp.isnan(a) | xp.isnan(b), a + b, xp.where(a == b, b, moved))


NEXTAFTER = binary(
    "nextafter",
    dt.REAL_FLOATING,
    lambda g, y, a, b: g,
    None,
    decomposition=_nextafter,
    widens=False,
)


def nextafter(x1: Operand, x2: Operand, /) -> Tensor:
    """The float next to `x1` in the direction of `x2`."""
    return apply2(NEXTAFTER, x1, x2)
