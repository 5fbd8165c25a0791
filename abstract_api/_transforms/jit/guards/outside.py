"""Reading the objects that exist before the call. Each read is made once, and leaves a guard."""

from __future__ import annotations

import itertools
import operator
import weakref
from collections.abc import Callable, Collection, Hashable, Mapping
from functools import partial
from types import ModuleType
from typing import Any

from abstract_api._array.tensor import Tensor
from abstract_api._transforms.jit.guards.checks import ABSENT, PLAIN, Guards, Read, attempt
from abstract_api._transforms.jit.guards.nodes import (
    MISSING,
    TENSOR,
    UNKNOWN,
    Existing,
    Node,
    Nodes,
)
from abstract_api._transforms.jit.guards.origins import is_built_in, is_ours

_MOST_CONSTANTS = 256
_WHOLE = object()


class Outside:
    """The nodes of existing objects. `fresh` ones were built for this trace, so need no guards."""

    def __init__(self, fresh: Collection[object]) -> None:
        self.guards = Guards()
        self._fresh = set(map(id, fresh))
        self._nodes: dict[int, Node] = {id(ABSENT): MISSING}
        self._known: dict[Hashable, Any] = {}

    def node(self, value: Any, name: str = "") -> Node:
        """The one node of an object. Messages use the `name` under which it was first found."""
        kind = type(value)
        if issubclass(kind, Tensor):
            return TENSOR
        if id(value) not in self._nodes:
            kind = value.__class__ if kind in weakref.ProxyTypes else kind
            immutable = id(value) in self._fresh or _is_immutable(value)
            self._nodes[id(value)] = Existing(value, kind, name or kind.__name__, immutable)
        return self._nodes[id(value)]

    def known(self, value: Any) -> Node | None:
        """The node of an object, if the walk has met it."""
        return self._nodes.get(id(value))

    def nodes(self, values: Collection[Any], name: str) -> Nodes:
        """The nodes of the items of a container, with `UNKNOWN` for a long list's numbers."""
        if len(values) <= _MOST_CONSTANTS:
            return {self.node(value, name) for value in values}
        plain = {kind for kind in set(map(type, values)) if issubclass(kind, PLAIN)}
        found = {self.node(value, name) for value in values if type(value) not in plain}
        return found | {UNKNOWN} if plain else found

    def once(self, key: Hashable, compute: Callable[[], Any]) -> Any:
        """`compute()`, or what that gave before for this key."""
        if key not in self._known:
            self._known[key] = compute()
        return self._known[key]

    def release(self) -> None:
        """Drop the user's objects now, as the nodes form cycles and wait for the collector."""
        for node in self._nodes.values():
            if isinstance(node, Existing) and node is not MISSING:
                node.value = None
        self._known.clear()
        self.guards = Guards()

    def reference(self, holder: Existing, key: Hashable, name: str, read: Read) -> Node:
        """Guard and return what `read` gives: the attribute or item `key` of `holder`."""
        get = attempt if holder.immutable else partial(self.guards.add_reference, name)
        return self.once((holder, key), lambda: self.node(get(read), name))  # type: ignore[no-any-return]

    def snapshot(self, holder: Existing, key: Hashable, read: Read) -> Any:
        """Guard and return what `read` gives: a summary of `holder`, built anew each time."""
        get = read if holder.immutable else partial(self.guards.add_snapshot, holder.name, read)
        return self.once((holder, key), get)

    def variable(self, holder: Existing, namespace: Any, name: str, label: str = "") -> Node:
        """An entry of the dict in which `holder` keeps its variables or attributes."""
        return self.reference(holder, name, label or name, partial(namespace.get, name, ABSENT))

    def sequence(self, holder: Existing) -> tuple[Any, ...]:
        """The items of a list, a set or the like, which is guarded whole."""
        iterate = inherited(holder.kind, "__iter__")
        read: Read = partial(tuple, holder.value)
        if iterate is not holder.kind.__iter__:  # type: ignore[attr-defined]
            read = lambda value=holder.value: tuple(iterate(value))  # type: ignore[misc]  # noqa: E731
        return self.snapshot(holder, _WHOLE, read)  # type: ignore[no-any-return]

    def mapping(self, holder: Existing, entries: Read | None = None) -> dict[Any, Any]:
        """A copy of a dict or the like, or else of `entries()`, which is guarded whole."""
        read = partial(_flat, holder.value) if entries is None else lambda: _flat(entries())
        flat = self.snapshot(holder, (_WHOLE, entries is None), read)
        half = len(flat) // 2
        return self.once(  # type: ignore[no-any-return]
            (id(flat), _WHOLE), lambda: dict(zip(flat[:half], flat[half:], strict=True))
        )


def inherited(kind: type, name: str) -> Any:
    """A special method as the class would have it without any overrides in Python."""
    methods = (vars(base).get(name) for base in kind.__mro__)
    return next(method for method in methods if type(method) is type(object.__init__))


def _flat(mapping: Mapping[Any, Any]) -> tuple[Any, ...]:
    if type(mapping) is dict:
        return (*mapping, *mapping.values())
    pairs = list(mapping.items())
    return tuple(itertools.chain(*(map(operator.itemgetter(i), pairs) for i in (0, 1))))


def is_module(value: Any) -> bool:
    """Whether `value` is an `nn.Module` that has been built, and so cannot be assigned to."""
    return any(base.__name__ == "ModuleBase" for base in type(value).__mro__) and (
        "_layout" in vars(value)
    )


def _is_immutable(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, type):
        return is_built_in(value) or is_ours(value.__module__)
    if issubclass(kind, ModuleType):
        return is_ours(vars(value).get("__name__"))
    if issubclass(kind, (tuple, frozenset)):
        return not kind.__dictoffset__
    is_frozen = getattr(vars(kind).get("__dataclass_params__"), "frozen", False)
    return is_module(value) or ((is_frozen or issubclass(kind, dict)) and is_ours(kind.__module__))
