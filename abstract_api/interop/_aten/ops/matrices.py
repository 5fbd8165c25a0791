"""Products, distances, linear algebra and Fourier transforms."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from abstract_api import fft, linalg
from abstract_api._array import namespace as xp
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api.interop._aten.ops.elementwise import conj, scaled
from abstract_api.interop._aten.ops.operands import floating
from abstract_api.interop._aten.ops.table import aten
from abstract_api.nn._layers.linear import affine

aten("mm bmm matmul")(xp.matmul)
aten("linalg_det")(linalg.det)
aten("linalg_inv")(linalg.inv)
aten("linalg_matrix_exp")(linalg.expm)


@aten("linear")
def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if weight.ndim == 2:
        return affine(x, weight, bias)
    return x @ weight if bias is None else x @ weight + bias


@aten("addmm baddbmm")
def addmm(bias: Tensor, x: Tensor, y: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    product = scaled(x @ y, alpha)
    return product if beta == 0 else product + scaled(bias, beta)  # A NaN in the bias is ignored.


@aten("_cdist_forward")
def cdist(x: Tensor, y: Tensor, p: float, compute_mode: int | None) -> Tensor:
    return linalg.vector_norm(x[..., :, None, :] - y[..., None, :, :], axis=-1, ord=p)


@aten("_pdist_forward")
def pdist(x: Tensor, p: float) -> Tensor:
    first, second = np.triu_indices(int(x.shape[0]), 1)
    return linalg.vector_norm(x[first] - x[second], axis=-1, ord=p)


@aten("linalg_slogdet")
def slogdet(x: Tensor) -> tuple[Tensor, ...]:
    return tuple(linalg.slogdet(x))


def _hermitian(x: Tensor, upper: bool) -> Tensor:
    """The matrix that one triangle of `x` stands for, which is all that torch reads.

    torch gives the gradient to both triangles.
    """
    fixed = xp.stop_gradient(x)
    off = xp.triu(fixed, k=1) if upper else xp.tril(fixed, k=-1)
    return xp.tril(xp.triu(fixed)) + off + conj(off.mT) + (x - fixed)


@aten("linalg_cholesky")
def cholesky(x: Tensor, *, upper: bool = False) -> Tensor:
    return linalg.cholesky(_hermitian(x, upper), upper=upper)


@aten("linalg_eigvalsh")
def eigvalsh(x: Tensor, triangle: str) -> Tensor:
    return linalg.eigvalsh(_hermitian(x, triangle.upper() == "U"))


@aten("linalg_svdvals")
def svdvals(x: Tensor, *, driver: str | None = None) -> Tensor:
    return linalg.svdvals(x)


@aten("linalg_solve")
def solve(a: Tensor, b: Tensor, *, left: bool = True) -> Tensor:
    if not left:
        return linalg.solve(a.mT, b.mT).mT
    if b.ndim > 1 and b.ndim == a.ndim - 1 and b.shape == a.shape[:-1]:  # A batch of vectors.
        return linalg.solve(a, b[..., None])[..., 0]
    return linalg.solve(a, b)


@aten("linalg_solve_triangular")
def solve_triangular(
    a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    if left:
        return linalg.solve_triangular(a, b, lower=not upper, unit_diagonal=unitriangular)
    return linalg.solve_triangular(a.mT, b.mT, lower=upper, unit_diagonal=unitriangular).mT


# torch's codes say what to divide by: nothing, the root of the size, or the size.
_FORWARD_NORMS: Any = ("backward", "ortho", "forward")
_INVERSE_NORMS: Any = ("forward", "ortho", "backward")


@aten("_fft_c2c")
def fft_c2c(x: Tensor, dims: Sequence[int], normalization: int, forward: bool) -> Tensor:
    if not dims:
        return x
    if forward:
        return fft.fftn(x, axes=tuple(dims), norm=_FORWARD_NORMS[normalization])
    return fft.ifftn(x, axes=tuple(dims), norm=_INVERSE_NORMS[normalization])


@aten("_fft_r2c")
def fft_r2c(x: Tensor, dims: Sequence[int], normalization: int, onesided: bool) -> Tensor:
    if onesided:
        return fft.rfftn(floating(x), axes=tuple(dims), norm=_FORWARD_NORMS[normalization])
    return fft_c2c(xp.astype(x, xp.result_type(x, dt.complex64)), dims, normalization, True)


@aten("_fft_c2r")
def fft_c2r(x: Tensor, dims: Sequence[int], normalization: int, last_size: int) -> Tensor:
    sizes: Any = (*(x.shape[dim] for dim in dims[:-1]), last_size)
    return fft.irfftn(x, s=sizes, axes=tuple(dims), norm=_INVERSE_NORMS[normalization])
