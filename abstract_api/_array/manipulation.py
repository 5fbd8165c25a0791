"""Changing shapes, and joining and splitting tensors."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from abstract_api._array import namespace as xp
from abstract_api._array.creation import ShapeLike
from abstract_api._array.elementwise import sum_to
from abstract_api._array.op import Step, as_tensors, define, per_input, promoting, tensor_of
from abstract_api._array.tensor import Axes, Operand, Tensor
from abstract_api._core.attributes import AXES, INT, SHAPE
from abstract_api._core.dims import Size, same
from abstract_api._core.shapes import (
    Shape,
    check_broadcasts_to,
    element_count,
    format_shape,
    normalize_axes,
    normalize_axis,
    unify,
)
from abstract_api._core.specs import TensorSpec
from abstract_api.errors import ArgumentError, ShapeError

__all__ = [
    "broadcast_to",
    "concat",
    "expand_dims",
    "flip",
    "matrix_transpose",
    "moveaxis",
    "permute_dims",
    "reshape",
    "split",
    "squeeze",
    "stack",
    "unstack",
]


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
    attrs={"shape": SHAPE},
    dtype=promoting(),
    normalize=_reshape_params,
    shape=lambda x, shape: shape,
    rankless=lambda x, shape: None if any(same(size, -1) for size in shape) else shape,
    vjp=per_input(lambda g, y, x, shape: reshape(g, x.shape)),
)


def reshape(x: Operand, /, shape: ShapeLike, *, copy: bool | None = None) -> Tensor:
    """The same elements, in row-major order, in another shape. One size may be -1."""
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
    attrs={"axes": AXES},
    dtype=promoting(),
    normalize=_permute_params,
    shape=lambda x, axes: tuple(x.shape[axis] for axis in axes),
    vjp=per_input(lambda g, y, x, axes: permute_dims(g, inverse_permutation(axes))),
)


def permute_dims(x: Operand, /, axes: Sequence[int]) -> Tensor:
    """`x` with its axes in the given order."""
    return PERMUTE_DIMS(x, axes=axes)


def matrix_transpose(x: Operand, /) -> Tensor:
    """`x` with its last two axes swapped."""
    x = tensor_of(x)
    ndim = x.ndim
    if ndim < 2:
        raise ShapeError(f"matrix_transpose: needs two dimensions or more, not {x._handle.spec}")
    return PERMUTE_DIMS(x, axes=(*range(ndim - 2), ndim - 1, ndim - 2))


def checked_axes(name: str, axes: object, ndim: int) -> tuple[int, ...]:
    """The `axis` argument of the function `name`, counted from the front."""
    try:
        return normalize_axes(None if axes is None else AXES.convert(axes), ndim)
    except ShapeError as error:
        raise ShapeError(f"{name}: {error}") from None
    except TypeError:
        raise ArgumentError(f"{name}: an axis must be an int, not {axes!r}") from None


def checked_axis(name: str, axis: object, ndim: int) -> int:
    """Likewise, where there is exactly one."""
    return checked_axes(name, [axis], ndim)[0]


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


def _broadcast_shape(x: TensorSpec, *, shape: Shape) -> Shape:
    check_broadcasts_to(x.shape, shape)
    return shape


BROADCAST_TO = define(
    "broadcast_to",
    "x",
    attrs={"shape": SHAPE},
    dtype=promoting(),
    shape=_broadcast_shape,
    rankless=lambda x, shape: shape,
    vjp=per_input(lambda g, y, x, shape: sum_to(g, x)),
)


def broadcast_to(x: Operand, /, shape: ShapeLike) -> Tensor:
    """`x` repeated along new leading axes, and along axes of size 1, to fill `shape`."""
    return BROADCAST_TO(x, shape=shape)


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
        if isinstance(x.shape[position], int) and x.shape[position] != 1:
            raise ShapeError(f"squeeze: axis {position} of {x._handle.spec} is not of size 1")
    shape = [size for position, size in enumerate(x.shape) if position not in axes]
    # Broadcasting a symbolic size to 1 records that it must be 1.
    ones = [1 if position in axes else size for position, size in enumerate(x.shape)]
    return reshape(x if all(map(same, ones, x.shape)) else broadcast_to(x, ones), shape)


def flip(x: Operand, /, *, axis: Axes = None) -> Tensor:
    """`x` reversed along the given axes, or along all."""
    x = tensor_of(x)
    axes = checked_axes("flip", axis, x.ndim)
    return x[tuple(slice(None, None, -1 if i in axes else 1) for i in range(x.ndim))]


def along(axis: int, index: object) -> tuple[object, ...]:
    """The key that applies `index` to one axis, counted from the front."""
    return (*[slice(None)] * axis, index)


def _concat_shape(first: TensorSpec, *rest: TensorSpec, axis: int) -> Shape:
    shape = list(first.shape)
    for other in rest:
        if len(other.shape) != len(shape):
            raise ShapeError(f"cannot join {first} and {other}: their ranks differ")
        for i, size in enumerate(other.shape):
            shape[i] = shape[i] + size if i == axis else unify(shape[i], size)
            if shape[i] is None:
                raise ShapeError(f"cannot join {first} and {other} along axis {axis}")
    return tuple(shape)


def _concat_vjp(step: Step, g: Tensor) -> list[Tensor | None]:
    axis = step.params["axis"]
    edges = itertools.accumulate((x.shape[axis] for x in step.inputs), initial=0)
    return [
        reshape_symbolic(g[along(axis, slice(*edge))], x.shape) if wanted else None
        for x, edge, wanted in zip(step.inputs, itertools.pairwise(edges), step.wanted, strict=True)
    ]


def reshape_symbolic(x: Tensor, shape: Shape) -> Tensor:
    """`x`, whose sizes are known to equal `shape`, with them spelled as in `shape`."""
    return x if all(map(same, x.shape, shape)) else reshape(x, shape)


CONCAT = define(
    "concat",
    "first *rest",
    attrs={"axis": INT.optional(0)},
    dtype=promoting(),
    normalize=lambda first, *rest, axis: {"axis": normalize_axis(axis, len(first.shape))},
    shape=_concat_shape,
    vjp=_concat_vjp,
)


def _tensors(name: str, arrays: Sequence[Operand]) -> list[Tensor]:
    if not isinstance(arrays, tuple | list) or not arrays:
        raise ArgumentError(f"{name}: takes a list or tuple of one tensor or more")
    values = as_tensors(arrays)
    if all(isinstance(value, Tensor) for value in values):
        return values
    return list(unstack(xp.asarray(values)))


def concat(arrays: Sequence[Operand], /, *, axis: int | None = 0) -> Tensor:
    """Join tensors along an existing axis. With `axis=None` they are flattened first."""
    tensors = _tensors("concat", arrays)
    if axis is None:
        return CONCAT(*(reshape(x, -1) for x in tensors), axis=0)
    return CONCAT(*tensors, axis=axis)


def stack(arrays: Sequence[Operand], /, *, axis: int = 0) -> Tensor:
    """Join tensors of one shape along a new axis."""
    first, *rest = tensors = _tensors("stack", arrays)
    for x in rest:
        pairs = zip(first.shape, x.shape, strict=False)
        if x.ndim != first.ndim or any(type(a) is type(b) is int and a != b for a, b in pairs):
            raise ShapeError(f"stack: {first._handle.spec} and {x._handle.spec} differ in shape")
    axis = checked_axis("stack", axis, first.ndim + 1)
    return CONCAT(*(x[along(axis, None)] for x in tensors), axis=axis)


def unstack(x: Operand, /, *, axis: int = 0) -> tuple[Tensor, ...]:
    """The slices of `x` along an axis."""
    x = tensor_of(x)
    axis = checked_axis("unstack", axis, x.ndim)
    return tuple(x[along(axis, i)] for i in range(x.shape[axis]))


def split(x: Operand, indices_or_sections: int | Sequence[Size], /, axis: int = 0) -> list[Tensor]:
    """Cut `x` along an axis into that many equal parts, or at the given indices, as NumPy does."""
    x = tensor_of(x)
    axis = checked_axis("split", axis, x.ndim)
    if isinstance(indices_or_sections, tuple | list | range):
        edges = [0, *indices_or_sections, None]
        return [x[along(axis, slice(*edge))] for edge in itertools.pairwise(edges)]
    count, size = indices_or_sections, x.shape[axis]
    if not hasattr(count, "__index__"):
        raise ArgumentError(f"split: takes a number of parts or a list of indices, not {count!r}")
    count = count.__index__()
    if count <= 0 or (isinstance(size, int) and size % count):
        raise ShapeError(
            f"split: cannot cut axis {axis} of {x._handle.spec} into {count} equal parts"
        )
    parts = reshape(x, (*x.shape[:axis], count, size // count, *x.shape[axis + 1 :]))
    return list(unstack(parts, axis=axis))
