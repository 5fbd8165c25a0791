"""Building matrices: diagonals and Kronecker products."""

from __future__ import annotations

import operator

from abstract_api._array import namespace as xp
from abstract_api._array.define.arguments import checked_int
from abstract_api._array.define.op import tensor_of, tensors_of
from abstract_api._array.tensor import Operand, Tensor
from abstract_api._core import dtypes as dt
from abstract_api.errors import ShapeError
from abstract_api.linalg import diagonal


def diag(v: Operand, k: int = 0) -> Tensor:
    """The `k`-th diagonal of a matrix, or the matrix that has a vector there."""
    x, k = tensor_of(v), checked_int("diag", "k", k)
    if x.ndim == 2:
        return diagonal(x, offset=k)
    if x.ndim != 1:
        raise ShapeError(f"diag: takes a vector or a matrix, not a {x.spec}")
    square = xp.where(xp.eye(x.size, dtype=dt.bool, device=x.device), x, False)
    return xp.pad(square, ((max(-k, 0), max(k, 0)), (max(k, 0), max(-k, 0))))


def kron(a: Operand, b: Operand) -> Tensor:
    """The Kronecker product: a block `a[i, j] * b` for each element of `a`."""
    x, y = tensors_of((a, b))
    ndim = max(x.ndim, y.ndim)
    outer, inner = ((*[1] * (ndim - z.ndim), *z.shape) for z in (x, y))
    left = xp.reshape(x, [n for size in outer for n in (size, 1)])
    right = xp.reshape(y, [n for size in inner for n in (1, size)])
    return xp.reshape(left * right, list(map(operator.mul, outer, inner)))
