"""Taking the tensors out of a tree, so that a transform can work on a flat list of them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from abstract_api import tree
from abstract_api._array.define.arguments import sizes_agree
from abstract_api._array.define.op import wrap
from abstract_api._array.shape.manipulation import reshape_symbolic
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.interfaces import AbstractContext
from abstract_api._core.promotion import SCALAR_TYPES
from abstract_api._support import pytrees
from abstract_api._transforms.base.leaves import array_for, on_device, with_tensors
from abstract_api.errors import ArgumentError, DTypeError, ShapeError

_HOLE: Any = object()


class TreeTemplate:
    """A treedef and the static leaves of a tree, with a hole for each tensor."""

    def __init__(
        self, structure: pytrees.PyTreeSpec, leaves: Sequence[Any], holes: Sequence[bool] = ()
    ) -> None:
        """`holes` flags the leaves to take out, if those are not just the tensors."""
        self._structure = structure
        holes = holes or [isinstance(leaf, Tensor) for leaf in leaves]
        self._leaves = [_HOLE if hole else leaf for leaf, hole in zip(leaves, holes, strict=True)]

    @classmethod
    def of(
        cls, value: Any, device: AbstractContext, *, numbers: bool = False
    ) -> tuple[TreeTemplate, list[Tensor]]:
        """Take `value` apart. Its arrays, and its `numbers` if asked, go to `device` as tensors."""
        leaves, structure = tree.flatten(value)
        leaves = [
            on_device(leaf, device) if numbers and isinstance(leaf, SCALAR_TYPES) else leaf
            for leaf in with_tensors(leaves, device)
        ]
        tensors = [wrap(leaf.handle) for leaf in leaves if isinstance(leaf, Tensor)]
        return cls(structure, leaves), tensors

    def tangents(self, tensors: Sequence[Any]) -> Any:
        """Like `filled`, with 0 for the derivative of each number."""
        zeroed = [0.0 if isinstance(leaf, SCALAR_TYPES) else leaf for leaf in self._leaves]
        return TreeTemplate(self._structure, zeroed).filled(tensors)

    def filled(self, tensors: Sequence[Any]) -> Any:
        """The tree, with the first of `tensors` in the holes."""
        remaining = iter(tensors)
        leaves = [next(remaining) if leaf is _HOLE else leaf for leaf in self._leaves]
        return self._structure.unflatten(leaves)

    def tensors_in(self, subject: str, other: Any) -> list[Any]:
        """What the tree `other` has where this one has holes. None may stand for a subtree."""
        try:
            found = pytrees.broadcast_prefix(
                other, self._structure.unflatten([0] * len(self._leaves))
            )
        except ValueError:
            found = None
        if found is None or sum(x is not None for x in found) != len(tree.leaves(other)):
            raise ArgumentError(
                f"{subject} must have the structure {pytrees.format_structure(self._structure)}, "
                f"not {pytrees.format_structure(tree.structure(other))}"
            )
        return [x for x, leaf in zip(found, self._leaves, strict=True) if leaf is _HOLE]


def shaped_like(subject: str, values: Sequence[Any], like: Sequence[Tensor]) -> list[Tensor | None]:
    """`values` as tangents or cotangents of these tensors. An integer tensor has none."""
    found: list[Tensor | None] = []
    for value, x in zip(values, like, strict=True):
        if value is None or x.dtype not in dt.FLOATING:
            found.append(None)
            continue
        t = on_device(array_for(value, x.spec), x.device)
        fault = f"{subject} must be like their values, but a {x.spec} got {t.spec}"
        if t.dtype is not x.dtype:
            raise DTypeError(fault)
        if not sizes_agree(t, t.shape, x.shape):
            raise ShapeError(fault)
        found.append(reshape_symbolic(t, x.shape))
    return found
