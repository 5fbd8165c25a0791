"""Diagonals and products, which need no factorisation."""

from __future__ import annotations

from abstract_api._array import namespace as xp
from abstract_api._array.define.arguments import (
    check_matrices,
    checked_axis,
    checked_int,
    sizes_agree,
)
from abstract_api._array.define.op import tensor_of, tensors_of
from abstract_api._array.tensor import Operand, Tensor
from abstract_api._core.dims import larger, smaller
from abstract_api._core.dtypes import HALF, DType, float32
from abstract_api.errors import ShapeError


def diagonal(x: Operand, /, *, offset: int = 0) -> Tensor:
    """A diagonal of each matrix. A positive `offset` is above the main one."""
    x, offset = tensor_of(x), checked_int("diagonal", "offset", offset)
    check_matrices("diagonal", x)
    x = x[..., larger(-offset, 0) :, larger(offset, 0) :]
    steps = xp.arange(smaller(*x.shape[-2:]), device=x.device)
    return x[..., steps, steps]


def trace(x: Operand, /, *, offset: int = 0, dtype: DType | None = None) -> Tensor:
    """The sum of a diagonal of each matrix."""
    return xp.sum(diagonal(tensor_of(x, dtype), offset=offset), axis=-1, dtype=dtype)


def outer(x1: Operand, x2: Operand, /) -> Tensor:
    """The matrix of products of two vectors' elements."""
    a, b = tensors_of((x1, x2))
    if a.ndim != 1 or b.ndim != 1:
        raise ShapeError(f"outer: takes vectors, not {a.spec} and {b.spec}")
    return a[:, None] * b


def cross(x1: Operand, x2: Operand, /, *, axis: int = -1) -> Tensor:
    """The cross products of vectors of three elements along `axis`."""

    def components(x: Tensor) -> tuple[Tensor, ...]:
        moved = xp.moveaxis(x, checked_axis("cross", axis, x.ndim), 0)
        if not sizes_agree(x, moved.shape[:1], [3]):
            raise ShapeError(f"cross: axis {axis} of {x.spec} is not of size 3")
        return moved[0], moved[1], moved[2]

    tensors = tensors_of((x1, x2))
    dtype = xp.result_type(*tensors)
    a, b = (
        components(xp.astype(x, float32 if dtype in HALF else dtype, copy=False)) for x in tensors
    )
    product = xp.stack([a[i - 2] * b[i - 1] - a[i - 1] * b[i - 2] for i in range(3)], axis=axis)
    return xp.astype(product, dtype, copy=False)
