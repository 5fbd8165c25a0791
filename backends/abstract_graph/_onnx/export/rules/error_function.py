"""The error function and its complement. ONNX has only `erf`, and runtimes float32."""

from __future__ import annotations

import math

from abstract_api.backend import dtypes as dt
from abstract_graph._onnx.export.expr import Expr
from abstract_graph._onnx.export.rule_table import floating
from abstract_graph._onnx.export.selection import copysign, where
from abstract_graph._onnx.export.series import odd_series

_SERIES_BELOW = 0.75
_STEP = 0.5  # The trapezoidal rule is then off by exp(-(pi / step) ** 2), or 7e-18.


def _series(x: Expr) -> Expr:
    """`erf(x)` by its Maclaurin series."""
    total = odd_series(x, lambda n: (-1) ** n / (math.factorial(n) * (2 * n + 1)), 15)
    return total * (2 / math.sqrt(math.pi))


def _tail(x: Expr) -> Expr:
    """`erfc(x)` for positive `x`, by the trapezoidal rule with a term for the integrand's pole.

    The integral is `x / pi * exp(-x * x)` times that of `exp(-t * t) / (t * t + x * x)` over all t.
    """
    reach, grid = (30, 2**20) if x.dtype is dt.float64 else (11, 2**8)
    x = where(x > reach, reach, x)
    square = x * x
    nodes = [(k * _STEP) ** 2 for k in range(13, 0, -1)]
    terms = [math.exp(-node) / (square + node) for node in nodes]
    total = sum(terms[1:], terms[0]) + 0.5 / square
    # The square of `head` is exact. The exponential would magnify the rounding of x * x.
    head = (x * grid).op("Round") / grid
    scaled = total * x * (2 * _STEP / math.pi) * ((head - x) * (head + x)).op("Exp")
    pole = where(x < math.pi / _STEP, 2 / (1 - (x * (2 * math.pi / _STEP)).op("Exp")), 0)
    return scaled * (-head * head).op("Exp") + pole


def _erf(x: Expr) -> Expr:
    a = abs(x)
    return copysign(where(a < _SERIES_BELOW, _series(a), 1 - _tail(a)), x)


def _erfc(x: Expr) -> Expr:
    a = abs(x)
    tail = _tail(a)
    erf = _series(x) if x.dtype is dt.float64 else x.op("Erf")
    return where(a < _SERIES_BELOW, 1 - erf, where(x < 0, 2 - tail, tail))


floating("erf", _erf, "Erf")
floating("erfc", _erfc)
