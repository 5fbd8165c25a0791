"""Reductions over axes. An axis of None means all of them, and `()` means none."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from abstract_api._array import namespace as xp
from abstract_api._array.define.inference import DTypeRule, check_dtype, promoting
from abstract_api._array.define.op import Op, define
from abstract_api._array.define.rules import Lanes, linear, per_input, summed
from abstract_api._array.shape.manipulation import inverse_permutation
from abstract_api._array.tensor import Axes, Operand, Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.attributes import AXES, BOOL, DTYPE, INT, AttrType
from abstract_api._core.dims import same
from abstract_api._core.dtypes import DType
from abstract_api._core.host import check_castable
from abstract_api._core.shapes import Shape, element_count, normalize_axes
from abstract_api._core.specs import TensorSpec
from abstract_api.errors import ShapeError

__all__ = ["all", "any", "argmax", "argmin", "count_nonzero", "max", "min", "prod", "sum"]

Axis = tuple[int, ...]


def _reduced(shape: Shape, axis: Axis, keepdims: bool) -> Shape:
    return tuple(1 if i in axis else n for i, n in enumerate(shape) if keepdims or i not in axis)


def reduction_batch(lanes: Lanes) -> Any:
    """The batching rule of a reduction. Its input need not have been promoted."""
    return lanes.again(*lanes.inputs, axis=[i + 1 for i in lanes.params["axis"]])


def reduction(
    name: str,
    dtype: DTypeRule,
    gradient: Callable[..., Tensor] | None = None,
    *,
    attrs: Mapping[str, AttrType] | None = None,
    needs_elements: bool = False,
    **record: Any,
) -> Op:
    """Define a reduction. Its kernel gets `axis` as a sorted tuple, and no `dtype`.

    `gradient(g, y, x, axis)` gets `g` and `y` with the reduced axes kept. It scales `g` element
    by element, and so serves a tangent of `x` too.
    """

    def normalize(x: TensorSpec, *, axis: Any, dtype: object = None, **rest: Any) -> dict[str, Any]:
        axes = sorted(normalize_axes([axis] if isinstance(axis, int) else axis, len(x.shape)))
        if needs_elements and builtins.any(same(x.shape[i], 0) for i in axes):
            raise ShapeError(f"there are no elements to choose from in {x} along axes {axes}")
        return {"axis": tuple(axes), **rest}

    def vjp(g: Tensor, y: Tensor, x: Tensor, *, axis: Axis, keepdims: bool) -> Tensor:
        assert gradient is not None
        if not keepdims and len(axis) < x.ndim:
            kept = _reduced(x.shape, axis, True)
            g, y = xp.reshape(g, kept), xp.reshape(y, kept)
        return gradient(g, y, x, axis)

    def jvp(t: Tensor, y: Tensor, x: Tensor, *, axis: Axis, keepdims: bool) -> Tensor:
        assert gradient is not None
        terms = gradient(t, xp.reshape(y, _reduced(x.shape, axis, True)), x, axis)
        return sum(terms, axis=axis, keepdims=keepdims)

    if gradient:
        rounds = record.get("jvp") is not linear
        record = {"vjp": per_input(vjp), "jvp": summed(jvp), "wide_rules": rounds, **record}
    record.setdefault("batch", reduction_batch)
    return define(
        name,
        "x",
        attrs={"axis": AXES.optional(), "keepdims": BOOL.optional(False), **(attrs or {})},
        dtype=dtype,
        normalize=normalize,
        shape=lambda x, axis, keepdims, **_: _reduced(x.shape, axis, keepdims),
        rankless=lambda x, axis, keepdims, **_: () if axis is None and not keepdims else None,
        reduction=True,
        **record,
    )


def count_along(x: Tensor, axis: Axis) -> Any:
    """How many elements each result of a reduction is made from."""
    return element_count([x.shape[i] for i in axis])


def accumulating(x: DType, *, dtype: DType | None, **_: Any) -> tuple[Sequence[DType], DType]:
    """The dtype rule of sums and products: integers widen to 64 bits, unless a dtype is given."""
    if dtype is None:
        dtype = x if x in dt.FLOATING else dt.uint64 if x in dt.UNSIGNED else dt.int64
    check_castable(x, dtype)
    return (check_dtype(dtype, dt.NUMERIC),), dtype


SUM = reduction(
    "sum",
    accumulating,
    lambda g, y, x, axis: xp.broadcast_to(g, x.shape),
    attrs={"dtype": DTYPE.optional()},
    jvp=linear,
)


def sum(
    x: Operand, /, *, axis: Axes = None, dtype: DType | None = None, keepdims: bool = False
) -> Tensor:
    """The sum. Integers are added as 64-bit ones, and 16-bit floats as float32."""
    return SUM(x, axis=axis, keepdims=keepdims, dtype=dtype)


def _prod_gradient(g: Tensor, y: Tensor, x: Tensor, axis: Axis) -> Tensor:
    # The product of the others is built from both ends, as dividing would fail at a zero.
    order = [i for i in range(x.ndim) if i not in axis] + list(axis)
    moved = xp.permute_dims(x, order)
    rows = xp.reshape(moved, (*moved.shape[: x.ndim - len(axis)], count_along(x, axis)))
    before = xp.cumulative_prod(rows, axis=-1, include_initial=True)[..., :-1]
    after = xp.cumulative_prod(rows[..., ::-1], axis=-1, include_initial=True)[..., -2::-1]
    return g * xp.permute_dims(xp.reshape(before * after, moved.shape), inverse_permutation(order))


PROD = reduction("prod", accumulating, _prod_gradient, attrs={"dtype": DTYPE.optional()})


def prod(
    x: Operand, /, *, axis: Axes = None, dtype: DType | None = None, keepdims: bool = False
) -> Tensor:
    """The product. Integers are multiplied as 64-bit ones, and 16-bit floats as float32."""
    return PROD(x, axis=axis, keepdims=keepdims, dtype=dtype)


def _extremum_gradient(g: Tensor, y: Tensor, x: Tensor, axis: Axis) -> Tensor:
    chosen = (x == y) | xp.isnan(x)
    return xp.where(chosen, g / sum(chosen, axis=axis, keepdims=True), 0)


MAX = reduction("max", promoting(dt.ORDERED), _extremum_gradient, needs_elements=True)


def max(x: Operand, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The greatest element, or NaN if there is one. Ties share the gradient evenly."""
    return MAX(x, axis=axis, keepdims=keepdims)


