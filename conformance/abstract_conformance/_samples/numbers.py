"""What elementwise ops mean, on single Python numbers: mpmath, and the standard's special cases."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any

import mpmath

from abstract_api.backend import DType
from abstract_conformance._samples.exact import largest, rounded, spacing

mp = mpmath.mp.clone()
mp.prec = 120
_BEYOND_DOUBLES = 2000


def _to_float(value: Any) -> float:
    return float(value) if isinstance(value, mp.mpf) else math.nan


def real_function(name: str, poles: Mapping[float, float] | None = None) -> Callable[[Any], float]:
    """The function of this name. It is NaN outside its domain, and `poles` gives its infinities."""
    precise = (lambda x: mp.log(x, 2)) if name == "log2" else getattr(mp, name)
    saturates = name in ("exp", "expm1", "sinh", "cosh", "tanh", "erf", "erfc")

    def function(x: Any) -> float:
        x = float(x)
        if poles and x in poles:
            return poles[x]
        if x and math.isfinite(x):
            return _to_float(
                precise(max(-_BEYOND_DOUBLES, min(x, _BEYOND_DOUBLES)) if saturates else x)
            )
        try:  # mpmath has no signed zero. At zeros and infinities, C's rules are the standard's.
            return float(getattr(math, name)(x))
        except ValueError:
            return math.nan

    return function


def _sign_of_quotient(a: float, b: float) -> float:
    return math.copysign(1, a) * math.copysign(1, b)


def divide(a: Any, b: Any) -> float:
    a, b = float(a), float(b)
    if b:
        return float(a / b)
    return math.nan if a == 0 or math.isnan(a) else math.inf * _sign_of_quotient(a, b)


def floor_divide(a: Any, b: Any) -> Any:
    if isinstance(a, int):
        return a // b if b else 0
    quotient = divide(a, b)
    if not (a and math.isfinite(b) and math.isfinite(quotient)):
        return quotient
    return float(Fraction(a) // Fraction(b))


def remainder(a: Any, b: Any) -> Any:
    if isinstance(a, int):
        return a % b if b else 0
    return a % b if b and math.isfinite(a) else math.nan


def power(a: Any, b: Any) -> Any:
    if isinstance(a, int):
        return pow(a, b, 2**64) if b >= 0 else a ** (b % 2) if abs(a) == 1 else 0
    odd = math.isfinite(b) and b % 2 == 1
    if a == 0 and b < 0:
        return math.copysign(math.inf, a) if odd else math.inf
    if not (a and b and math.isfinite(a) and math.isfinite(b)):
        return math.pow(a, b)
    if a < 0 and b != int(b):
        return math.nan
    exponent = max(-_BEYOND_DOUBLES, min(b * mp.log(abs(a)), _BEYOND_DOUBLES))
    return math.copysign(float(mp.exp(exponent)), a if odd else 1)


def _of_two(name: str) -> Callable[[Any, Any], float]:
    def function(a: Any, b: Any) -> float:
        ordinary = a and b and math.isfinite(a) and math.isfinite(b)
        return float(getattr(mp if ordinary else math, name)(float(a), float(b)))

    return function


atan2 = _of_two("atan2")
hypot = _of_two("hypot")


def to_whole(f: Callable[[float], int]) -> Callable[[Any], Any]:
    """A rounding function that keeps NaN, infinities and the sign of zero."""

    def whole(x: Any) -> Any:
        if isinstance(x, complex):
            return complex(whole(x.real), whole(x.imag))
        return math.copysign(f(x), x) if isinstance(x, float) and math.isfinite(x) else x

    return whole


def is_nan(x: Any) -> bool:
    return bool(x != x)


def extreme(pick: Callable[..., Any]) -> Callable[..., Any]:
    """`max` or `min`, giving NaN if there is one."""
    return lambda *values: math.nan if any(map(is_nan, values)) else pick(values)


def sign(x: Any) -> Any:
    return x if is_nan(x) else (x > 0) - (x < 0)


def shift_left(a: int, count: int) -> int:
    return a << count if 0 <= count < 64 else 0


def shift_right(a: int, count: int) -> int:
    return a >> (count if 0 <= count < 64 else 64)


def logaddexp(a: Any, b: Any) -> float:
    peak = extreme(max)(float(a), float(b))
    if not math.isfinite(peak):
        return float(peak)
    return float(peak + mp.log1p(mp.exp(max(min(a, b) - peak, -_BEYOND_DOUBLES))))


def nextafter(dtype: DType, a: float, b: float) -> Any:
    if is_nan(a) or is_nan(b) or a == b:
        return a + b if a != b else b
    if math.isinf(a):
        return math.copysign(largest(dtype), a)
    # The spacing on the side of `b`, which halves below a power of two.
    step = spacing(a if (a < b) == (a > 0) else math.nextafter(a, 0), dtype)
    return math.copysign(rounded(a + step if a < b else a - step, dtype), a or b)
