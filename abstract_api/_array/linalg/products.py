"""Products of matrices and tensors."""

from __future__ import annotations

from collections.abc import Sequence

from abstract_api._array import namespace as xp
from abstract_api._array.define.arguments import (
    checked_axes,
    checked_axis,
    checked_count,
    sizes_agree,
)
from abstract_api._array.define.elementwise import sum_to
from abstract_api._array.define.inference import promoting
from abstract_api._array.define.op import apply2, as_tensors, common_dtype, define, tensors_of
from abstract_api._array.define.rules import ForwardStep, Lanes, summed
from abstract_api._array.shape.manipulation import as_rows
from abstract_api._array.tensor import Operand, Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.promotion import kind_rank
from abstract_api._core.shapes import Shape, broadcast, element_count, unify
from abstract_api._core.specs import TensorSpec
from abstract_api.errors import ArgumentError, DTypeError, ShapeError

__all__ = ["matmul", "tensordot", "vecdot"]


def _matmul_shape(a: TensorSpec, b: TensorSpec) -> Shape:
    fault = f"cannot multiply {a} by {b}"
    if not a.shape or not b.shape:
        raise ShapeError(f"{fault}: use * for a scalar")
    inner = b.shape[-2 if len(b.shape) > 1 else 0]
    if unify(a.shape[-1], inner) is None:
        raise ShapeError(f"{fault}: {a.shape[-1]} != {inner}")
    try:
        batch = broadcast(a.shape[:-2], b.shape[:-2])
    except ShapeError as error:
        raise ShapeError(f"{fault}: {error}") from None
    return (*batch, *a.shape[-2:-1], *(b.shape[-1:] if len(b.shape) > 1 else ()))


def _matmul_vjp(step: ForwardStep, g: Tensor) -> list[Tensor | None]:
    a, b = step.inputs
    left, right = a, b
    if b.ndim == 1:
        right, g = b[:, None], g[..., None]
    if a.ndim == 1:
        left, g = a[None], g[..., None, :]
    da = db = None
    if step.wanted[0]:
        da = sum_to(g @ right.mT, left)
        da = da[0] if a.ndim == 1 else da
    if step.wanted[1]:
        if right.ndim == 2 and left.ndim > 2:
            # One large product, instead of one for each batch and then their sum.
            db = as_rows(left).mT @ as_rows(g)
        else:
            db = sum_to(left.mT @ g, right)
        db = db[:, 0] if b.ndim == 1 else db
    return [da, db]


def _matmul_batch(lanes: Lanes) -> Tensor:
    a, b = lanes.inputs
    left, right = (len(spec.shape) for spec in lanes.signature.inputs)
    # Against a matrix that they share, the lanes are just more rows.
    if not lanes.batched[1] and right <= 2:
        return a @ b
    if not lanes.batched[0] and left <= 2 and right == 1:
        return b @ (a.mT if left == 2 else a)
    matrices = [a[..., None, :] if left == 1 else a, b[..., None] if right == 1 else b]
    lanes, ndim = lanes._replace(inputs=matrices), max(left, right, 2)
    product = lanes.padded(0, ndim) @ lanes.padded(1, ndim)
    return product[..., 0 if left == 1 else slice(None), 0 if right == 1 else slice(None)]


MATMUL = define(
    "matmul",
    "x1 x2",
    dtype=promoting(dt.NUMERIC),
    shape=_matmul_shape,
    vjp=_matmul_vjp,
    jvp=summed(lambda t, y, a, b: t @ b, lambda t, y, a, b: a @ t),
    batch=_matmul_batch,
    bilinear=True,
)


def matmul(x1: Operand, x2: Operand, /, *, dtype: dt.DType | None = None) -> Tensor:
    """`x1 @ x2`: the product of matrices, stacks of them, or vectors.

    With a `dtype`, both are cast to it first, so that int8 can be multiplied and added as int32.
    """
    if dtype is not None:
        given, dtype = tensors_of((x1, x2)), dt.as_dtype(dtype)
        if kind_rank(common := common_dtype(given)) > kind_rank(dtype):
            raise DTypeError(f"matmul: cannot multiply {common} as {dtype}. Cast it with astype.")
        x1, x2 = (xp.astype(x, dtype, copy=False) for x in as_tensors((x1, x2), None, dtype))
    return apply2(MATMUL, x1, x2)


def tensordot(
    x1: Operand, x2: Operand, /, *, axes: int | tuple[Sequence[int], Sequence[int]] = 2
) -> Tensor:
    """Contract the last `axes` axes of `x1` with the first of `x2`, or the two listed sets."""
    a, b = tensors_of((x1, x2))
    if not isinstance(axes, tuple | list):
        count = checked_count("tensordot", "axes", axes)
        axes = range(-count, 0), range(count)
    elif len(axes) != 2:
        raise ArgumentError(f"tensordot: `axes` is an int or a pair of lists, not {axes!r}")
    ours = checked_axes("tensordot", axes[0], a.ndim)
    theirs = checked_axes("tensordot", axes[1], b.ndim)
    inner, other = [a.shape[i] for i in ours], [b.shape[i] for i in theirs]
    if not sizes_agree(a, inner, other):
        specs = f"{a.spec} and {b.spec}"
        raise ShapeError(f"tensordot: cannot contract sizes {inner} with {other} in {specs}")
    a = xp.moveaxis(a, ours, range(-len(ours), 0))
    b = xp.moveaxis(b, theirs, range(len(theirs)))
    rows, columns = a.shape[: a.ndim - len(ours)], b.shape[len(theirs) :]
    left = xp.reshape(a, (element_count(rows), element_count(inner)))
    right = xp.reshape(b, (element_count(other), element_count(columns)))
    return xp.reshape(left @ right, (*rows, *columns))


def vecdot(x1: Operand, x2: Operand, /, *, axis: int = -1) -> Tensor:
    """The dot products of vectors along `axis`. The first operand is conjugated."""
    a, b = tensors_of((x1, x2))
    a, b = (xp.moveaxis(x, checked_axis("vecdot", axis, x.ndim), -1) for x in (a, b))
    return (xp.conj(a)[..., None, :] @ b[..., None])[..., 0, 0]
