"""`vmap`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from abstract_api import tree
from abstract_api._array import namespace as xp
from abstract_api._array.define.arguments import checked_axis, checked_count, sizes_agree
from abstract_api._array.shape.manipulation import reshape_symbolic
from abstract_api._array.tensor import Tensor
from abstract_api._core.dims import Size
from abstract_api._core.hidden_arrays import refuse_hidden_arrays
from abstract_api._core.promotion import SCALAR_TYPES
from abstract_api._dispatch.scope import placement, restoring_scope
from abstract_api._support import pytrees
from abstract_api._transforms.base.devices import first_device
from abstract_api._transforms.base.higher_order import Tensors
from abstract_api._transforms.base.leaves import (
    as_array,
    function_name,
    on_device,
    with_tensors,
)
from abstract_api._transforms.batch.context import run_batched
from abstract_api.errors import ArgumentError, ShapeError

_P = ParamSpec("_P")
_R = TypeVar("_R")


def vmap(
    f: Callable[_P, _R], in_axes: Any = 0, out_axes: Any = 0, *, axis_size: Size | None = None
) -> Callable[_P, _R]:
    """The function that applies `f` to each slice of its arguments, all at once.

    `in_axes` is the axis to map over, or None for an argument that all slices share. It may also be
    a tuple with one entry for each positional argument, and each entry a tree. Keyword arguments
    are mapped over their first axis. `out_axes` says likewise where that axis goes in the results.
    """
    subject = f"vmap of {function_name(f)}"
    in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes

    @functools.wraps(f, updated=())
    @restoring_scope
    def mapped(*args: Any, **kwargs: Any) -> Any:
        axes = _axes(subject, "in_axes", in_axes, args) + [0] * len(tree.leaves(kwargs))
        leaves, structure = tree.flatten((args, kwargs))
        # A callable, such as a model that is no tree, is meant to be shared.
        data = (x for x, axis in zip(leaves, axes, strict=True) if axis is not None)
        refuse_hidden_arrays(subject, (x for x in data if not callable(x)))
        device = first_device(subject, map(as_array, leaves)) or placement()
        leaves = with_tensors(leaves, device)
        positions = [i for i, axis in enumerate(axes) if axis is not None and _numeric(leaves[i])]
        inputs = [_to_front(subject, on_device(leaves[i], device), axes[i]) for i in positions]
        size = _common_size(subject, inputs, axis_size)
        results: Any = None

        def flat(*lanes: Tensor) -> Tensors:
            nonlocal results
            given = dict(zip(positions, lanes, strict=True))
            arguments: Any = structure.unflatten(given.get(*pair) for pair in enumerate(leaves))
            results = f(*arguments[0], **arguments[1])
            return [on_device(y, device) for y in tree.leaves(results) if _numeric(y)]

        inputs = [reshape_symbolic(x, (size, *x.shape[1:])) for x in inputs]
        found = zip(*run_batched(flat, inputs, [True] * len(inputs), size, device), strict=True)
        outputs, treedef = tree.flatten(results)
        return treedef.unflatten(
            _placed(subject, *next(found), axis, size) if _numeric(y) else y
            for y, axis in zip(outputs, _axes(subject, "out_axes", out_axes, results), strict=True)
        )

    return mapped


def _numeric(leaf: object) -> bool:
    return isinstance(leaf, SCALAR_TYPES) or as_array(leaf) is not None


def _axes(subject: str, name: str, axes: Any, values: Any) -> list[Any]:
    try:
        return pytrees.broadcast_prefix(axes, values)
    except ValueError:
        raise ArgumentError(
            f"{subject}: {name} must be an int, None, or a tree of them that fits "
            f"{pytrees.format_structure(tree.structure(values))}; not {axes!r:.200}"
        ) from None


def _to_front(subject: str, x: Tensor, axis: Any) -> Tensor:
    if not x.ndim:
        raise ShapeError(
            f"{subject}: a {x.spec} has no axis to map over. Pass it by position, with "
            "None in in_axes."
        )
    axis = checked_axis(subject, axis, x.ndim)
    return xp.moveaxis(x, axis, 0) if axis else x


def _common_size(subject: str, inputs: Tensors, axis_size: Size | None) -> Any:
    sizes = [] if axis_size is None else [checked_count(subject, "axis_size", axis_size)]
    sizes += [x.shape[0] for x in inputs]
    if not sizes:
        raise ArgumentError(f"{subject}: no array is mapped over, so it needs `axis_size`")
    if not all(sizes_agree(x, sizes[:1], x.shape[:1]) for x in inputs):
        raise ShapeError(f"{subject}: the mapped axes must have one size, but have {sizes}")
    return sizes[0]


def _placed(subject: str, y: Tensor, batched: bool, axis: Any, size: Size) -> Tensor:
    if axis is None:
        if batched:
            raise ArgumentError(f"{subject}: out_axes is None for a result that differs by lane")
        return y
    y = y if batched else xp.broadcast_to(y, (size, *y.shape))
    axis = checked_axis(subject, axis, y.ndim)
    return xp.moveaxis(y, 0, axis) if axis else y
