"""Determinants, and their derivatives."""

from __future__ import annotations

from collections.abc import Callable

from abstract_api._array import namespace as xp
from abstract_api._array.define.op import Op
from abstract_api._array.define.rules import or_zeros
from abstract_api._array.linalg.factorizations import (
    adjoint,
    diagonal_matrix,
    factorization,
    identity_like,
    inverse,
    same_dtype,
)
from abstract_api._array.linalg.spectral import SVD
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt

# The derivatives of a determinant are polynomials, and exist where the inverse does not. So they
# are taken in the basis of the SVD, where the matrix is diagonal and nothing needs dividing.


def _in_singular_basis(x: Tensor, f: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Tensor:
    u, s, vh = SVD.outputs(x, full=False)
    return (DET(u) * DET(vh))[..., None, None] * xp.conj(u) @ f(u, s, vh) @ xp.conj(vh)


def _without_each(s: Tensor) -> Tensor:
    """A row for each element, holding `s` with a 1 in its place."""
    return xp.where(xp.eye(s.shape[-1], dtype=dt.bool, device=s.device), 1, s[..., None, :])


def _cofactors(x: Tensor) -> Tensor:
    return _in_singular_basis(
        x, lambda u, s, vh: diagonal_matrix(xp.prod(_without_each(s), axis=-1))
    )


def _cofactors_vjp(x: Tensor, y: Tensor, g: Tensor) -> Tensor:
    def change(u: Tensor, s: Tensor, vh: Tensor) -> Tensor:
        m, eye = adjoint(u) @ g @ adjoint(vh), identity_like(x)
        minors = xp.prod(_without_each(_without_each(s)), axis=-1) * (1 - eye)
        return eye * (minors @ xp.sum(m * eye, axis=-1, keepdims=True)) - minors * m.mT

    return _in_singular_basis(x, change)


COFACTORS = factorization(
    "cofactors",
    [same_dtype],
    lambda m, n: [(n, n)],
    _cofactors_vjp,
    holomorphic=True,
    decomposition=_cofactors,
)

DET: Op = factorization(
    "det",
    [same_dtype],
    lambda m, n: [()],
    lambda x, y, g: g[..., None, None] * COFACTORS(x),
    holomorphic=True,
)


def _slogdet_vjp(
    x: Tensor, sign: Tensor, log: Tensor, g_sign: Tensor | None, g_log: Tensor | None
) -> Tensor:
    g_log = or_zeros(g_log, log)
    if x.dtype in dt.COMPLEX and g_sign is not None:
        g_log = g_log + 1j * xp.imag(xp.conj(sign) * g_sign)
    return g_log[..., None, None] * adjoint(inverse(x))


SLOGDET = factorization("slogdet", [same_dtype, dt.real_dtype], lambda m, n: [(), ()], _slogdet_vjp)
