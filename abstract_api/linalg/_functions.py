"""Functions of a matrix as a whole."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from abstract_api._array import namespace as xp
from abstract_api._array.define.op import floats_of
from abstract_api._array.linalg.factorizations import adjoint, identity_like
from abstract_api._array.linalg.spectral_gaps import magnitude, nan_where
from abstract_api._array.linalg.square_root import SQRTM
from abstract_api._array.reduce.statistics import finite_peak
from abstract_api._array.tensor import Operand, Tensor
from abstract_api._core import dtypes as dt
from abstract_api._transforms.control.while_loop import repeat_while
from abstract_api.linalg._stack import Matrices

_STEP = 1e-4
"""An asymmetry that sqrtm allows in any dtype, so that finite differences can check it."""


def _diagonal(x: Tensor) -> Tensor:
    """The diagonal of each matrix, as a column."""
    return xp.sum(xp.where(identity_like(x) == 1, x, 0), axis=-1, keepdims=True)


def sqrtm(a: Operand, /) -> Tensor:
    """The positive semidefinite square root of a Hermitian matrix that is so itself.

    Its derivatives are exact where eigenvalues repeat, and NaN where one is 0. It is NaN for a
    matrix with a negative eigenvalue, or which is not Hermitian to about four digits.
    """
    stack = Matrices("sqrtm", a)
    eps = xp.finfo(floats_of(a)[0].dtype).eps
    # An entry of such a matrix is at most the geometric mean of two on the diagonal.
    roots = xp.sqrt(_diagonal(abs(xp.stop_gradient(stack.x))))
    allowed = max(math.sqrt(eps), _STEP) * roots * roots.mT + 4 * eps * magnitude(stack.x)
    is_general = abs(stack.x - adjoint(stack.x)) > allowed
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


class _Squaring(NamedTuple):
    """The matrix `diag(ones) + rest`, which is still to be squared `left` times.

    Added to the identity, the small rates of a stiff matrix would be rounded away. So each 1 on
    the diagonal is kept apart until its entry has decayed, when it would swallow that in turn.
    """

    left: Tensor
    ones: Tensor
    rest: Tensor


def expm(a: Operand, /) -> Tensor:
    """The exponential of each square matrix, by scaling and squaring its Taylor series."""
    stack = Matrices("expm", a)
    count = _halvings(xp.stop_gradient(stack.x))
    x = stack.x * xp.pow(0.5, count)
    square = x @ x
    powers, fourth = [identity_like(x), x, square, square @ x], square @ square

    def block(start: int) -> Tensor:
        terms = [power * (1 / math.factorial(k)) for k, power in enumerate(powers, start) if k]
        return functools.reduce(xp.add, reversed(terms))

    *starts, last = range(0, 20 if dt.real_dtype(x.dtype) is dt.float64 else 12, 4)
    series = functools.reduce(
        lambda y, start: block(start) + y @ fourth, reversed(starts), block(last)
    )

    def squared(state: _Squaring) -> _Squaring:
        y = xp.where(state.left > 0, state.rest, 0)
        rest = xp.where(state.left > 0, (state.ones + state.ones.mT) * y + y @ y, state.rest)
        leaving = xp.where(abs(1 + _diagonal(rest)) < 0.5, state.ones, 0)
        return _Squaring(state.left - 1, state.ones - leaving, rest + leaving * identity_like(y))

    start = _Squaring(count, xp.ones_like(_diagonal(x)), series)
    end = repeat_while(lambda state: xp.any(state.left > 0), squared, start)
    return stack.finish(end.rest + end.ones * identity_like(x))
