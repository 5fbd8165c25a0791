"""Changing shapes, and joining and splitting tensors."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

from abstract_api._array import namespace as xp
from abstract_api._array.arguments import (
    checked_axes,
    checked_axis,
    sizes_agree,
)
from abstract_api._array.elementwise import sum_to
from abstract_api._array.op import Op, apply1, as_tensors, define, device_of, promoting, tensor_of
from abstract_api._array.rules import (
    Lanes,
    Step,
    linear,
    next_axis,
    or_zeros,
    per_input,
)
from abstract_api._array.tensor import Axes, Operand, Tensor
from abstract_api._core.attributes import AXES, INT, SHAPE, Attrs
from abstract_api._core.dims import Size, same
from abstract_api._core.dtypes import DType
from abstract_api._core.shapes import (
    Shape,
    broadcast,
    check_broadcasts_to,
    collect_equalities,
    element_count,
    format_shape,
    normalize_axes,
    normalize_axis,
    unify,
)
from abstract_api._core.specs import TensorSpec
from abstract_api._dispatch.scope import active
from abstract_api.errors import ArgumentError, ShapeError

__all__ = [
    "broadcast_arrays",
    "broadcast_shapes",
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
    return PERMUTE_DIMS(x, axes=axes)


def matrix_transpose(x: Operand, /) -> Tensor:
    """`x` with its last two axes swapped."""
    x = tensor_of(x)
    ndim = len(x.shape)
    if ndim < 2:
        raise ShapeError(f"matrix_transpose: needs two dimensions or more, not {x._handle.spec}")
    return apply1(PERMUTE_DIMS, x, _transpose_attrs(ndim))


@functools.lru_cache(32)
def _transpose_attrs(ndim: int) -> Attrs:
    return PERMUTE_DIMS.bind({"axes": (*range(ndim - 2), ndim - 1, ndim - 2)})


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


def _broadcast_batch(lanes: Lanes) -> Tensor:
    shape = lanes.params["shape"]
    return broadcast_to(lanes.padded(0, len(shape)), (lanes.size, *shape))


BROADCAST_TO = define(
    "broadcast_to",
    "x",
    may_alias=True,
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
    checked = [BROADCAST_TO._check_attr("shape", shape) for shape in shapes]
    with collect_equalities():  # The op that uses the shape records them.
        return TensorSpec(broadcast(*checked)).shape  # type: ignore[no-any-return]


def broadcast_arrays(*arrays: Operand) -> tuple[Tensor, ...]:
    """The tensors, broadcast to one shape."""
    device = device_of(arrays)
    tensors = [x if isinstance(x, Tensor) else xp.asarray(x, device=device) for x in arrays]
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
            raise ShapeError(f"squeeze: axis {position} of {x._handle.spec} is not of size 1")
    return reshape(x, [size for position, size in enumerate(x.shape) if position not in axes])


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
    jvp=linear,
    batch=next_axis,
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
        if not sizes_agree(x, first.shape, x.shape):
            raise ShapeError(f"stack: {first._handle.spec} and {x._handle.spec} differ in shape")
    axis = checked_axis("stack", axis, first.ndim + 1)
    return CONCAT(*(x[along(axis, None)] for x in tensors), axis=axis)


# A graph file must not be able to ask for any number of outputs.
_MOST_PARTS = 8


def _slices(x: Tensor, *, axis: int, count: int) -> tuple[Tensor, ...]:
    return tuple(x[along(axis, i)] for i in range(count))


def _unstack_dtypes(x: DType, *, axis: int, count: int) -> tuple[list[DType], list[DType]]:
    if not 1 <= count <= _MOST_PARTS:
        raise ArgumentError(f"`count` must be from 1 to {_MOST_PARTS}, not {count}")
    return [x], [x] * count


def _unstack_shapes(x: TensorSpec, *, axis: int, count: int) -> list[Shape]:
    if unify(x.shape[axis], count) is None:
        raise ShapeError(f"axis {axis} of {x} does not have {count} slices")
    return [x.shape[:axis] + x.shape[axis + 1 :]] * count


# Its gradient is one `stack`. Separate slices would each be padded with zeros, and then added.
UNSTACK: Op = define(
    "unstack",
    "x",
    attrs={"axis": INT, "count": INT},
    dtype=_unstack_dtypes,
    normalize=lambda x, axis, count: {"axis": normalize_axis(axis, len(x.shape)), "count": count},
    shape=_unstack_shapes,
    multiple=True,
    may_alias=True,
    widens=False,
    vjp=lambda step, *gs: [stack(list(map(or_zeros, gs, step.outputs)), axis=step.params["axis"])],
    jvp=lambda step, t: UNSTACK.outputs(t, **step.params),
    batch=next_axis,
    decomposition=_slices,
)


def unstack(x: Operand, /, *, axis: int = 0) -> tuple[Tensor, ...]:
    """The slices of `x` along an axis."""
    x = tensor_of(x)
    axis = checked_axis("unstack", axis, x.ndim)
    count = operator.index(x.shape[axis])
    cut = UNSTACK.outputs if active() and 1 < count <= _MOST_PARTS else _slices
    return cut(x, axis=axis, count=count)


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
