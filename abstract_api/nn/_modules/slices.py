"""Which leaves of a tree are one rank's slices of larger tensors.

That is static data of the tree, so gradients and whatever else mirrors it are known as slices too.
A slice that is taken out of such a tree is a *stray*: what it is a slice of is lost, but its shape
still tells it from a whole tensor, so that it can be refused.

`ab.distributed` makes slices; optimisers and checkpoints need only what is here.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

from abstract_api import tree as trees
from abstract_api._array import namespace as xp
from abstract_api._array.tensor import Tensor
from abstract_api._core.interfaces import AbstractContext
from abstract_api._support import pytrees
from abstract_api.errors import ArgumentError
from abstract_api.nn._modules.layout import Container, Layout, Leaf, Node, register_once

Pieces = Callable[[int, AbstractContext], Tensor]
"""Gives the slice of the rank with this number, on this device."""

# A slice is a vector behind these axes, which hardly any other tensor has. A shape is the one mark
# that passes through every elementwise op and every transform. Only the shapes of slices that this
# process has made count, so a program that shards nothing is never refused.
LEADING_AXES = 1, 1, 1, 1, 1
_shapes_in_use: set[tuple[int, ...]] = set()
ONLY_ITS_SHAPE = "If it is whole, and only has a slice's shape, drop one of its leading axes."


class Ranks(Hashable, Protocol):
    """Those among which tensors are divided."""

    @property
    def size(self) -> int:
        """How many there are."""

    def joined(self, x: Tensor, label: str) -> Tensor:
        """Every rank's `x`, joined along the last axis. `label` names the call in errors."""

    def divided(self, whole: Tensor) -> Tensor:
        """This rank's slice of a tensor that all have."""

    def assembled(self, pieces: Pieces, device: AbstractContext) -> Tensor:
        """A tensor of the slices that this process holds: one, or one for each part."""


