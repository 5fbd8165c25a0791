"""Factorisations and solutions, with the signs and orders that LAPACK leaves open fixed."""

from __future__ import annotations

from typing import Literal, NamedTuple

from abstract_api._array import namespace as xp
from abstract_api._array.define.arguments import check_choice, check_matrices, checked_int
from abstract_api._array.define.op import fresh, tensor_of, tensors_of
from abstract_api._array.linalg import factorizations, spectral
from abstract_api._array.linalg.determinants import DET, SLOGDET
from abstract_api._array.linalg.factorizations import CHOLESKY, SOLVE, adjoint, identity_like
from abstract_api._array.linalg.pseudo_inverse import PINV
from abstract_api._array.reduce.sets import lexical_order
from abstract_api._array.reduce.statistics import finite_peak
from abstract_api._array.tensor import Operand, Tensor
from abstract_api._core.dims import smaller
from abstract_api._support.public_paths import pickled
from abstract_api.linalg._products import diagonal
from abstract_api.linalg._stack import Matrices

# An entry counts as large above this share of the largest. It is no round number, so that the
# entries of textbook matrices do not fall on it.
_LARGE = 0.6180339


@pickled
class Eig(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


@pickled
class QR(NamedTuple):
    Q: Tensor
    R: Tensor


@pickled
class SVD(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


@pickled
class Slogdet(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


def _phases(columns: Tensor) -> Tensor:
    """For each column, the factor that makes its first large entry real and positive."""
    size = abs(xp.stop_gradient(columns))
    peak = xp.max(
        xp.pad(size, [(0, 0)] * (size.ndim - 2) + [(0, 1), (0, 0)]), axis=-2, keepdims=True
    )
    large = size > _LARGE * peak
    first = large & (xp.cumulative_sum(large, axis=-2) == 1)
    return xp.conj(xp.sign(xp.sum(xp.where(first, columns, 0), axis=-2, keepdims=True)))


def cholesky(x: Operand, /, *, upper: bool = False) -> Tensor:
    """The Cholesky factor of the Hermitian part of `x`."""
    stack = Matrices("cholesky", x)
    lower = stack.finish(CHOLESKY(stack.hermitian))
    return adjoint(lower) if upper else lower


def det(x: Operand, /) -> Tensor:
    """The determinant."""
    stack = Matrices("det", x)
    return stack.finish(DET(stack.x), 0)


def slogdet(x: Operand, /) -> Slogdet:
    """The sign of the determinant, and the logarithm of its absolute value."""
    stack = Matrices("slogdet", x)
    return Slogdet(*(stack.finish(part, 0) for part in SLOGDET.outputs(stack.x)))


def eigh(x: Operand, /) -> Eig:
    """The ascending eigenvalues of the Hermitian part of `x`, and their unit eigenvectors."""
    stack = Matrices("eigh", x)
    w, v = spectral.EIGH.outputs(stack.hermitian)
    return Eig(stack.finish(w, 1), stack.finish(v * _phases(v)))


def eigvalsh(x: Operand, /) -> Tensor:
    """The ascending eigenvalues of the Hermitian part of `x`."""
    stack = Matrices("eigvalsh", x)
    return stack.finish(spectral.EIGVALSH(stack.hermitian), 1)


def eig(x: Operand, /) -> Eig:
    """The complex eigenvalues, by real and then imaginary part, and their unit eigenvectors."""
    stack = Matrices("eig", x)
    w, v = spectral.EIG.outputs(stack.x)
    order = lexical_order(w)
    w, v = xp.take_along_axis(w, order), xp.take_along_axis(v, order[..., None, :])
    v = v * _phases(v) / xp.sqrt(xp.real(xp.vecdot(v, v, axis=-2)))[..., None, :]
    return Eig(stack.finish(w, 1), stack.finish(v))


def eigvals(x: Operand, /) -> Tensor:
    """The complex eigenvalues, by real and then imaginary part."""
    stack = Matrices("eigvals", x)
    w = spectral.EIG.outputs(stack.x)[0]
    return stack.finish(xp.take_along_axis(w, lexical_order(w)), 1)


def qr(x: Operand, /, *, mode: Literal["reduced", "complete"] = "reduced") -> QR:
    """`x = Q @ R`, where the diagonal of R is real and not negative."""
    check_choice("qr", "mode", mode, ("reduced", "complete"))
    stack = Matrices("qr", x, square=False)
    q, r = factorizations.QR.outputs(stack.x, full=mode == "complete")
    flips = xp.where(xp.real(diagonal(r)) < 0, -1, 1)
    flips = xp.ones_like(r[..., :, :0].sum(axis=-1)).at[..., : flips.shape[-1]].set(flips)
    return QR(stack.finish(q * flips[..., None, :]), stack.finish(xp.triu(r * flips[..., None])))


def svd(x: Operand, /, *, full_matrices: bool = True) -> SVD:
    """`x = U @ diag(S) @ Vh`, with the singular values descending."""
    stack = Matrices("svd", x, square=False)
    u, s, vh = spectral.SVD.outputs(stack.x, full=full_matrices)
    k = smaller(*stack.x.shape[-2:])
    left = _phases(u)
    right = _phases(adjoint(vh)).at[..., :k].set(left[..., :k])
    return SVD(stack.finish(u * left), stack.finish(s, 1), stack.finish(vh * adjoint(right)))


def svdvals(x: Operand, /) -> Tensor:
    """The singular values, descending."""
    stack = Matrices("svdvals", x, square=False)
    return stack.finish(spectral.SVDVALS(stack.x), 1)


def solve(x1: Operand, x2: Operand, /) -> Tensor:
    """The solution of `x1 @ y = x2`. `x2` is one vector, or else a stack of matrices."""
    a, b = tensors_of((x1, x2))
    dtype = xp.result_type(a, b, 1.0)
    stack = Matrices("solve", xp.astype(a, dtype, copy=False))
    columns = xp.astype(b[:, None] if b.ndim == 1 else b, stack.x.dtype, copy=False)
    solution = stack.finish(SOLVE(stack.x, columns))
    return solution[..., 0] if b.ndim == 1 else solution


def inv(x: Operand, /) -> Tensor:
    """The inverse."""
    stack = Matrices("inv", x)
    return stack.finish(SOLVE(stack.x, identity_like(stack.x)))


def pinv(x: Operand, /, *, rtol: Operand | None = None) -> Tensor:
    """The pseudo-inverse. Singular values up to `rtol` times the largest count as zero."""
    stack = Matrices("pinv", x, square=False)
    return stack.finish(PINV(stack.x, stack.tolerance(rtol)))


def matrix_rank(x: Operand, /, *, rtol: Operand | None = None) -> Tensor:
    """How many singular values exceed `rtol` times the largest. It is 0 if `x` is not finite."""
    stack = Matrices("matrix_rank", x, square=False)
    s = spectral.SVDVALS(xp.stop_gradient(stack.x))
    return xp.count_nonzero(s > stack.tolerance(rtol)[..., None] * finite_peak(s, -1), axis=-1)


def matrix_power(x: Operand, n: int, /) -> Tensor:
    """Each square matrix to an integer power."""
    x, n = tensor_of(x), int(checked_int("matrix_power", "n", n))
    check_matrices("matrix_power", x, square=True)
    if n == 0:
        return xp.broadcast_to(identity_like(x), x.shape)
    result = base = inv(x) if n < 0 else fresh(x)
    for bit in f"{abs(n):b}"[1:]:
        result = result @ result @ base if bit == "1" else result @ result
    return result
