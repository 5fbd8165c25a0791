"""The square root of a Hermitian matrix.

Its derivative solves a Lyapunov equation, which divides by sums of eigenvalues. Going through
`eigh` would divide by their differences, and so fail where they repeat.
"""

from __future__ import annotations

import math

from abstract_api._array import namespace as xp
from abstract_api._array.define.inference import promoting, same_shape
from abstract_api._array.define.op import Op, define
from abstract_api._array.define.rules import ForwardStep, all_spread, summed
from abstract_api._array.linalg.factorizations import (
    adjoint,
    factorization,
    matrix_sizes,
    same_dtype,
)
from abstract_api._array.linalg.spectral import EIGH, hermitian_and_skew
from abstract_api._array.linalg.spectral_gaps import rounding
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.shapes import Shape
from abstract_api._core.specs import TensorSpec


def _square_root(x: Tensor) -> Tensor:
    w, v = EIGH.outputs(x)
    row = w[..., None, :]
    # Rounding may take an eigenvalue of 0 to just below it.
    roots = xp.sqrt(xp.where((row < 0) & (row >= -4 * rounding(row)), 0, row))
    root = (v * roots) @ adjoint(v)
    return root / 2 + adjoint(root) / 2


def _lyapunov(a: Tensor, c: Tensor) -> Tensor:
    is_finite = xp.all(xp.isfinite(a), axis=(-2, -1), keepdims=True)
    w, v = EIGH.outputs(xp.where(is_finite, a, 0))
    sums = w[..., None] + w[..., None, :]
    return v @ (adjoint(v) @ c @ v / xp.where(sums > rounding(sums), sums, math.nan)) @ adjoint(v)


def _lyapunov_vjp(step: ForwardStep, g: Tensor) -> list[Tensor]:
    h, y = LYAPUNOV(step.inputs[0], g), adjoint(step.outputs[0])
    return [-hermitian_and_skew(h @ y + y @ h)[0], h]


def _lyapunov_by_matrix(t: Tensor, y: Tensor, a: Tensor, c: Tensor) -> Tensor:
    t = hermitian_and_skew(t)[0]
    return -LYAPUNOV(a, t @ y + y @ t)


def _lyapunov_shape(a: TensorSpec, c: TensorSpec) -> Shape:
    matrix_sizes(a, True)
    return same_shape(a, c)


LYAPUNOV: Op = define(
    "lyapunov",
    "a c",
    dtype=promoting(dt.FLOATING),
    shape=_lyapunov_shape,
    vjp=_lyapunov_vjp,
    jvp=summed(_lyapunov_by_matrix, lambda t, y, a, c: LYAPUNOV(a, t)),
    batch=all_spread,
    holomorphic=False,
    decomposition=_lyapunov,
)
"""The `y` for which `a @ y + y @ a = c`. It is NaN unless `a` is positive definite."""

SQRTM = factorization(
    "sqrtm",
    [same_dtype],
    lambda m, n: [(n, n)],
    lambda x, y, g: LYAPUNOV(y, g),
    jvp=summed(lambda t, y, x: LYAPUNOV(y, t)),
    decomposition=_square_root,
)
