"""The values of the walk. A variable holds a set of nodes: all that it may be."""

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
    """An object, with what the function may store in it."""

    def __init__(self, kind: type, name: str = "") -> None:
        self.kind = kind
        self.name = name
        self.attributes: dict[str, Nodes] = {}
        self.items: Entries = {}
        self.escaped = False


class Real(Node):
    """An object that is there before the call. One that is `fixed` needs no guards."""

    def __init__(self, value: Any, kind: type, name: str, fixed: bool) -> None:
        super().__init__(kind, name)
        self.value = value
        self.fixed = fixed


class Made(Node):
    """All the objects that one step of the function makes."""

    is_literal = False
    """Whether it is a tuple or a slice that is written out, so that its length is known."""


class Routine(Node):
    """A callable that the function makes: a closure, a bound method, a partial."""

    def __init__(self, call: Callable[[Entries], Nodes]) -> None:
        super().__init__(object)
        self.call = call


UNKNOWN = Node(object)
"""Anything at all. If that is an object from outside, it has escaped."""
TENSOR = Node(Tensor)
"""Any tensor. The graph reads its value at each call."""
SPEAKER = Routine(lambda arguments: {UNKNOWN})
"""A method by which a logger speaks, which it does only while the function is traced."""
MISSING = Real(ABSENT, object, "", fixed=True)


def union(sets: Iterable[Nodes]) -> Nodes:
    """All the nodes in these sets."""
    return set().union(*sets)


def constants(nodes: Nodes) -> list[Any] | None:
    """The values of these nodes, or None unless all are known and cannot change."""
    found = list(map(_constant, nodes))
    return None if not found or any(value is ABSENT for value in found) else found


def _constant(node: Node) -> Any:
    if isinstance(node, Real):
        return node.value if _is_constant(node.value) else ABSENT
    if not (isinstance(node, Made) and node.is_literal):
        return ABSENT
    # Going only one level into tuples ends any cycle.
    parts = [
        _constant(part)
        if len(options) == 1 and (isinstance(part, Real) or _inner(part))
        else ABSENT
        for options in node.items.values()
        for part in list(options)[:1] or [UNKNOWN]
    ]
    if any(part is ABSENT for part in parts):
        return ABSENT
    return slice(*parts) if node.kind is slice else tuple(parts)


def _inner(node: Node) -> bool:
    return node.kind is slice and all(isinstance(x, Real) for x in union(node.items.values()))


def _is_constant(value: object) -> bool:
    if type(value) is slice:
        value = value.start, value.stop, value.step
    if type(value) is tuple:
        return all(map(_is_constant, value))
    return issubclass(type(value), (*PLAIN, Enum))
