"""Working out the layout of a module from the values of its fields."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection, Hashable
from types import CellType, FunctionType, MethodType
from typing import Any

from abstract_api._core.host import is_array
from abstract_api._core.specs import TensorSpec
from abstract_api._support import pytrees
from abstract_api.errors import ArgumentError
from abstract_api.nn._modules.layout import (
    Container,
    Keys,
    Layout,
    Leaf,
    ModuleBase,
    Node,
    Static,
    layout_of,
    leaves_of,
    rebuilder,
)


def _is_bound_to_parameters(value: Any) -> bool:
    """Whether a static value would go on using a module's parameters after they were replaced."""
    if isinstance(value, MethodType):
        held = [value.__self__]
    elif isinstance(value, functools.partial):
        held = [value.func, *value.args, *value.keywords.values()]
    elif callable(value) and hasattr(value, "__wrapped__"):
        held = [value.__wrapped__]
    elif dataclasses.is_dataclass(value) and not isinstance(value, type | ModuleBase):
        held = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    elif isinstance(value, FunctionType):
        # A closure may well use a finished model as a constant, but not the one it belongs to.
        held = [x for cell in value.__closure__ or () for x in _contents(cell)]
        return any(isinstance(x, ModuleBase) and "_leaves" not in vars(x) for x in held)
    else:
        return False
    return any(
        bool(vars(x).get("_leaves", True))
        if isinstance(x, ModuleBase)
        else _is_bound_to_parameters(x)
        for x in held
    )


def _contents(cell: CellType) -> list[object]:
    try:
        return [cell.cell_contents]
    except ValueError:  # The variable has not been assigned yet.
        return []


def flatten_one_level(value: Any) -> tuple[list[str], list[Any], Any] | None:
    """The names and items of a container, and the structure of its immutable form, or None."""
    if isinstance(value, list):
        value = tuple(value)
    elif isinstance(value, dict):
        return list(map(str, value)), list(value.values()), Keys(tuple(value))
    # optree asks about the root first, and all below it are to count as leaves.
    visits = iter([False])
    items, structure = pytrees.load_optree().tree_flatten(
        value, is_leaf=lambda _: next(visits, True), none_is_leaf=True, namespace=pytrees.AS_WRITTEN
    )
    if structure.is_leaf():
        return None
    return [step for (step,) in pytrees.paths(structure)], items, structure


def build_layout(
    cls: type, fields: dict[str, Any], static: Collection[str], before: Any = None
) -> tuple[Layout, tuple[Any, ...]]:
    """The layout and leaves of a module with these fields, of which some are declared `static`.

    `before` is the module that this is a changed copy of. What was a leaf there, or tied or frozen,
    still is, even if it is not an array.
    """
    found = _LayoutBuilder(cls, before)
    nodes = {name: found.visit(name, value, name in static) for name, value in fields.items()}
    layout = Layout(cls, nodes, tuple(found.slots), found.index, frozenset(found.frozen))
    return layout, tuple(found.leaves)


class _LayoutBuilder:
    def __init__(self, cls: type, before: Any) -> None:
        self._cls = cls
        self._before = before
        self._earlier: dict[str, int] = {} if before is None else layout_of(before).index
        leaves = () if before is None else leaves_of(before)
        self._earlier_arrays = {id(leaf): (None, number) for number, leaf in enumerate(leaves)}
        self._numbers: dict[Hashable, int] = {}
        self.leaves: list[Any] = []
        self.slots: list[int] = []
        self.index: dict[str, int] = {}
        self.frozen: set[int] = set()

    def visit(self, name: str, value: Any, static: bool) -> Node:
        if not static and isinstance(value, ModuleBase):
            return self._submodule(name, value)
        if is_array(value) or isinstance(value, TensorSpec) or self._was_leaf(name, value):
            if not static:
                return self._leaf(name, value)
            if is_array(value):
                raise ArgumentError(
                    f"{self._cls.__name__}.{name} is static, and cannot hold an array. To keep a "
                    "parameter from training, use nn.freeze."
                )
        if not isinstance(value, ModuleBase) and (level := flatten_one_level(value)):
            steps, items, structure = level
            nodes = [
                self.visit(f"{name}.{step}", item, static)
                for step, item in zip(steps, items, strict=True)
            ]
            container = Container(structure, tuple(nodes))
            if type(value) is not tuple or not all(isinstance(node, Static) for node in nodes):
                return container
            value = rebuilder(container, iter(()))(())
        if _is_bound_to_parameters(value):
            raise ArgumentError(
                f"{self._cls.__name__}.{name} wraps or is bound to a module. As a static value, "
                "it would keep that module's first parameters, and they would never train. Hold "
                "the module itself, and write a method that transforms it, as in "
                "ab.remat(self.block)(x)."
            )
        try:
            hash(value)
        except TypeError:
            raise ArgumentError(
                f"{self._cls.__name__}.{name} is neither an array nor a tree, so it is static, and "
                f"must be hashable. A {type(value).__name__} is not: use a tuple, a frozenset, a "
                "dataclass with frozen=True, or if it holds arrays, a Module."
            ) from None
        return Static(value)

    def _was_leaf(self, name: str, value: Any) -> bool:
        return name in self._earlier and leaves_of(self._before)[self._earlier[name]] is value

    def _leaf(self, name: str, value: Any) -> Leaf:
        number = self._slot(name, value, name)
        self._name(name, number)
        if name in self._earlier and self._earlier[name] in layout_of(self._before).frozen_leaves:
            self.frozen.add(number)
        return Leaf()

    def _submodule(self, name: str, module: Any) -> Layout:
        layout = layout_of(module)
        numbers = [
            self._slot(f"{name}.{inner}", leaf, (id(module), inner))
            for inner, leaf in zip(layout.names, leaves_of(module), strict=True)
        ]
        for inner, i in layout.index.items():
            self._name(f"{name}.{inner}", numbers[i])
        self.frozen.update(numbers[i] for i in layout.frozen_leaves)
        return layout

    def _slot(self, name: str, value: Any, origin: Hashable) -> int:
        """Add a slot for `value`, and give its leaf's number. Only arrays are tied by identity."""
        identity = origin
        if self._was_leaf(name, value):
            identity = (None, self._earlier[name])
        elif is_array(value):
            identity = self._earlier_arrays.get(id(value), id(value))
        number = self._numbers.setdefault(identity, len(self.leaves))
        if number == len(self.leaves):
            self.leaves.append(value)
        self.slots.append(number)
        return number

    def _name(self, name: str, number: int) -> None:
        if name in self.index:
            raise ArgumentError(f"{self._cls.__name__} has two parameters named {name!r}")
        self.index[name] = number
