"""Logarithms of probabilities."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from abstract_api._array import namespace as xp
from abstract_api._array.nn.activations import sigmoid
from abstract_api._array.tensor import Operand, Tensor
from abstract_api.special._series import in_wide_floats


def expit(x: Operand, /) -> Tensor:
    """`1 / (1 + exp(-x))`, which is `nn.sigmoid`."""
    return sigmoid(x)


def _logit(p: Tensor) -> Tensor:
    is_central = abs(p - 0.5) < 0.25
    central = 2 * xp.atanh(xp.where(is_central, 2 * p - 1, 0))
    return xp.where(is_central, central, xp.log(p) - xp.log1p(-p))


def logit(p: Operand, /) -> Tensor:
    """`log(p / (1 - p))`, the inverse of `expit`."""
    return in_wide_floats("logit", _logit, p)


def _times_log(log: Callable[[Tensor], Tensor], pole: float, x: Tensor, y: Tensor) -> Tensor:
    is_void = (x == 0) & ((y <= pole) | (y == math.inf))
    return x * log(xp.where(is_void, pole + 1, y))


def xlogy(x: Operand, y: Operand, /) -> Tensor:
    """`x * log(y)`, which is 0 where `x` is, unless `y` is NaN."""
    return in_wide_floats("xlogy", functools.partial(_times_log, xp.log, 0), x, y)


def xlog1py(x: Operand, y: Operand, /) -> Tensor:
    """`x * log1p(y)`, which is 0 where `x` is, unless `y` is NaN."""
    return in_wide_floats("xlog1py", functools.partial(_times_log, xp.log1p, -1), x, y)
