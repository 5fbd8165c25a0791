"""Norms of vectors and of matrices."""

from __future__ import annotations

import math
from typing import Any

from abstract_api._array import namespace as xp
from abstract_api._array.define.arguments import check_matrices
from abstract_api._array.define.op import tensor_of
from abstract_api._array.math.complex_numbers import on_each_part, squared_modulus
from abstract_api._array.reduce.reductions import Axis, count_along, reduction
from abstract_api._array.reduce.statistics import finite_peak, root, spread_dtype
from abstract_api._array.tensor import Axes, Operand, Tensor
from abstract_api._core.attributes import FLOAT
from abstract_api._core.dims import Dim, same
from abstract_api.errors import ArgumentError
from abstract_api.linalg._factors import svdvals


def _vector_norm(x: Tensor, *, axis: Axis, keepdims: bool, ord: float) -> Tensor:
    size = abs(x)
    if ord == 0:
        return xp.sum(size != 0, axis=axis, keepdims=keepdims, dtype=size.dtype)
    if ord == 1 or (ord > 0 and same(count_along(x, axis), 0)):
        return xp.sum(size, axis=axis, keepdims=keepdims)
    if ord == math.inf and isinstance(count_along(x, axis), Dim):
        # The axes may turn out to be empty, and the norm of nothing is 0.
        size = xp.pad(size, [(0, int(i in axis)) for i in range(x.ndim)])
    if math.isinf(ord):
        return (xp.max if ord > 0 else xp.min)(size, axis=axis, keepdims=keepdims)
    # Dividing by the dominant element keeps the powers from overflowing.
    scale = finite_peak(size, axis) if ord > 0 else -finite_peak(-size, axis)
    scale = xp.where(scale > 0, scale, 1)
    if ord == 2:
        parts = (
            on_each_part(lambda part: part / scale)(x) if x.dtype is not size.dtype else x / scale
        )
        norm = root(xp.sum(squared_modulus(parts), axis=axis, keepdims=keepdims))
    else:
        total = xp.sum((size / scale) ** ord, axis=axis, keepdims=keepdims)
        norm = xp.where(
            total == 0, 0 if ord > 0 else math.inf, xp.where(total == 0, 1, total) ** (1 / ord)
        )
    return norm * xp.reshape(scale, norm.shape)


VECTOR_NORM = reduction(
    "vector_norm", spread_dtype, attrs={"ord": FLOAT.optional(2.0)}, decomposition=_vector_norm
)


def vector_norm(
    x: Operand, /, *, axis: Axes = None, keepdims: bool = False, ord: float = 2
) -> Tensor:
    """The norm of order `ord` over the given axes, or over all. At zero its gradient is zero."""
    return VECTOR_NORM(x, axis=axis, keepdims=keepdims, ord=ord)


def matrix_norm(x: Operand, /, *, keepdims: bool = False, ord: Any = "fro") -> Tensor:
    """The norm of each matrix. `ord` is "fro", "nuc", or 1, 2 or inf with either sign."""
    x = tensor_of(x)
    check_matrices("matrix_norm", x)
    if ord in ("fro", None):
        norm = vector_norm(x, axis=(-2, -1))
    elif ord == "nuc":
        norm = xp.sum(svdvals(x), axis=-1)
    elif ord in (1, -1, 2, -2, math.inf, -math.inf):
        sums = (
            svdvals(x) if abs(ord) == 2 else vector_norm(x, axis=-2 if abs(ord) == 1 else -1, ord=1)
        )
        norm = vector_norm(sums, axis=-1, ord=math.copysign(math.inf, ord))
    else:
        raise ArgumentError(f'matrix_norm: `ord` is "fro", "nuc", or ±1, ±2 or ±inf; not {ord!r}')
    return norm[..., None, None] if keepdims else norm
