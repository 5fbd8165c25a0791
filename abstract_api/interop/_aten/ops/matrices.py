"""Products, distances, linear algebra and Fourier transforms."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from abstract_api import fft, linalg
from abstract_api._array import namespace as xp
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api.errors import TracingError, UnsupportedError
from abstract_api.interop._aten.ops.elementwise import scaled
from abstract_api.interop._aten.ops.operands import cast, floating
from abstract_api.interop._aten.ops.reductions import vector_norm
from abstract_api.interop._aten.ops.scalars import check
from abstract_api.interop._aten.ops.table import OPS, aten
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


@aten("addmm addmv baddbmm")
def addmm(bias: Tensor, x: Tensor, y: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    product = scaled(x @ y, alpha)
    return product if beta == 0 else product + scaled(bias, beta)  # A NaN in the bias is ignored.


@aten("addbmm")
def addbmm(bias: Tensor, x: Tensor, y: Tensor, **factors: Any) -> Any:
    inner = y.shape[0] * y.shape[1]
    rows = xp.reshape(xp.swapaxes(x, 0, 1), (x.shape[1], inner))
    return addmm(bias, rows, xp.reshape(y, (inner, y.shape[2])), **factors)


@aten("bilinear")
def bilinear(x: Tensor, y: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    product = xp.einsum("...i,oij,...j->...o", x, weight, y)
    return product if bias is None else product + bias


@aten("_grouped_mm")
def grouped_mm(x: Tensor, weights: Tensor, ends: Tensor | None, *others: Any) -> Tensor:
    """Each run of rows times the matrix of its expert. Rows after the last run give zeros."""
    if ends is None or (x.ndim, weights.ndim) != (2, 3) or any(a is not None for a in others):
        raise UnsupportedError("grouped_mm: the importer takes only runs of rows, with no bias")
    try:
        runs = list(itertools.pairwise([0, *ends.tolist()]))
    except TracingError:  # Every expert then sees every row.
        owners = xp.searchsorted(cast(ends, dt.int64), xp.arange(x.shape[0]), side="right")[:, None]
        products = (xp.where(owners == i, x @ w, 0) for i, w in enumerate(xp.unstack(weights)))
        return functools.reduce(xp.add, products)
    products = (x[start:stop] @ weights[i] for i, (start, stop) in enumerate(runs))
    return xp.pad(xp.concat(list(products)), [(0, x.shape[0] - runs[-1][1]), (0, 0)])


OPS["transformers.grouped_mm_fallback.default"] = grouped_mm


@aten("dist")
def dist(x: Tensor, y: Tensor, p: float) -> Tensor:
    return vector_norm(x - y, p, None, False)


@aten("_cdist_forward")
def cdist(x: Tensor, y: Tensor, p: float, compute_mode: int | None) -> Tensor:
    return vector_norm(x[..., :, None, :] - y[..., None, :, :], p, -1, False)


@aten("_pdist_forward")
def pdist(x: Tensor, p: float) -> Tensor:
    first, second = np.triu_indices(int(x.shape[0]), 1)
    return vector_norm(x[first] - x[second], p, -1, False)


@aten("linalg_slogdet")
def slogdet(x: Tensor) -> tuple[Tensor, ...]:
    return tuple(linalg.slogdet(x))


def _hermitian(x: Tensor, upper: bool) -> Tensor:
    """The matrix that one triangle of `x` stands for, which is all that torch reads.

    torch gives the gradient to both triangles.
    """
    fixed = xp.stop_gradient(x)
    off = xp.triu(fixed, k=1) if upper else xp.tril(fixed, k=-1)
    return xp.add(xp.tril(xp.triu(fixed)) + off + xp.conj(off.mT), x - fixed)


@aten("cholesky linalg_cholesky")
def cholesky(x: Tensor, upper: bool = False) -> Tensor:
    return linalg.cholesky(_hermitian(x, upper), upper=upper)


@aten("linalg_inv_ex")
def inv_with_status(x: Tensor, *, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    inverse = linalg.inv(x)
    return inverse, xp.any(xp.isnan(inverse), axis=(-2, -1))


@aten("_linalg_check_errors")
def check_status(status: Tensor, name: str, *, is_matrix: bool) -> None:
    check(xp.all(status == 0), f"{name} met a singular matrix")


@aten("linalg_pinv.atol_rtol_tensor")
def pinv(x: Tensor, *, atol: Any = None, rtol: Any = None, hermitian: bool = False) -> Tensor:
    if hermitian:
        raise UnsupportedError("pinv: the importer lacks hermitian=True, so leave that out")
    if atol is not None and min(x.shape[-2:]):
        default = xp.where(atol > 0, 0, max(x.shape[-2:]) * xp.finfo(x.dtype).eps)
        largest = linalg.svdvals(xp.stop_gradient(x))[..., 0]
        absolute = xp.where(largest > 0, atol / largest, 0)
        rtol = xp.maximum(default if rtol is None else rtol, absolute)
    return linalg.pinv(x, rtol=None if rtol is None else cast(rtol, dt.real_dtype(x.dtype)))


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