MIN = reduction("min", promoting(dt.ORDERED), _extremum_gradient, needs_elements=True)


def min(x: Operand, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The least element, or NaN if there is one. Ties share the gradient evenly."""
    return MIN(x, axis=axis, keepdims=keepdims)


def _position_batch(lanes: Lanes) -> Any:
    (x,), axis = lanes.inputs, lanes.params["axis"]
    if len(axis) == 1:
        return lanes.again(x, axis=axis[0] + 1)
    found = lanes.again(xp.reshape(x, (lanes.size, element_count(x.shape[1:]))), axis=1)
    return xp.reshape(found, (lanes.size, *lanes.signature.outputs[0].shape))


def _position(name: str) -> Op:
    """The kernel's `axis` holds one axis or all of them."""
    rule = promoting(dt.ORDERED, dt.int64)
    return reduction(
        name, rule, attrs={"axis": INT.optional()}, needs_elements=True, batch=_position_batch
    )


ARGMAX = _position("argmax")


def argmax(x: Operand, /, *, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The index of the first greatest element, or of the first NaN."""
    return ARGMAX(x, axis=axis, keepdims=keepdims)


ARGMIN = _position("argmin")


def argmin(x: Operand, /, *, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The index of the first least element, or of the first NaN."""
    return ARGMIN(x, axis=axis, keepdims=keepdims)


def _truth(x: DType, **_: Any) -> tuple[Sequence[DType], DType]:
    return (dt.bool,), dt.bool


ANY = reduction("any", _truth, decomposition=lambda x, **params: sum(x, **params) > 0)


def any(x: Operand, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Whether some element is non-zero."""
    return ANY(x, axis=axis, keepdims=keepdims)


ALL = reduction("all", _truth, decomposition=lambda x, **params: ~any(~x, **params))


def all(x: Operand, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Whether every element is non-zero."""
    return ALL(x, axis=axis, keepdims=keepdims)


def count_nonzero(x: Operand, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """How many elements are not zero."""
    return sum(xp.astype(x, dt.bool, copy=False), axis=axis, keepdims=keepdims)
