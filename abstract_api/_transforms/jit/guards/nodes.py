"""The abstract values of the walk. A variable holds a set of nodes: all that it may be."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from enum import Enum
from typing import Any

from abstract_api._array.tensor import Tensor
from abstract_api._transforms.jit.guards.checks import ABSENT, PLAIN

Nodes = set["Node"]
Entries = dict[Hashable, Nodes]
"""The items of a container, or the arguments of a call, by position or by key."""
ANYWHERE = object()
"""The key of entries whose own key is not known."""


class Node:
    """An object of the class `kind`, and the attributes and items that may be stored in it."""

    def __init__(self, kind: type, name: str = "") -> None:
        self.kind = kind
        self.name = name
        self.attributes: dict[str, Nodes] = {}
        self.items: Entries = {}
        self.escaped = False


class Existing(Node):
    """An object that exists before the call. One that is `immutable` needs no guards."""

    def __init__(self, value: Any, kind: type, name: str, immutable: bool) -> None:
        super().__init__(kind, name)
        self.value = value
        self.immutable = immutable


class Created(Node):
    """All the objects that one statement of the function creates."""

    is_literal = False
    """Whether it is a tuple or a slice that is written out, so that its length is known."""


class Routine(Node):
    """A callable that the function makes: a closure, a bound method, a partial."""

    def __init__(self, call: Callable[[Entries], Nodes]) -> None:
        super().__init__(object)
        self.call = call


UNKNOWN = Node(object)
"""Any value. If it is an existing object, that has escaped, and so is guarded already."""
TENSOR = Node(Tensor)
"""Any tensor. The graph reads its value at each call."""
LOG_METHOD = Routine(lambda arguments: {UNKNOWN})
"""A logger's `info` or the like. It logs only during the trace, so needs no guard."""
MISSING = Existing(ABSENT, object, "", immutable=True)
"""In the result of a lookup: there may be no such attribute or item."""


def union(sets: Iterable[Nodes]) -> Nodes:
    """All the nodes in these sets."""
    return set().union(*sets)


def constants(nodes: Nodes) -> list[Any] | None:
    """The values of these nodes, or None unless all are known and cannot change."""
    found = list(map(_constant, nodes))
    return None if not found or any(value is ABSENT for value in found) else found


def _constant(node: Node) -> Any:
    if isinstance(node, Existing):
        return node.value if _is_constant(node.value) else ABSENT
    if not (isinstance(node, Created) and node.is_literal):
        return ABSENT
    # Going only one level into tuples ends any cycle.
    parts = [
        _constant(part)
        if len(options) == 1 and (isinstance(part, Existing) or _is_plain_slice(part))
        else ABSENT
        for options in node.items.values()
        for part in list(options)[:1] or [UNKNOWN]
    ]
    if any(part is ABSENT for part in parts):
        return ABSENT
    return slice(*parts) if node.kind is slice else tuple(parts)


def _is_plain_slice(node: Node) -> bool:
    return node.kind is slice and all(isinstance(x, Existing) for x in union(node.items.values()))


def _is_constant(value: object) -> bool:
    if type(value) is slice:
        value = value.start, value.stop, value.step
    if type(value) is tuple:
        return all(map(_is_constant, value))
    return issubclass(type(value), (*PLAIN, Enum))