class Slice(NamedTuple):
    """A tensor of `shape` is flattened, padded with zeros, and cut into a slice for each rank."""

    shape: tuple[int, ...]
    ranks: Ranks
    name: str
    """That of the parameter in the model that was sharded, which the ranks compare in a gather.

    So two layers differ in structure, and jit cannot run one's trace, and labels, for the other.
    """

    @property
    def count(self) -> int:  # type: ignore[override]
        """The elements of the whole tensor."""
        return math.prod(self.shape)

    @property
    def length(self) -> int:
        """The elements of a slice, with its padding."""
        return -(-self.count // self.ranks.size)

    @property
    def local_shape(self) -> tuple[int, ...]:
        """The shape of the slice itself."""
        return *LEADING_AXES, self.length

    def span(self, rank: int) -> tuple[int, int]:
        """Where a rank's slice starts and stops in the flattened tensor."""
        return min(rank * self.length, self.count), min((rank + 1) * self.length, self.count)

    def check(self, name: str, x: Any) -> None:
        """Raise unless `x`, the leaf called `name`, can be such a slice."""
        shape = getattr(x, "shape", None)
        if shape == self.local_shape:
            return
        if shape == self.shape:
            remedy = (
                "A sharded model takes no whole tensors. Make the change before "
                "distributed.shard_model, or to the model that gather_model gives."
            )
        else:
            remedy = "The leaves of a sharded model can be mapped only element by element. " + (
                "For a figure of each, build a dict of your own from named_parameters()."
                if shape == ()
                else "To scan or vmap over a module's parameters, name the module around it in "
                "shard_model's `blocks`."
            )
        raise ArgumentError(
            f"{name!r} should be a rank's slice of a tensor of shape {self.shape}, and have "
            f"shape {self.local_shape}, but is {getattr(x, 'spec', x)!s:.80}. {remedy}"
        )

    def unpadded(self, joined: Tensor) -> Tensor:
        """The whole tensor, from all slices end to end."""
        elements = joined if joined.size == self.count else joined[..., : self.count]
        return elements.reshape(self.shape)

    def without_padding(self, x: Tensor) -> list[Tensor]:
        """The slice `x` in runs, with zeros for whatever a map has made of its padding."""
        missing = self.length * self.ranks.size - self.count
        if not missing:
            return [x]
        # Only the end of a slice can be padding, and the rest need not be copied for it.
        edge = max(self.length - missing, 0)
        starts = xp.arange(self.ranks.size, device=x.device) * self.length
        places = self.ranks.divided(starts) + xp.arange(edge, self.length, device=x.device)
        end = xp.where(places < self.count, x[..., edge:], 0)
        return [x[..., :edge], end] if edge else [end]

    def whole(self, x: Tensor, subject: str) -> Tensor:
        """The tensor of which `x` is this rank's slice. Every rank must call it."""
        return self.unpadded(self.ranks.joined(x, f"{subject} of {self.name!r}"))


class SlicedDict(dict[str, Any]):
    """A dict of which the entries named in `slices` are slices."""

    slices: Mapping[str, Slice | None]


def with_slices(entries: dict[str, Any], slices: Mapping[str, Slice | None]) -> dict[str, Any]:
    """`entries`, as a tree that knows which of them are slices, if any are."""
    if not any(map(slices.get, entries)):
        return entries
    register_once(SlicedDict, _flatten, _unflatten)
    marked = SlicedDict(entries)
    marked.slices = slices
    return marked


class _Keys(NamedTuple):
    keys: tuple[str, ...]
    slices: tuple[Slice | None, ...]


def _flatten(entries: SlicedDict) -> tuple[Any, ...]:
    keys = tuple(sorted(entries))
    return [entries[key] for key in keys], _Keys(keys, tuple(map(entries.slices.get, keys))), keys


def _unflatten(static: _Keys, values: Any) -> dict[str, Any]:
    marked = SlicedDict(zip(static.keys, values, strict=True))
    marked.slices = dict(zip(static.keys, static.slices, strict=True))
    return marked


def slices_of(tree: Any) -> tuple[Slice | None, ...]:
    """For each leaf, what it is a slice of, or None if it is whole."""
    return _in_structure(trees.structure(tree))


def named_slices(tree: Any) -> dict[str, Slice]:
    """The leaves that are slices, by name."""
    slices = slices_of(tree)
    names = trees.names(tree) if any(slices) else []
    return {name: found for name, found in zip(names, slices, strict=False) if found}


def check_slices(tree: Any) -> None:
    """Raise if a tensor is marked as a slice, but has been reduced, reshaped or replaced."""
    slices = slices_of(tree)
    if any(slices):
        for name, x, cut in zip(trees.names(tree), trees.leaves(tree), slices, strict=True):
            if cut and isinstance(x, Tensor):
                cut.check(name, x)


def refuse_slices(subject: str, tree: Any, remedy: str) -> None:
    """Raise if any leaf is a slice."""
    for name in named_slices(tree):
        raise ArgumentError(f"{subject}: {name!r} is one rank's slice of a sharded model. {remedy}")
    refuse_stray_slices(subject, tree)


def note_slices(slices: Iterable[Slice]) -> None:
    """From now on, take a tensor that has the shape of one of these for a slice."""
    _shapes_in_use.update(cut.local_shape for cut in slices)


def has_shape_of_slice(x: object) -> bool:
    """Whether `x` is a slice, or was computed from one element by element."""
    shape = getattr(getattr(x, "spec", x), "shape", None) if _shapes_in_use else None
    return isinstance(shape, tuple) and shape in _shapes_in_use


def refuse_stray_slices(subject: str, tree: Any) -> None:
    """Raise if a leaf is a slice, and `tree` does not say of what."""
    if not _shapes_in_use:
        return
    for i, (x, cut) in enumerate(zip(trees.leaves(tree), slices_of(tree), strict=True)):
        if not cut and has_shape_of_slice(x):
            name = trees.names(tree)[i]
            raise ArgumentError(
                f"{subject}: {repr(name) if name else 'this tensor'} is one rank's slice of a "
                "sharded model, taken out of the tree that knows the other ranks' slices. Give the "
                "model or its gradients, a submodule of those, or a dict from named_parameters or "
                "nn.partition, from which you may delete entries. ab.tree.map keeps such a tree. "
                + ONLY_ITS_SHAPE
            )


@functools.lru_cache(256)
def _in_structure(structure: pytrees.PyTreeSpec) -> tuple[Slice | None, ...]:
    def found(cls: type, static: Any, children: tuple[list[Any], ...]) -> list[Any]:
        own = _in_layout(static) if isinstance(static, Layout) else [None] * len(children)
        own = list(static.slices) if isinstance(static, _Keys) else own
        return [inner or own[i] for i, child in enumerate(children) for inner in child]

    unknown: list[Any] = [[None]] * structure.num_leaves
    return tuple(structure.walk(unknown, found))


def _in_layout(layout: Layout) -> list[Slice | None]:
    if (slices := getattr(layout, "slices", None)) is not None:
        return list(slices)

    def of_slots(node: Node) -> Iterator[Slice | None]:
        if isinstance(node, Layout):  # An ordinary module may hold a sharded one.
            yield from _in_layout(node)
        elif isinstance(node, Container):
            for item in node.items:
                yield from of_slots(item)
        elif isinstance(node, Leaf):
            yield None

    each = (found for node in layout.fields.values() for found in of_slots(node))
    by_leaf = {number: found for number, found in zip(layout.slots, each, strict=True) if found}
    return list(map(by_leaf.get, range(len(layout.names))))
