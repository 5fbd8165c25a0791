"""Changing a tensor's shape, and the order of its axes."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

from abstract_api._array import namespace as xp, views
from abstract_api._array.define.arguments import checked_axes, checked_axis, sizes_agree
from abstract_api._array.define.elementwise import sum_to
from abstract_api._array.define.inference import promoting
from abstract_api._array.define.op import apply1, define, fresh, tensor_of, tensors_of
from abstract_api._array.define.rules import Lanes, linear, per_input
from abstract_api._array.tensor import Axes, Operand, Tensor, as_view_of
from abstract_api._core.attributes import AXES, SHAPE, Attrs
from abstract_api._core.dims import Size, same
from abstract_api._core.shapes import (
    Shape,
    broadcast,
    check_broadcasts_to,
    collect_equalities,
    element_count,
    format_shape,
    normalize_axes,
    unify,
)
from abstract_api._core.specs import TensorSpec
from abstract_api.errors import ArgumentError, ShapeError

__all__ = [
    "broadcast_arrays",
    "broadcast_shapes",
    "broadcast_to",
    "expand_dims",
    "flatten",
    "flip",
    "matrix_transpose",
    "moveaxis",
    "permute_dims",
    "reshape",
    "squeeze",
    "swapaxes",
]


ShapeLike: TypeAlias = "Size | Sequence[Size]"


def _reshape_params(x: TensorSpec, *, shape: Shape) -> dict[str, Any]:
    fault = ShapeError(f"cannot reshape {x} to {format_shape(shape)}")
    known = [size for size in shape if not same(size, -1)]
    total = element_count(x.shape)
    if len(known) < len(shape):
        if len(known) < len(shape) - 1 or same(element_count(known), 0):
            raise fault
        shape = tuple(total // element_count(known) if same(n, -1) else n for n in shape)
    if unify(total, element_count(shape)) is None:
        raise fault
    return {"shape": shape}


RESHAPE = define(
    "reshape",
    "x",
    may_alias=True,
    rearranges=True,
    attrs={"shape": SHAPE},
    dtype=promoting(),
    normalize=_reshape_params,
    shape=lambda x, shape: shape,
    rankless=lambda x, shape: None if any(same(size, -1) for size in shape) else shape,
    vjp=per_input(lambda g, y, x, shape: reshape(g, x.shape)),
    jvp=linear,
    batch=lambda lanes: reshape(lanes.inputs[0], (lanes.size, *lanes.params["shape"])),
)


_INT = frozenset([int])
_reshape_attrs = functools.lru_cache(1024)(lambda shape: RESHAPE.bind({"shape": shape}))


def reshape(x: Operand, /, shape: ShapeLike, *, copy: bool | None = None) -> Tensor:
    """The same elements, in row-major order, in another shape. One size may be -1."""
    if type(shape) is tuple and _INT.issuperset(map(type, shape)):
        result = apply1(RESHAPE, x, _reshape_attrs(shape))
    else:
        result = RESHAPE(x, shape=shape)
    return xp.asarray(result, copy=True) if copy else result


def _permute_params(x: TensorSpec, *, axes: tuple[int, ...]) -> dict[str, Any]:
    if len(axes) != len(x.shape):
        raise ShapeError(f"{axes} is not a permutation of the axes of {x}")
    return {"axes": normalize_axes(axes, len(x.shape))}


def inverse_permutation(axes: Sequence[int]) -> list[int]:
    """The axes that undo `permute_dims(x, axes)`."""
    return sorted(range(len(axes)), key=axes.__getitem__)


PERMUTE_DIMS = define(
    "permute_dims",
    "x",
    may_alias=True,
    rearranges=True,
    attrs={"axes": AXES},
    dtype=promoting(),
    normalize=_permute_params,
    shape=lambda x, axes: tuple(x.shape[axis] for axis in axes),
    vjp=per_input(lambda g, y, x, axes: permute_dims(g, inverse_permutation(axes))),
    jvp=linear,
    batch=lambda lanes: lanes.again(
        *lanes.inputs, axes=[0, *(i + 1 for i in lanes.params["axes"])]
    ),
)


def permute_dims(x: Operand, /, axes: Sequence[int]) -> Tensor:
    """`x` with its axes in the given order."""
    x, attrs = tensor_of(x), PERMUTE_DIMS.bind_cached({"axes": axes})
    return as_view_of(x, views.Axes(attrs["axes"]), apply1(PERMUTE_DIMS, x, attrs))


def matrix_transpose(x: Operand, /) -> Tensor:
    """`x` with its last two axes swapped."""
    x = tensor_of(x)
    ndim = len(x.shape)
    if ndim < 2:
        raise ShapeError(f"matrix_transpose: needs two dimensions or more, not {x.spec}")
    attrs, order = _transposing(ndim)
    return as_view_of(x, order, apply1(PERMUTE_DIMS, x, attrs))


@functools.lru_cache(32)
def _transposing(ndim: int) -> tuple[Attrs, views.Axes]:
    axes = *range(ndim - 2), ndim - 1, ndim - 2
    return PERMUTE_DIMS.bind({"axes": axes}), views.Axes(axes)


def moveaxis(
    x: Operand, source: int | Sequence[int], destination: int | Sequence[int], /
) -> Tensor:
    """`x` with the `source` axes moved to `destination`, and the others in their order."""
    x = tensor_of(x)
    sources, targets = (checked_axes("moveaxis", axes, x.ndim) for axes in (source, destination))
    if len(sources) != len(targets):
        raise ShapeError(f"moveaxis: {len(sources)} sources, but {len(targets)} destinations")
    order = [axis for axis in range(x.ndim) if axis not in sources]
    for target, axis in sorted(zip(targets, sources, strict=True)):
        order.insert(target, axis)
    return x[...] if order == sorted(order) else permute_dims(x, order)


def swapaxes(x: Operand, /, axis1: int, axis2: int) -> Tensor:
    """`x` with two axes swapped."""
    x = tensor_of(x)
    first, second = (checked_axis("swapaxes", axis, x.ndim) for axis in (axis1, axis2))
    order = list(range(x.ndim))
    order[first], order[second] = second, first
    return permute_dims(x, order)


def flatten(x: Operand, /, start_axis: int = 0, end_axis: int = -1) -> Tensor:
    """`x` with these axes and those between them merged. By default that gives a vector."""
    x = tensor_of(x)
    shape = x.shape or (1,)
    start, end = (checked_axis("flatten", axis, len(shape)) for axis in (start_axis, end_axis))
    if start > end:
        raise ShapeError(f"flatten: axis {start} comes after axis {end}")
    return reshape(x, (*shape[:start], element_count(shape[start : end + 1]), *shape[end + 1 :]))


def _broadcast_shape(x: TensorSpec, *, shape: Shape) -> Shape:
    check_broadcasts_to(x.shape, shape)
    return shape


def _broadcast_batch(lanes: Lanes) -> Tensor:
    shape = lanes.params["shape"]
    return broadcast_to(lanes.padded(0, len(shape)), (lanes.size, *shape))


BROADCAST_TO = define(
    "broadcast_to",
    "x",
    may_alias=True,
    rearranges=True,
    attrs={"shape": SHAPE},
    dtype=promoting(),
    shape=_broadcast_shape,
    rankless=lambda x, shape: shape,
    vjp=per_input(lambda g, y, x, shape: sum_to(g, x)),
    jvp=linear,
    batch=_broadcast_batch,
)


def broadcast_to(x: Operand, /, shape: ShapeLike) -> Tensor:
    """`x` repeated along new leading axes, and along axes of size 1, to fill `shape`."""
    return BROADCAST_TO(x, shape=shape)


def broadcast_shapes(*shapes: ShapeLike) -> Shape:
    """The shape that these shapes broadcast to."""
    checked = [BROADCAST_TO.check_attr("shape", shape) for shape in shapes]
    with collect_equalities():  # The op that uses the shape records them.
        return TensorSpec(broadcast(*checked)).shape  # type: ignore[no-any-return]


def broadcast_arrays(*arrays: Operand) -> tuple[Tensor, ...]:
    """The tensors, broadcast to one shape."""
    tensors = tensors_of(arrays)
    shape = broadcast_shapes(*(x.shape for x in tensors))
    return tuple(broadcast_to(x, shape) for x in tensors)


def expand_dims(x: Operand, /, axis: int | Sequence[int] = 0) -> Tensor:
    """`x` with an axis of size 1 at each given position of the result."""
    x = tensor_of(x)
    axes = axis if isinstance(axis, tuple | list) else [axis]
    shape = list(x.shape)
    for position in sorted(checked_axes("expand_dims", axes, x.ndim + len(axes))):
        shape.insert(position, 1)
    return reshape(x, shape)


def squeeze(x: Operand, /, axis: int | Sequence[int]) -> Tensor:
    """`x` without the given axes, which must be of size 1."""
    x = tensor_of(x)
    if axis is None:
        raise ArgumentError("squeeze: name the axes to remove")
    axes = checked_axes("squeeze", axis, x.ndim)
    for position in axes:
        if not sizes_agree(x, [x.shape[position]], [1]):
            raise ShapeError(f"squeeze: axis {position} of {x.spec} is not of size 1")
    return reshape(x, [size for position, size in enumerate(x.shape) if position not in axes])


def flip(x: Operand, /, *, axis: Axes = None) -> Tensor:
    """`x` reversed along the given axes, or along all."""
    x = tensor_of(x)
    axes = checked_axes("flip", axis, x.ndim)
    key = tuple(slice(None, None, -1 if i in axes else 1) for i in range(x.ndim))
    return fresh(x[key])


def along(axis: int, index: object) -> tuple[object, ...]:
    """The key that applies `index` to one axis, counted from the front."""
    return (*[slice(None)] * axis, index)


def as_rows(x: Tensor) -> Tensor:
    """`x` as a matrix, with all its axes but the last merged."""
    return reshape(x, (element_count(x.shape[:-1]), x.shape[-1]))


def reshape_symbolic(x: Tensor, shape: Shape) -> Tensor:
    """`x` with the symbolic sizes of `shape`, which are known to equal its own."""
    return x if all(map(same, x.shape, shape)) else reshape(x, shape)
