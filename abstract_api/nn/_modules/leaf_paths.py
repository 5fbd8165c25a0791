"""The names of a tree's leaves, where a module gives a tied leaf more than one."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from abstract_api import tree as trees
from abstract_api._support import pytrees
from abstract_api.nn._modules.layout import layout_of
from abstract_api.nn._modules.module import Module


class LeafPath(NamedTuple):
    """A dotted name, and the leaf that it leads to."""

    name: str
    first_name: str
    """The leaf's name in `ab.tree.names`."""
    number: int
    """Its position in `ab.tree.leaves`."""


def leaf_paths(tree: Any) -> Iterator[LeafPath]:
    """Every path to a leaf of `tree`, depth first."""
    parts, structure = pytrees.flatten_down_to(Module, tree)
    count = 0
    for keys, part in zip(pytrees.paths(structure), parts, strict=True):
        if isinstance(part, Module):
            layout = layout_of(part)
            for name, number in layout.index.items():
                first = layout.names[number]
                yield LeafPath(".".join([*keys, name]), ".".join([*keys, first]), count + number)
        else:
            yield LeafPath(".".join(keys), ".".join(keys), count)
        count += len(trees.leaves(part))
