"""The LU factorisation, with partial pivoting."""

from __future__ import annotations

from abstract_api._array import namespace as xp
from abstract_api._array.define.rules import ForwardStep
from abstract_api._array.linalg.factorizations import (
    SOLVE_TRIANGULAR,
    divided_by,
    factorization,
    same_dtype,
)
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.dims import Size, smaller


def _eliminate(x: Tensor) -> tuple[Tensor, Tensor]:
    *batch, m, n = x.shape
    rows, columns = xp.arange(m, device=x.device), xp.arange(n, device=x.device)
    order = xp.broadcast_to(rows, (*batch, m))
    for k in range(int(smaller(m, n))):
        # LAPACK takes the size of a complex number to be that of its parts together.
        column = x[..., k:, k]
        best = k + xp.argmax(abs(column.real) + abs(column.imag), axis=-1, keepdims=True)
        swapped = xp.where(rows == k, best, xp.where(rows == best, k, rows))
        x, order = (
            xp.take_along_axis(x, swapped[..., None], axis=-2),
            xp.take_along_axis(order, swapped),
        )
        pivot = x[..., k : k + 1, k : k + 1]
        factors = x[..., k + 1 :, k : k + 1] / xp.where(pivot == 0, 1, pivot)
        rest = x[..., k + 1 :, :] - factors * xp.where(columns > k, x[..., k : k + 1, :], 0)
        x = x.at[..., k + 1 :, :].set(xp.where(columns == k, factors, rest))
    return x, order


def _squared(x: Tensor, size: Size) -> Tensor:
    """`x`, cut or padded with the identity to a square of this size."""
    rows, columns = (smaller(n, size) for n in x.shape[-2:])
    square = xp.broadcast_to(
        xp.eye(size, dtype=x.dtype, device=x.device), (*x.shape[:-2], size, size)
    )
    return square.at[..., :rows, :columns].set(x[..., :rows, :columns])


def _jvp(step: ForwardStep, t: Tensor) -> list[Tensor | None]:
    packed, order = step.outputs
    m, n = packed.shape[-2:]
    lower = xp.tril(_squared(packed, m), k=-1) + xp.eye(m, dtype=t.dtype, device=t.device)
    upper = xp.triu(_squared(packed, n))
    change = SOLVE_TRIANGULAR(lower, xp.take_along_axis(t, order[..., None], axis=-2), lower=True)
    change = divided_by(upper.mT, change.mT, lower=True).mT
    return [lower @ xp.tril(change, k=-1) + xp.triu(change) @ upper, None]


LU = factorization(
    "lu",
    [same_dtype, lambda dtype: dt.int64],
    lambda m, n: [(m, n), (m,)],
    None,
    square=False,
    jvp=_jvp,
    decomposition=_eliminate,
)
"""Gives `L` below the diagonal of `U`, and the order of rows for which `x[order] = L @ U`."""
