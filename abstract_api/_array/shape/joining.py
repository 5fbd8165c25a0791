"""Joining tensors, and splitting them."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence

from abstract_api._array import namespace as xp
from abstract_api._array.define.arguments import checked_axis, sizes_agree
from abstract_api._array.define.inference import promoting
from abstract_api._array.define.op import Op, as_tensors, define, tensor_of
from abstract_api._array.define.rules import ForwardStep, linear, next_axis, or_zeros
from abstract_api._array.shape.manipulation import along, reshape, reshape_symbolic
from abstract_api._array.tensor import Operand, Tensor, as_view_of
from abstract_api._core.attributes import INT
from abstract_api._core.dims import Size
from abstract_api._core.dtypes import DType
from abstract_api._core.shapes import Shape, normalize_axis, unify
from abstract_api._core.specs import TensorSpec
from abstract_api._dispatch.scope import active
from abstract_api.errors import ArgumentError, ShapeError

__all__ = ["concat", "split", "stack", "unstack"]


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


def _concat_vjp(step: ForwardStep, g: Tensor) -> list[Tensor | None]:
    axis = step.params["axis"]
    edges = itertools.accumulate((x.shape[axis] for x in step.inputs), initial=0)
    return [
        reshape_symbolic(g[along(axis, slice(*edge))], x.shape) if wanted else None
        for x, edge, wanted in zip(step.inputs, itertools.pairwise(edges), step.wanted, strict=True)
    ]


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
            raise ShapeError(f"stack: {first.spec} and {x.spec} differ in shape")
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
    linear=True,
)


def unstack(x: Operand, /, *, axis: int = 0) -> tuple[Tensor, ...]:
    """The slices of `x` along an axis."""
    x = tensor_of(x)
    axis = checked_axis("unstack", axis, x.ndim)
    count = operator.index(x.shape[axis])
    cut = UNSTACK.outputs if active() and 1 < count <= _MOST_PARTS else _slices
    parts = enumerate(cut(x, axis=axis, count=count))
    return tuple(as_view_of(x, along(axis, i), part) for i, part in parts)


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
        raise ShapeError(f"split: cannot cut axis {axis} of {x.spec} into {count} equal parts")
    width = size // count
    parts = reshape(x, (*x.shape[:axis], count, width, *x.shape[axis + 1 :]))
    keys = (along(axis, slice(i * width, (i + 1) * width)) for i in range(count))
    return [as_view_of(x, *pair) for pair in zip(keys, unstack(parts, axis=axis), strict=True)]
