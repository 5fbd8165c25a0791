"""Eigenvalues and singular values with their vectors, and the derivatives of both.

The ops for the values alone decompose into those with vectors. So in a higher derivative one rule
gets the cotangents of both values and vectors, and `GradientGaps` needs both to check its error.
"""

from __future__ import annotations

from typing import Any

from abstract_api._array import namespace as xp
from abstract_api._array.conversion import cotangent_as
from abstract_api._array.define.op import Op
from abstract_api._array.define.rules import ForwardStep, or_zeros
from abstract_api._array.linalg.factorizations import (
    SOLVE,
    adjoint,
    diagonal_matrix,
    factorization,
    identity_like,
    inverse,
    leading_columns,
    same_dtype,
)
from abstract_api._array.linalg.spectral_gaps import (
    Gaps,
    GradientGaps,
    magnitude,
    nan_where,
    tolerance,
)
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.attributes import BOOL
from abstract_api._core.dims import same, smaller
from abstract_api._core.dtypes import DType
from abstract_api._core.promotion import promote
from abstract_api._core.shapes import Shape


def hermitian_and_skew(x: Tensor) -> tuple[Tensor, Tensor]:
    """The two parts that add up to each square matrix."""
    return (x + adjoint(x)) / 2, (x - adjoint(x)) / 2


def _diagonal(x: Tensor) -> Tensor:
    return xp.sum(xp.where(xp.astype(identity_like(x), dt.bool), x, 0), axis=-2)


def _eigh_vjp(x: Tensor, w: Tensor, v: Tensor, gw: Tensor | None, gv: Tensor | None) -> Tensor:
    gw = or_zeros(gw, w)
    if gv is None:
        return (v * gw[..., None, :]) @ adjoint(v)
    gaps = GradientGaps(w, gw, gv)
    _, turn = hermitian_and_skew(adjoint(v) @ gv)
    middle = diagonal_matrix(gw) + gaps.between(turn, gaps.differences, gaps.off_diagonal)
    return gaps.judged(v @ middle @ adjoint(v))


def _eigh_jvp(step: ForwardStep, t: Tensor) -> list[Tensor]:
    w, v = step.outputs
    gaps, change = Gaps(w), adjoint(v) @ t @ v
    turn = gaps.tangent(change, gaps.differences, gaps.off_diagonal)
    return [xp.real(_diagonal(change)), v @ turn]


# Of a Hermitian matrix, with the eigenvalues ascending.
EIGH = factorization(
    "eigh", [dt.real_dtype, same_dtype], lambda m, n: [(n,), (n, n)], _eigh_vjp, jvp=_eigh_jvp
)

EIGVALSH = factorization(
    "eigvalsh",
    [dt.real_dtype],
    lambda m, n: [(n,)],
    None,
    decomposition=lambda x: EIGH.outputs(x)[0],
)


def _independence(v: Tensor) -> tuple[Tensor, Tensor]:
    """How much the eigenvectors magnify rounding, and whether they are too near to parallel.

    They are parallel where the matrix is defective, and then not even its values have a derivative.
    """
    condition = xp.maximum(magnitude(inverse(xp.stop_gradient(v))), 1)
    return condition, condition * xp.finfo(v.dtype).eps > tolerance(v)


def _eig_vjp(x: Tensor, w: Tensor, v: Tensor, gw: Tensor | None, gv: Tensor | None) -> Tensor:
    def in_basis(middle: Tensor) -> Tensor:
        return SOLVE(adjoint(v), middle @ adjoint(v))

    gw, (condition, defective) = or_zeros(gw, w), _independence(v)
    if gv is None:
        total = in_basis(diagonal_matrix(gw))
    else:
        gaps = GradientGaps(xp.conj(w), gw, gv, condition=condition)
        turn = gaps.between(adjoint(v) @ gv, gaps.differences, gaps.off_diagonal)
        total = gaps.judged(in_basis(diagonal_matrix(gw) + turn))
    return cotangent_as(nan_where(defective, total), x.dtype)


def _eig_jvp(step: ForwardStep, t: Tensor) -> list[Tensor]:
    w, v = step.outputs
    condition, defective = _independence(v)
    gaps, change = Gaps(w, condition), nan_where(defective, SOLVE(v, t @ v))
    return [_diagonal(change), v @ gaps.tangent(change, gaps.differences, gaps.off_diagonal)]


