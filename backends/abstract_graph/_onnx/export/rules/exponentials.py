"""Exponentials, logarithms, roots and hyperbolic functions."""

from __future__ import annotations

import functools
import math

from abstract_api import finfo
from abstract_api.backend import dtypes as dt
from abstract_graph._onnx.export.expr import Expr
from abstract_graph._onnx.export.rule_table import NARROW_FLOATS, elementwise, floating, native
from abstract_graph._onnx.export.selection import copysign, isinf, where

exp, log, sqrt = native("Exp"), native("Log"), native("Sqrt")


def _expm1(x: Expr) -> Expr:
    # Kahan's method: the logarithm of the rounded power tells which x it is the exact power of.
    power = exp(x)
    near_zero = where(power.equals(1), x, (power - 1) * x / log(power))
    return where(abs(x) < 1, near_zero, power - 1)


def _log1p(x: Expr) -> Expr:
    total = 1 + x
    lost = where((total > 0) & (total < math.inf), (x - (total - 1)) / total, 0)
    return where(total.equals(1), x, log(total) + lost)


def _logarithm(base: int, x: Expr) -> Expr:
    """The nearest power of the base is split off, so that its logarithm is a whole number."""
    ln = math.log(base)
    most = int(math.log(float(finfo(x.dtype).max) / 2, base))
    whole = (log(x) / ln).op("Round").op("Min", most).op("Max", -most)
    return whole + log(x / x.like(base).op("Pow", whole)) / ln


def _hypot(a: Expr, b: Expr) -> Expr:
    larger = abs(a).op("Max", abs(b))
    limit, step = (2.0**500, 2.0**600) if a.dtype is dt.float64 else (2.0**50, 2.0**90)
    scale = where(larger > limit, 1 / step, where(larger < 1 / limit, a.like(step), 1))
    x, y = a * scale, b * scale
    return where(isinf(a) | isinf(b), math.inf, sqrt(x * x + y * y) / scale)


# These are for float64, in which onnxruntime has only a Tanh that is off by 7 ULP.


def _half_exp(x: Expr) -> Expr:
    """`exp(x) / 2`, which is finite a little beyond where `exp(x)` is."""
    return where(x > 700, exp(x - 700) * (math.exp(700) / 2), exp(x) / 2)


def _sinh(x: Expr) -> Expr:
    a = abs(x)
    grown = _expm1(a)
    return copysign(where(a > 20, _half_exp(a), (grown + grown / (grown + 1)) / 2), x)


def _cosh(x: Expr) -> Expr:
    half = _half_exp(abs(x))
    return half + 0.25 / half


def _tanh(x: Expr) -> Expr:
    a = abs(x)
    grown = _expm1(2 * a)
    return copysign(where(a > 20, 1, where(a > 0.5, 1 - 2 / (grown + 2), grown / (grown + 2))), x)


def _asinh(x: Expr) -> Expr:
    a = abs(x)
    moderate = _log1p(a + a * a / (1 + sqrt(1 + a * a)))
    return copysign(where(a > 2.0**28, log(a) + math.log(2), moderate), x)


def _acosh(x: Expr) -> Expr:
    t = x - 1
    moderate = _log1p(t + sqrt(t) * sqrt(x + 1))
    return where(x > 2.0**28, log(x) + math.log(2), moderate)


def _atanh(x: Expr) -> Expr:
    a = abs(x)
    return copysign(_log1p(2 * a / (1 - a)) / 2, x)


floating("exp", exp)
floating("log", log)
floating("sqrt", sqrt)
floating("expm1", _expm1)
floating("log1p", _log1p)
floating("log2", functools.partial(_logarithm, 2))
floating("log10", functools.partial(_logarithm, 10))
floating("hypot", _hypot)
floating("sinh", _sinh, "Sinh")
floating("cosh", _cosh, "Cosh")
floating("asinh", _asinh, "Asinh")
floating("acosh", _acosh, "Acosh")
floating("atanh", _atanh, "Atanh")
floating("tanh", _tanh)
elementwise({"tanh": native("Tanh")}, NARROW_FLOATS, half=True)
