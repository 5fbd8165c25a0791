"""Modules whose parameters are slices.

A sharded module is of a subclass of its own class, with the same names, ties and frozen flags. A
call of a *block* gathers all parameters in it, and calls the ordinary module that has them. Any
other code runs on the sharded module, whose submodules are sharded too, and whose own parameters
are gathered when they are read. So all of a model's code is right, and blocks only make it fast.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NoReturn

from abstract_api._array.tensor import Tensor, forbid_assignment
from abstract_api._core.specs import TensorSpec
from abstract_api._support import pytrees
from abstract_api.distributed._slicing import gather_all, gathered, refuse_pickling
from abstract_api.errors import ArgumentError
from abstract_api.nn._modules.layout import (
    Container,
    Layout,
    Leaf,
    ModuleBase,
    Node,
    layout_of,
    leaves_of,
)
from abstract_api.nn._modules.slices import Slice

Blocks = tuple[type, ...] | None
_ONLY_A_COPY = (
    "this is a gathered copy of a sharded model's parameter, so an assignment to it would be lost. "
    "Change the model before distributed.shard_model, or compute a new tensor, as in `w = w * 2`."
)


class ShardedLayout(Layout):
    """The layout of the ordinary module `whole`, with `slices` for its leaves."""

    def __init__(
        self, whole: Layout, slices: Sequence[Slice], blocks: Blocks, is_root: bool = True
    ) -> None:
        self.whole, self.slices, self._choice = whole, tuple(slices), (blocks, is_root)
        each = iter(whole.slots)

        def sharded(node: Node) -> Node:
            if isinstance(node, Layout):
                own = [slices[next(each)] for _ in node.names]
                return ShardedLayout(node, own, blocks, is_root=False)
            if isinstance(node, Container):
                return Container(node.shell, tuple([sharded(item) for item in node.items]))
            if isinstance(node, Leaf):
                next(each)
            return node

        fields = {name: sharded(node) for name, node in whole.fields.items()}
        super().__init__(
            _sharded_class(whole.cls), fields, whole.slots, whole.index, whole.frozen_leaves
        )
        self.array_fields = {name for name, node in fields.items() if any(_in(node, Leaf))}
        inner = [found for node in fields.values() for found in _in(node, ShardedLayout)]
        self.holds_blocks: bool = any(each.holds_blocks for each in inner)
        if blocks is None:
            self.holds_blocks |= _has_stack(fields) or (is_root and bool(inner))
        else:
            self.holds_blocks |= any(issubclass(each.cls, blocks) for each in inner)
            self.holds_blocks &= not issubclass(whole.cls, blocks)
        self._key = (*self._key, self.slices, self.holds_blocks)  # type: ignore[assignment]
        self._hash = hash(self._key)

    def like(self, whole: Layout) -> ShardedLayout:
        """This layout for a changed module that has the same parameters."""
        return ShardedLayout(whole, self.slices, *self._choice)

    def with_frozen(self, frozen: Collection[int]) -> Layout:
        return self.like(self.whole.with_frozen(frozen))

    def __reduce__(self) -> NoReturn:
        refuse_pickling()


def _in(node: Node, kind: Any) -> Iterator[Any]:
    """The nodes of this kind in a field, outside its submodules. Each counts as true."""
    if isinstance(node, kind):
        yield node or True
    elif isinstance(node, Container):
        for item in node.items:
            yield from _in(item, kind)


def _has_stack(fields: Mapping[str, Node]) -> bool:
    """Whether a container, or a `Sequential`, holds modules that are alike."""
    numbered = [node for name, node in fields.items() if name.isdecimal()]
    for nodes in numbered, *([node] for node in fields.values()):
        found = (each for node in nodes for each in _in(node, ShardedLayout))
        kinds = [(each.cls, *(cut.shape for cut in each.slices)) for each in found if each.slices]
        if len(set(kinds)) < len(kinds):
            return True
    return False


class Sharded(ModuleBase):
    """The first base of the class of a sharded module."""

    def __init_subclass__(cls) -> None:
        """The other base is a finished dataclass, and its hooks are not to run again."""

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Any:
        """`type(self)(...)` makes an ordinary module."""
        return cls.__bases__[1](*args, **kwargs)

    def __getattribute__(self, name: str) -> Any:
        value = super().__getattribute__(name)
        layout = super().__getattribute__("__dict__").get("_layout")
        if layout is None or name not in layout.array_fields:
            return value
        parts, structure = pytrees.flatten_down_to(ModuleBase, value)
        paths = (".".join([name, *path]) for path in pytrees.paths(structure))
        found = {
            i: layout.index[path]
            for i, path in enumerate(paths)
            if path in layout.index and isinstance(parts[i], Tensor)
        }
        wholes = gather_all(*_request(self, list(found.values())))
        for i, whole in zip(found, wholes, strict=True):
            parts[i] = forbid_assignment(whole, _ONLY_A_COPY)
        return structure.unflatten(parts)

    def __repr__(self) -> str:
        layout: Any = layout_of(self)
        pairs = zip(leaves_of(self), layout.slices, strict=True)
        specs = [TensorSpec(cut.shape, x.dtype) if hasattr(x, "dtype") else x for x, cut in pairs]
        return f"sharded {layout.whole.fill(specs)!r}"

    def replace(self, changes: Mapping[str, Any] | None = None, /, **fields: Any) -> Any:
        """A copy with other static values, or other slices."""
        layout: Any = layout_of(self)
        changed = layout.whole.fill(leaves_of(self)).replace(changes, **fields)
        new = layout_of(changed)
        if new.index != layout.index or whole_layout(new) != new:
            raise ArgumentError(
                "replace: a sharded model cannot gain, lose or untie parameters, or take other "
                "layers. Change the model before distributed.shard_model."
            )
        for name, cut, x in zip(layout.names, layout.slices, leaves_of(changed), strict=True):
            cut.check(name, x)
        return layout.like(new).fill(leaves_of(changed))


def _request(
    module: Any, numbers: Sequence[int]
) -> tuple[str, list[Tensor], list[Slice], list[bool]]:
    """The arguments with which to gather these leaves of a sharded module."""
    layout: Any = layout_of(module)
    leaves = leaves_of(module)
    for i in numbers:
        layout.slices[i].check(layout.names[i], leaves[i])
        if isinstance(leaves[i], TensorSpec):
            raise ArgumentError(
                f"{layout.names[i]!r} is a TensorSpec, which has no values. Fill the model with "
                "ab.load(path, like=model)."
            )
    return (
        "the gather",
        [leaves[i] for i in numbers],
        [layout.slices[i] for i in numbers],
        [i in layout.frozen_leaves for i in numbers],
    )


@functools.cache
def _sharded_class(cls: Any) -> type:
    # An error about two trees shows their classes, which must not look the same.
    name = f"{cls.__qualname__} (sharded)"
    members: dict[str, Any] = {"__module__": cls.__module__, "__qualname__": name}
    if any("__call__" in vars(base) for base in cls.__mro__):
        members["__call__"] = _gathering(cls.__call__)
    kind: Any = type(cls)
    return kind(cls.__name__, (Sharded, cls), members)  # type: ignore[no-any-return]


def _gathering(call: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(call)
    def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        layout: Any = layout_of(self)
        if layout.holds_blocks:
            return call(self, *args, **kwargs)
        with gathered(*_request(self, range(len(layout.names)))) as wholes:
            whole = layout.whole.fill(forbid_assignment(x, _ONLY_A_COPY) for x in wholes)
            return call(whole, *args, **kwargs)

    return __call__


def whole_layout(node: Any) -> Any:
    """A layout, or a part of one, with ordinary modules in place of the sharded ones."""
    if isinstance(node, ShardedLayout):
        return node.whole
    if isinstance(node, Container):
        return Container(node.shell, tuple(map(whole_layout, node.items)))
    if isinstance(node, Layout):
        fields = {name: whole_layout(inner) for name, inner in node.fields.items()}
        return Layout(node.cls, fields, node.slots, node.index, node.frozen_leaves)
    return node
