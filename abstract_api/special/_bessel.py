"""The modified Bessel functions of orders 0 and 1, scaled by `exp(-abs(x))`."""

from __future__ import annotations

import itertools
import math
import operator

from abstract_api._array import namespace as xp
from abstract_api._array.define.elementwise import unary
from abstract_api._array.define.op import Op
from abstract_api._array.tensor import Operand, Tensor
from abstract_api._core import dtypes as dt
from abstract_api.special._series import by_precision, polynomial


def _by_range(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Whether the power series serves, the argument for it, and that for the asymptotic one."""
    edge = by_precision(x, 9, 19)
    is_small = abs(x) < edge
    return is_small, xp.where(is_small, x, 0), xp.where(is_small, edge, abs(x))


def _series(order: int, x: Tensor) -> Tensor:
    """The scaled function, over `(x / 2) ** order`."""
    quarter, total = x * x / 4, xp.ones_like(x)
    for k in range(by_precision(x, 17, 36), 0, -1):
        total = 1 + total * quarter / (k * (k + order))
    return total * xp.exp(-abs(x))


def _asymptotic(order: int, x: Tensor, slope: bool = False) -> Tensor:
    """The scaled function or its `slope`, for a large positive `x`."""
    ratios = (
        ((2 * k - 1) ** 2 - 4 * order**2) / (8 * k) for k in range(1, by_precision(x, 13, 28))
    )
    terms = list(itertools.accumulate(ratios, operator.mul, initial=1.0))
    if slope:
        terms = [0, *(-(k + 0.5) * term for k, term in enumerate(terms))]
    return polynomial(1 / x, terms) / (xp.sqrt(x) * math.sqrt(math.tau))


def _i0e(x: Tensor) -> Tensor:
    is_small, small, large = _by_range(x)
    return xp.where(is_small, _series(0, small), _asymptotic(0, large))


def _i1e(x: Tensor) -> Tensor:
    is_small, small, large = _by_range(x)
    return xp.where(is_small, _series(1, small) * small / 2, _asymptotic(1, large) * xp.sign(x))


def _i0e_derivative(g: Tensor, y: Tensor, x: Tensor) -> Tensor:
    is_small, _, large = _by_range(x)
    return g * xp.where(is_small, I1E(x) - xp.sign(x) * y, xp.sign(x) * _asymptotic(0, large, True))


def _i1e_derivative(g: Tensor, y: Tensor, x: Tensor) -> Tensor:
    is_small, small, large = _by_range(x)
    near = I0E(x) - xp.sign(x) * y - _series(1, small) / 2
    return g * xp.where(is_small, near, _asymptotic(1, large, True))


I0E: Op = unary("i0e", dt.REAL_FLOATING, _i0e_derivative, decomposition=_i0e)
I1E: Op = unary("i1e", dt.REAL_FLOATING, _i1e_derivative, decomposition=_i1e)


def i0e(x: Operand, /) -> Tensor:
    """`exp(-abs(x))` times the modified Bessel function of the first kind and of order 0."""
    return I0E(x)


def i1e(x: Operand, /) -> Tensor:
    """`exp(-abs(x))` times the modified Bessel function of the first kind and of order 1."""
    return I1E(x)
