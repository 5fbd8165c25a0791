"""Building matrices: diagonals, Kronecker products and covariances."""

from __future__ import annotations

import math
import operator

from abstract_api._array import namespace as xp
from abstract_api._array.conversion import widened
from abstract_api._array.define.arguments import (
    checked_int,
    sizes_agree,
)
from abstract_api._array.define.op import (
    floats_of,
    tensor_of,
    tensors_of,
)
from abstract_api._array.index.gathering import zero_if
from abstract_api._array.tensor import Operand, Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.dims import same
from abstract_api.errors import (
    ShapeError,
)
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


def cov(
    m: Operand,
    y: Operand | None = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: Operand | None = None,
    aweights: Operand | None = None,
) -> Tensor:
    """The covariance matrix of the variables in `m` and `y`, which are rows if `rowvar`.

    It divides by the observations less `ddof`: by default 1, or with `bias` 0. `fweights` say how
    often each observation was made, and `aweights` how much it matters. One variable gives a 0-d.
    """
    parts = floats_of(m) if y is None else floats_of(m, y)
    if any(part.ndim not in (1, 2) for part in parts):
        raise ShapeError(f"cov: takes vectors or matrices, not {[str(p.spec) for p in parts]}")
    x = widened(xp.concat([p[None] if p.ndim == 1 else p if rowvar else p.T for p in parts]))
    often, much = (_weights(given, x) for given in (fweights, aweights))
    weights = often * much
    total = xp.sum(weights)
    freedom = total - (int(not bias) if ddof is None else ddof) * xp.sum(weights * much) / total
    x = x - xp.sum(x * weights, axis=1, keepdims=True) / total
    found = (x * weights) @ xp.conj(x).T / xp.where(freedom > 0, freedom, math.nan)
    return xp.astype(found[0, 0] if same(x.shape[0], 1) else found, parts[0].dtype)


def _weights(given: Operand | None, x: Tensor) -> Tensor:
    dtype = dt.real_dtype(x.dtype)
    if given is None:
        return xp.ones(x.shape[1], dtype=dtype, device=x.device)
    weights = xp.astype(tensor_of(given, x), dtype)
    if not sizes_agree(x, weights.shape, x.shape[1:]):
        raise ShapeError(f"cov: the weights {weights.spec} do not fit {x.shape[1]} observations")
    return weights + zero_if(weights >= 0, "cov: a weight is negative")
