"""Covariance matrices."""

from __future__ import annotations

import math

from abstract_api._array import namespace as xp
from abstract_api._array.define.arguments import sizes_agree
from abstract_api._array.define.op import tensor_of
from abstract_api._array.index.gathering import zero_if
from abstract_api._array.tensor import Operand, Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.dims import same
from abstract_api._numerics.precision import working_floats
from abstract_api.errors import ShapeError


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
    dtype, parts = working_floats(m) if y is None else working_floats(m, y)
    if any(part.ndim not in (1, 2) for part in parts):
        raise ShapeError(f"cov: takes vectors or matrices, not {[str(p.spec) for p in parts]}")
    x = xp.concat([p[None] if p.ndim == 1 else p if rowvar else p.T for p in parts])
    often, much = (_weights(given, x) for given in (fweights, aweights))
    weights = often * much
    total = xp.sum(weights)
    freedom = total - (int(not bias) if ddof is None else ddof) * xp.sum(weights * much) / total
    for _ in range(2):  # The second time takes off the rounding error of the mean.
        x = x - xp.sum(x * weights, axis=1, keepdims=True) / total
    found = (x * weights) @ xp.conj(x).T / xp.where(freedom > 0, freedom, math.nan)
    return xp.astype(found[0, 0] if same(x.shape[0], 1) else found, dtype)


def _weights(given: Operand | None, x: Tensor) -> Tensor:
    dtype = dt.real_dtype(x.dtype)
    if given is None:
        return xp.ones(x.shape[1], dtype=dtype, device=x.device)
    weights = xp.astype(tensor_of(given, x), dtype)
    if not sizes_agree(x, weights.shape, x.shape[1:]):
        raise ShapeError(f"cov: the weights {weights.spec} do not fit {x.shape[1]} observations")
    return weights + zero_if(weights >= 0, "cov: a weight is negative")
