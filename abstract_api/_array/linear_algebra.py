"""Matrix products."""

from __future__ import annotations

from abstract_api._array import namespace as xp
from abstract_api._array.elementwise import sum_to
from abstract_api._array.op import Step, apply2, define, promoting
from abstract_api._array.tensor import Operand, Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.shapes import Shape, broadcast, element_count, unify
from abstract_api._core.specs import TensorSpec
from abstract_api.errors import ShapeError

__all__ = ["matmul"]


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


def _matmul_vjp(step: Step, g: Tensor) -> list[Tensor | None]:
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
            rows = xp.reshape(left, (_rows(left), left.shape[-1]))
            db = rows.mT @ xp.reshape(g, (_rows(left), g.shape[-1]))
        else:
            db = sum_to(left.mT @ g, right)
        db = db[:, 0] if b.ndim == 1 else db
    return [da, db]


def _rows(x: Tensor) -> int:
    return element_count(x.shape[:-1])  # type: ignore[no-any-return]


MATMUL = define(
    "matmul", "x1 x2", dtype=promoting(dt.NUMERIC), shape=_matmul_shape, vjp=_matmul_vjp
)


def matmul(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 @ x2`: the product of matrices, stacks of them, or vectors."""
    return apply2(MATMUL, x1, x2)
