"""Functions of a matrix as a whole."""

from __future__ import annotations

import functools
import math

from abstract_api._array import namespace as xp
from abstract_api._array.linalg.factorizations import (
    adjoint,
    identity_like,
)
from abstract_api._array.linalg.spectral_gaps import magnitude, nan_where
from abstract_api._array.linalg.square_root import SQRTM
from abstract_api._array.reduce.statistics import finite_peak
from abstract_api._array.tensor import Operand, Tensor
from abstract_api._core import dtypes as dt
from abstract_api._transforms.control.while_loop import repeat_while
from abstract_api.linalg._stack import Matrices

_ASYMMETRY = 1e-3
"""How far from Hermitian, beside its largest entry, a matrix may be and still count as that."""


def sqrtm(a: Operand, /) -> Tensor:
    """The positive semidefinite square root of a Hermitian matrix that is so itself.

    Its derivatives are exact where eigenvalues repeat, and NaN where one is 0. It is NaN for a
    matrix with a negative eigenvalue, or which differs from its adjoint by over 0.1%.
    """
    stack = Matrices("sqrtm", a)
    is_general = abs(stack.x - adjoint(stack.x)) > _ASYMMETRY * magnitude(stack.x)
    return stack.finish(nan_where(is_general, SQRTM(stack.hermitian)))


def _norm(x: Tensor) -> Tensor:
    return finite_peak(xp.sum(abs(x), axis=-2, keepdims=True), -1)


def _halvings(x: Tensor) -> Tensor:
    """How often to halve `x` until its powers shrink. Its own norm can be far above theirs."""
    scale = magnitude(x)
    x = x / xp.where(scale == 0, 1, scale)
    square = x @ x
    growth = xp.maximum(xp.sqrt(_norm(square)), _norm(square @ x) ** (1 / 3))
    return xp.maximum(xp.ceil(xp.log2(scale) + xp.log2(growth)), 0)


def expm(a: Operand, /) -> Tensor:
    """The exponential of each square matrix, by scaling and squaring its Taylor series."""
    stack = Matrices("expm", a)
    count = _halvings(xp.stop_gradient(stack.x))
    x = stack.x * xp.pow(0.5, count)
    square = x @ x
    powers, fourth = [identity_like(x), x, square, square @ x], square @ square

    def block(start: int) -> Tensor:
        terms = [power * (1 / math.factorial(k)) for k, power in enumerate(powers, start)]
        return functools.reduce(xp.add, reversed(terms))

    *starts, last = range(0, 20 if dt.real_dtype(x.dtype) is dt.float64 else 12, 4)
    series = functools.reduce(
        lambda y, start: block(start) + y @ fourth, reversed(starts), block(last)
    )

    def squared(state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        left, y = state
        return left - 1, y @ xp.where(left > 0, y, identity_like(y))

    return stack.finish(
        repeat_while(lambda state: xp.any(state[0] > 0), squared, (count, series))[1]
    )
