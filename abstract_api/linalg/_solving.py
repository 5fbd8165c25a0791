"""Solving with factors, and least squares, with the names and arguments of `scipy.linalg`."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from abstract_api._array import namespace as xp
from abstract_api._array.conversion import widened
from abstract_api._array.define.arguments import check_matrices, sizes_agree
from abstract_api._array.define.op import floats_of
from abstract_api._array.index.gathering import zero_if
from abstract_api._array.linalg.elimination import LU
from abstract_api._array.linalg.factorizations import adjoint, divided_by
from abstract_api._array.linalg.pseudo_inverse import PINV
from abstract_api._array.linalg.spectral import SVDVALS
from abstract_api._array.reduce.statistics import finite_peak
from abstract_api._array.tensor import Operand, Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.dims import smaller
from abstract_api._support.public_paths import pickled
from abstract_api.errors import ArgumentError, ShapeError
from abstract_api.linalg._factors import cholesky
from abstract_api.linalg._stack import Matrices


@pickled
class Lstsq(NamedTuple):
    x: Tensor
    residues: Tensor
    rank: Tensor
    s: Tensor


def _operands(name: str, check_finite: bool, *values: Operand) -> list[Tensor]:
    fault, xs = f"{name}: an operand has a NaN or an infinity", floats_of(*values)
    return [x + zero_if(xp.isfinite(x), fault) for x in xs] if check_finite else xs


def _columns(b: Tensor) -> Tensor:
    return b[:, None] if b.ndim == 1 else b


def _shaped_as(b: Tensor, columns: Tensor) -> Tensor:
    """A result for `_columns(b)`, without the axis that a vector gained."""
    return columns[..., 0] if b.ndim == 1 else columns


def solve_triangular(
    a: Operand,
    b: Operand,
    trans: int | str = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    *,
    check_finite: bool = False,
) -> Tensor:
    """The solution of `a @ x = b`, reading only the upper or the `lower` triangle of `a`.

    `b` is one vector, or else a stack of matrices. With a `trans` of "T" or 1 it solves for the
    transpose of `a`, and with "C" or 2 for its adjoint. It is NaN if the diagonal has a zero.
    With `check_finite`, a NaN or an infinity in either raises `IndexingError`.
    """
    if trans not in (0, 1, 2, "N", "T", "C"):
        raise ArgumentError(f'solve_triangular: `trans` is 0, 1, 2, "N", "T" or "C", not {trans!r}')
    matrix, right = _operands("solve_triangular", check_finite, a, b)
    check_matrices("solve_triangular", matrix, square=True)
    if trans not in (0, "N"):
        matrix, lower = matrix.mT if trans in (1, "T") else adjoint(matrix), not lower
    x = divided_by(matrix, _columns(right), lower=bool(lower), unit=bool(unit_diagonal))
    return _shaped_as(right, x)


def cho_factor(
    a: Operand, lower: bool = False, *, check_finite: bool = False
) -> tuple[Tensor, bool]:
    """The pair that `cho_solve` takes. It reads only the upper or the `lower` triangle of `a`."""
    (x,) = _operands("cho_factor", check_finite, a)
    check_matrices("cho_factor", x, square=True)
    whole = (
        xp.tril(x) + adjoint(xp.tril(x, k=-1)) if lower else xp.triu(x) + adjoint(xp.triu(x, k=1))
    )
    return cholesky(whole, upper=not lower), lower


def cho_solve(
    c_and_lower: tuple[Operand, bool], b: Operand, *, check_finite: bool = False
) -> Tensor:
    """The solution of `a @ x = b`, given a Cholesky factor of `a` and whether it is the lower.

    That is `cho_factor(a)`, or `(cholesky(a), True)`. `b` is as for `solve_triangular`.
    """
    if (
        not isinstance(c_and_lower, tuple | list)
        or len(c_and_lower) != 2
        or np.ndim(c_and_lower[1])
    ):
        raise ArgumentError(
            "cho_solve: takes a pair first, as in cho_solve((cholesky(a), True), b)"
        )
    factor, right = _operands("cho_solve", check_finite, c_and_lower[0], b)
    x, lower = widened(_columns(right)), bool(c_and_lower[1])
    for trans in "NC" if lower else "CN":
        x = solve_triangular(factor, x, trans, lower)
    return xp.astype(_shaped_as(right, x), right.dtype, copy=False)


def lu(a: Operand, permute_l: bool = False, *, p_indices: bool = False) -> tuple[Tensor, ...]:
    """`(P, L, U)` with `a = P @ L @ U`, where `L` has ones on its diagonal, by partial pivoting.

    With `permute_l` it is `(P @ L, U)`. With `p_indices`, `P` is such that `a = L[P] @ U`.
    """
    stack = Matrices("lu", a, square=False)
    packed, order = LU.outputs(stack.x)
    m, n = packed.shape[-2:]
    k, rows = smaller(m, n), xp.argsort(order)
    ones = xp.eye(m, k, dtype=packed.dtype, device=packed.device)
    lower = stack.finish(xp.tril(packed[..., :k], k=-1) + ones)
    upper = stack.finish(xp.triu(packed[..., :k, :]))
    if permute_l:
        return xp.take_along_axis(lower, rows[..., None], axis=-2), upper
    matrix = xp.astype(
        rows[..., None] == xp.arange(m, device=rows.device), dt.real_dtype(upper.dtype)
    )
    return rows if p_indices else matrix, lower, upper


def lstsq(
    a: Operand, b: Operand, cond: float | None = None, *, rcond: float | None = None
) -> Lstsq:
    """`(x, residues, rank, s)`, where `x` is the shortest that makes `a @ x - b` shortest.

    Singular values `s` up to `cond` times the largest count as zero, as for `pinv`; `rcond` is
    NumPy's name for it. `residues` has the squared length of each column of `a @ x - b`, whatever
    the rank. `b` is one vector, or else a stack of matrices.
    """
    matrix, right = floats_of(a, b)
    stack = Matrices("lstsq", matrix, square=False)
    columns = widened(_columns(right))
    if columns.ndim < 2 or not sizes_agree(columns, columns.shape[-2:-1], matrix.shape[-2:-1]):
        raise ShapeError(f"lstsq: the right-hand side {right.spec} does not fit {matrix.spec}")
    tolerance = stack.tolerance(rcond if cond is None else cond)
    inverse, s = PINV(stack.x, tolerance), SVDVALS(stack.x)
    x = inverse @ columns
    x = x + inverse @ (columns - stack.x @ x)  # A product with an inverse leaves a large residual.
    errors = columns - stack.x @ x
    x, residues = stack.finish(x), stack.finish(xp.sum((errors * xp.conj(errors)).real, axis=-2), 1)
    rank = xp.count_nonzero(s > tolerance[..., None] * finite_peak(s, -1), axis=-1)
    return Lstsq(_shaped_as(right, x), _shaped_as(right, residues), rank, stack.finish(s, 1))