def _complex(dtype: DType) -> DType:
    return promote(dtype, dt.complex64)


# The eigenvalues come in any order.
EIG = factorization(
    "eig", [_complex, _complex], lambda m, n: [(n,), (n, n)], _eig_vjp, jvp=_eig_jvp
)


def _sums(s: Tensor, gaps: Gaps, x: Tensor) -> tuple[Tensor, Tensor]:
    """The gaps from each singular value to the others' negatives, and which of them count.

    The diagonal turns the phase of a vector, which a real one does not have.
    """
    return s[..., None, :] + s[..., None], gaps.off_diagonal | (x.dtype in dt.COMPLEX)


def _outside(q: Tensor, g: Tensor, s: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The part of `g` outside the span of `q`, its gaps, and whether it counts.

    Nothing lies outside a square factor but rounding, and a symbolic `q` may yet be square.
    """
    is_tall = xp.asarray(q.shape[-2] - q.shape[-1], device=q.device) > 0
    return g - q @ (adjoint(q) @ g), s[..., None, :], is_tall


def _svd_vjp(x: Tensor, u: Tensor, s: Tensor, vh: Tensor, *cotangents: Tensor | None) -> Tensor:
    gu, gs, gvh = cotangents
    gs, k = or_zeros(gs, s), s.shape[-1]
    if gu is None and gvh is None:
        return (u[..., :k] * gs[..., None, :]) @ vh[..., :k, :]
    u, gu = leading_columns(u, or_zeros(gu, u), k)
    v, gv = leading_columns(adjoint(vh), adjoint(or_zeros(gvh, vh)), k)
    gaps = GradientGaps(s, gs, gu, gv)
    turn_u, turn_v = (hermitian_and_skew(adjoint(q) @ g)[1] for q, g in ((u, gu), (v, gv)))
    together = gaps.between(turn_u + turn_v, gaps.differences, gaps.off_diagonal)
    apart = gaps.between(turn_u - turn_v, *_sums(s, gaps, x))
    total = u @ (diagonal_matrix(gs) + together + apart) @ adjoint(v)
    if not same(u.shape[-2], k):
        total = total + gaps.from_zero(*_outside(u, gu, s)) @ adjoint(v)
    if not same(v.shape[-2], k):
        total = total + u @ adjoint(gaps.from_zero(*_outside(v, gv, s)))
    return gaps.judged(total)


def _svd_jvp(step: ForwardStep, t: Tensor) -> list[Tensor]:
    left, s, vh = step.outputs
    right, k, gaps = adjoint(vh), s.shape[-1], Gaps(s)
    u, v = left[..., :k], right[..., :k]
    hermitian, skew = hermitian_and_skew(adjoint(u) @ t @ v)
    together = gaps.tangent(hermitian, gaps.differences, gaps.off_diagonal)
    apart = gaps.tangent(skew, *_sums(s, gaps, t))

    def change(whole: Tensor, turn: Tensor, t: Tensor, other: Tensor) -> Tensor:
        q = whole[..., :k]
        dq = q @ turn
        if not same(q.shape[-2], k):
            dq = dq + gaps.tangent(*_outside(q, t @ other, s))
        if same(whole.shape[-1], k):
            return dq
        # The further columns move no more than they must to stay orthogonal.
        return xp.concat([dq, -q @ adjoint(dq) @ whole[..., k:]], axis=-1)

    du, dv = change(left, together + apart, t, v), change(right, together - apart, adjoint(t), u)
    return [du, xp.real(_diagonal(hermitian)), adjoint(dv)]


def _svd_shapes(m: Any, n: Any, *, full: bool) -> list[Shape]:
    k = smaller(m, n)
    return [(m, m if full else k), (k,), (n if full else k, n)]


SVD: Op = factorization(
    "svd",
    [same_dtype, dt.real_dtype, same_dtype],
    _svd_shapes,
    _svd_vjp,
    jvp=_svd_jvp,
    square=False,
    attrs={"full": BOOL},
)

SVDVALS = factorization(
    "svdvals",
    [dt.real_dtype],
    lambda m, n: [(smaller(m, n),)],
    None,
    square=False,
    decomposition=lambda x: SVD.outputs(x, full=False)[1],
)
