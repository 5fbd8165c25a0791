"""Trigonometry. In float64, onnxruntime has only Sin and Cos."""

from __future__ import annotations

import math

from abstract_api.backend import dtypes as dt
from abstract_graph._onnx.export.expr import Expr
from abstract_graph._onnx.export.rule_table import floating
from abstract_graph._onnx.export.selection import copysign, isinf, negated_where, signbit, where
from abstract_graph._onnx.export.series import odd_series

# Pi as a sum whose first two terms are so short that their small multiples are exact.
_PI_HEAD = math.floor(math.pi * 2**24) / 2**24
_PI_PARTS = _PI_HEAD, math.pi - _PI_HEAD, 1.2246467991473532e-16
# Below this, onnxruntime's Sin and Cos have no correct digit next to their zeros, 0 aside.
_REDUCED_BELOW = 32


def _shifted_sine(x: Expr, shift: float) -> Expr:
    """`sin(x + shift * pi)` for a small `x`, from the sine of an angle within pi / 2 of zero."""
    turns = (x / math.pi + shift).op("Round")
    for part in _PI_PARTS:
        x = x - (turns - shift) * part
    return negated_where(~turns.op("Mod", 2, fmod=1).equals(0), x.op("Sin"))


def _sin(x: Expr) -> Expr:
    a = abs(x)
    return where((a > 1) & (a < _REDUCED_BELOW), _shifted_sine(x, 0), x.op("Sin"))


def _cos(x: Expr) -> Expr:
    a = abs(x)
    return where((a > 1) & (a < _REDUCED_BELOW), _shifted_sine(x, 0.5), x.op("Cos"))


def _atan_of_fraction(t: Expr) -> Expr:
    """For `t` from 0 to 1: the angle of a slope near `t`, plus the small angle between the two."""
    if t.dtype is dt.float32:
        return t.op("Atan")
    steep, gentle = t > 0.72, t < 0.3
    slope = where(steep, 1, where(gentle, t.like(0), 0.5))
    angle = where(steep, math.atan(1), where(gentle, t.like(0), math.atan(0.5)))
    between = (t - slope) / (1 + t * slope)
    return angle + odd_series(between, lambda n: (-1) ** n / (2 * n + 1), 15)


def _atan2(y: Expr, x: Expr) -> Expr:
    a, b = abs(y), abs(x)
    steep = a > b
    ratio = where(steep, b / a, a / b)
    ratio = where(a.equals(0) & b.equals(0), 0, where(isinf(a) & isinf(b), 1, ratio))
    angle = _atan_of_fraction(ratio)
    angle = where(steep, math.pi / 2 - angle, angle)
    return copysign(where(signbit(x), math.pi - angle, angle), y)


def _other_leg(x: Expr) -> Expr:
    return ((1 - x) * (1 + x)).op("Sqrt")


floating("sin", _sin, "Sin")
floating("cos", _cos, "Cos")
floating("tan", lambda x: _sin(x) / _cos(x), "Tan")
floating("asin", lambda x: _atan2(x, _other_leg(x)), "Asin")
floating("acos", lambda x: _atan2(_other_leg(x), x))  # Acos is off by more than 4 ULP.
floating("atan", lambda x: _atan2(x, x.like(1)), "Atan")
floating("atan2", _atan2)
