"""The error function and the normal distribution: their tails and their inverses."""

from __future__ import annotations

import math

from abstract_api._array import namespace as xp
from abstract_api._array.define.elementwise import unary
from abstract_api._array.tensor import Operand, Tensor
from abstract_api._core import dtypes as dt
from abstract_api.special._series import by_precision, in_wide_floats

_ROOT_PI, _ROOT_HALF = math.sqrt(math.pi), math.sqrt(0.5)
_FAR = 4.0
"""From here on, erfcx is a continued fraction."""


def _exp_square(x: Tensor) -> Tensor:
    """`exp(x * x)`. The square of a short head is exact, and so is not magnified by `exp`."""
    x = xp.minimum(abs(x), 30)
    head = xp.floor(x * 128) / 128
    return xp.exp(head * head) * xp.exp((x - head) * (x + head))


def _fraction(x: Tensor) -> Tensor:
    """The `t` for which `erfcx(x)` is `1 / (sqrt(pi) * (x + t))`."""
    t = xp.zeros_like(x)
    for k in range(by_precision(x, 10, 30), 0, -1):
        t = (k / 2) / (x + t)
    return t


def _erfcx(x: Tensor) -> Tensor:
    return xp.where(x < _FAR, _exp_square(x) * xp.erfc(x), (1 / _ROOT_PI) / (x + _fraction(x)))


def _erfcx_derivative(g: Tensor, y: Tensor, x: Tensor) -> Tensor:
    # The usual formula cancels far out.
    far = xp.where(x < _FAR, _FAR, x)
    return (
        g * 2 * xp.where(x < _FAR, xp.where(x < _FAR, x, 0) * y - 1 / _ROOT_PI, -_fraction(far) * y)
    )


ERFCX = unary("erfcx", dt.REAL_FLOATING, _erfcx_derivative, decomposition=_erfcx)


def erfcx(x: Operand, /) -> Tensor:
    """`exp(x * x) * erfc(x)`, which does not underflow."""
    return ERFCX(x)


def _inverse(y: Tensor, rest: Tensor) -> Tensor:
    """The `x >= 0` at which `erf` is `y` and `erfc` is `rest`. The smaller of those is exact."""
    is_central, log_rest = y < 0.5, xp.log(rest)
    # Winitzki's closed form is within 0.4%, and each step of Newton's method squares the error.
    w = -xp.where(is_central, xp.log1p(-y * y), log_rest + xp.log1p(y))
    t = 2 / (math.pi * 0.147) - w / 2
    root = xp.sqrt(t * t + w / 0.147)
    x = xp.sqrt(xp.where(t > 0, w / 0.147 / (root + t), root - t))
    for _ in range(by_precision(y, 2, 3)):
        scaled = ERFCX(x)
        central, tail = (
            (y - xp.erf(x)) * xp.exp(x * x),
            (xp.log(scaled) - x * x - log_rest) * scaled,
        )
        x = x + xp.where(is_central, central, tail) * (_ROOT_PI / 2)
    return xp.where(rest == 0, math.inf, x)


ERFINV = unary(
    "erfinv",
    dt.REAL_FLOATING,
    lambda g, y, x: g * xp.exp(y * y) * (_ROOT_PI / 2),
    decomposition=lambda y: xp.copysign(_inverse(abs(y), 1 - abs(y)), y),
)


def erfinv(y: Operand, /) -> Tensor:
    """The inverse of `erf`."""
    return ERFINV(y)


def _ndtri(p: Tensor) -> Tensor:
    return xp.copysign(_inverse(abs(2 * p - 1), 2 * xp.minimum(p, 1 - p)), p - 0.5) * math.sqrt(2)


NDTRI = unary(
    "ndtri",
    dt.REAL_FLOATING,
    lambda g, y, p: g * xp.exp(y * y / 2) * math.sqrt(math.tau),
    decomposition=_ndtri,
)


def ndtri(p: Operand, /) -> Tensor:
    """The inverse of `ndtr`: the quantiles of the standard normal distribution."""
    return NDTRI(p)


def _ndtr(x: Tensor) -> Tensor:
    return xp.erfc(x * -_ROOT_HALF) / 2


def ndtr(x: Operand, /) -> Tensor:
    """The probability that a standard normal number is below `x`."""
    return in_wide_floats("ndtr", _ndtr, x)


def _log_ndtr(x: Tensor) -> Tensor:
    left, right = xp.where(x < 0, x, 0), xp.where(x < 0, 0, x)
    tail = xp.log(ERFCX(left * -_ROOT_HALF) / 2) - left / 2 * left
    return xp.where(x < 0, tail, xp.log1p(-_ndtr(-right)))


def log_ndtr(x: Operand, /) -> Tensor:
    """`log(ndtr(x))`, accurate in both tails."""
    return in_wide_floats("log_ndtr", _log_ndtr, x)
