"""The names of a tree's leaves, where a module gives a tied leaf more than one."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from abstract_api import tree as trees
from abstract_api._support import pytrees
from abstract_api.nn._modules.layout import layout_of
from abstract_api.nn._modules.module import Module


class Place(NamedTuple):
    """A dotted name, and the leaf that it leads to."""

    name: str
    first_name: str
    """The leaf's name in `ab.tree.names`."""
    number: int
    """Its position in `ab.tree.leaves`."""


def places(tree: Any) -> Iterator[Place]:
    """Every place in `tree` that holds a leaf, depth first."""
    parts, outline = pytrees.flatten_down_to(Module, tree)
    count = 0
    for steps, part in zip(pytrees.paths(outline), parts, strict=True):
        if isinstance(part, Module):
            layout = layout_of(part)
            for name, number in layout.index.items():
                first = layout.names[number]
                yield Place(".".join([*steps, name]), ".".join([*steps, first]), count + number)
        else:
            yield Place(".".join(steps), ".".join(steps), count)
        count += len(trees.leaves(part))
