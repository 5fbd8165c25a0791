"""Subscripts, loops and methods of containers. A known key guards one item, else all."""

from __future__ import annotations

import operator
import os
from collections import ChainMap, UserDict, deque
from collections.abc import Hashable
from functools import partial
from types import GeneratorType, MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np

from abstract_api._support.cache import exact_key
from abstract_api._transforms.jit.guards import attributes
from abstract_api._transforms.jit.guards.checks import ABSENT, PLAIN
from abstract_api._transforms.jit.guards.contents import BUFFERS, fingerprint
from abstract_api._transforms.jit.guards.nodes import (
    ANYWHERE,
    MISSING,
    TENSOR,
    UNKNOWN,
    Created,
    Entries,
    Existing,
    Node,
    Nodes,
    constants,
    union,
)
from abstract_api._transforms.jit.guards.origins import INERT

if TYPE_CHECKING:
    from abstract_api._transforms.jit.guards.walk import Walk

MAPPINGS = dict, MappingProxyType, UserDict, ChainMap, type(os.environ)
_SEQUENCES = list, tuple, deque
_SETS = set, frozenset
_CONTAINERS = (*MAPPINGS, *_SEQUENCES, *_SETS)


def is_container(node: Node) -> bool:
    """Whether the walk knows where a node keeps its items."""
    return issubclass(node.kind, _CONTAINERS) or (
        isinstance(node, Created) and node.kind in (GeneratorType, slice)
    )


def is_array(node: Node) -> bool:
    """Whether a node is a buffer, or an array of NumPy's or of another library's."""
    if not isinstance(node, Existing) or issubclass(node.kind, INERT):
        return False
    return issubclass(node.kind, BUFFERS) or hasattr(node.kind, "__array__")


def _is_mapping(node: Node) -> bool:
    return issubclass(node.kind, MAPPINGS)


def stored_in(holder: Node, key: Hashable = ANYWHERE) -> Nodes:
    """What the function itself may have put under `key`."""
    if key is ANYWHERE:
        found = union(holder.items.values())
    else:
        found = holder.items.get(key, set()) | holder.items.get(ANYWHERE, set())
    return found | {UNKNOWN} if holder.escaped else found


def values(walk: Walk, holder: Node) -> Nodes:
    """All the items of a container, or all the values of a mapping."""
    if not isinstance(holder, Existing):
        return stored_in(holder) - {MISSING}
    outside = walk.outside

    def read() -> Nodes:
        items = (
            outside.mapping(holder).values() if _is_mapping(holder) else outside.sequence(holder)
        )
        return outside.nodes(items, f"{holder.name}[...]")

    return outside.once((holder, values), read) | stored_in(holder) - {MISSING}  # type: ignore[no-any-return]


def keys(walk: Walk, holder: Node) -> Nodes:
    """The keys of a mapping. Those that the function adds have escaped."""
    if not isinstance(holder, Existing):
        return {UNKNOWN}
    found = walk.outside.nodes(walk.outside.mapping(holder), f"a key of {holder.name}")
    return found | {UNKNOWN} if holder.items or holder.escaped else found


def entries(walk: Walk, holder: Node) -> Entries:
    """The items of a container by their keys, as `*` and `**` pass them."""
    if isinstance(holder, Created) and holder.kind in (tuple, list, dict) and not holder.escaped:
        return holder.items
    if isinstance(holder, Existing) and holder.kind in (tuple, dict) and not holder.items:
        outside = walk.outside
        found = outside.mapping(holder) if holder.kind is dict else dict(enumerate(holder.value))
        return {key: {outside.node(value, str(key))} for key, value in found.items()}
    if _is_mapping(holder):
        return {ANYWHERE: values(walk, holder) | {UNKNOWN}}
    if hasattr(holder.kind, "keys"):
        walk.escape({holder})
    return {ANYWHERE: iterate(walk, holder)}


def iterate(walk: Walk, holder: Node) -> Nodes:
    """What a loop over `holder` gets."""
    if attributes.overrides(walk, holder, "__iter__"):
        iterators = attributes.special(walk, holder, "__iter__")
        return union(advance(walk, x) for x in iterators if x is not holder or _has_next(x))
    if is_container(holder):
        return keys(walk, holder) if _is_mapping(holder) else values(walk, holder)
    if _has_next(holder):
        return advance(walk, holder)
    if hasattr(holder.kind, "__iter__") or hasattr(holder.kind, "__getitem__"):
        walk.escape({holder})
    return {UNKNOWN}


def _has_next(node: Node) -> bool:
    return hasattr(node.kind, "__next__")


def advance(walk: Walk, iterator: Node) -> Nodes:
    """`next(iterator)`."""
    if attributes.overrides(walk, iterator, "__next__"):
        return attributes.special(walk, iterator, "__next__")
    if isinstance(iterator, Existing) and _has_next(iterator):
        walk.cannot_guard(iterator.name)
    if isinstance(iterator, Created) and is_container(iterator):
        return values(walk, iterator)
    walk.escape({iterator})
    return {UNKNOWN}


def unpack(walk: Walk, holder: Node, position: int) -> Nodes:
    """One of the values in `a, b = holder`."""
    if issubclass(holder.kind, tuple) and not attributes.overrides(walk, holder, "__iter__"):
        return _entry(walk, holder, position) - {MISSING}
    return iterate(walk, holder)


def _entry(walk: Walk, holder: Node, key: Any) -> Nodes:
    """The item of a container under a known key, with `MISSING` if there may be none."""
    # The function may have moved the items of a list that it stores into.
    is_placed = _is_mapping(holder) or (holder.kind is tuple and key >= 0)
    stored = stored_in(holder, key if is_placed else ANYWHERE)
    if not isinstance(holder, Existing):
        return stored | {MISSING}
    if _is_mapping(holder):
        get = dict.get if issubclass(holder.kind, dict) else holder.kind.get  # type: ignore[attr-defined]
        read = partial(get, holder.value, key, ABSENT)
    else:
        if holder in walk.appended:
            values(walk, holder)  # Guard it whole, as an append changes what an index finds.
        kind: Any = next(kind for kind in _SEQUENCES if issubclass(holder.kind, kind))
        read = partial(kind.__getitem__, holder.value, key)
    label = f"{holder.name}[{key!r}]"
    return stored | {walk.outside.reference(holder, exact_key(key), label, read)}


def _known_keys(holder: Node, key: Nodes) -> list[Any] | None:
    """The keys, if they are known and are of the kind that picks one item of `holder`."""
    known = constants(key) or [slice(None)]
    if _is_mapping(holder) or issubclass(holder.kind, _SETS):
        parts = [part for x in known for part in (x if type(x) is tuple else [x])]
        return None if slice in map(type, parts) else known
    is_index = issubclass(holder.kind, _SEQUENCES) and all(isinstance(x, int) for x in known)
    return known if is_index else None


def lookup(walk: Walk, holder: Node, key: Nodes) -> Nodes:
    """`holder[key]` as a built-in container does it, with `MISSING` if there may be none."""
    if (known := _known_keys(holder, key)) and not issubclass(holder.kind, _SETS):
        return union(_entry(walk, holder, each) for each in known)
    walk.escape(key)
    found = values(walk, holder) | {MISSING}
    if not _is_mapping(holder) and any(x is UNKNOWN or x.kind is slice for x in key):
        # Made by the statement and not by `holder`, or `w = w[1:]` would give new nodes for ever.
        part = walk.created((walk.at, slice), list)
        walk.put(part, ANYWHERE, found - {MISSING})
        return found | {part} if any(x.kind is not slice for x in key) else {part}
    return found


def item(walk: Walk, holder: Node, key: Nodes) -> Nodes:
    """`holder[key]`."""
    if attributes.overrides(walk, holder, "__getitem__"):
        return attributes.special(walk, holder, "__getitem__", key)
    if is_container(holder):
        return _with_default(walk, holder, key)
    if not _guard_part(walk, holder, key):
        walk.escape(key | {holder})
    return {UNKNOWN}


def _with_default(walk: Walk, holder: Node, key: Nodes) -> Nodes:
    found = lookup(walk, holder, key)
    if MISSING in found and attributes.overrides(walk, holder, "__missing__"):
        found |= attributes.special(walk, holder, "__missing__", key)
    elif MISSING in found and hasattr(holder.kind, "__missing__"):
        walk.escape(attributes.load(walk, holder, "default_factory"))
        found.add(UNKNOWN)
    return found - {MISSING}


def _guard_part(walk: Walk, holder: Node, key: Nodes) -> bool:
    """For a NumPy array and a known key, guard just the part selected. Returns whether it did."""
    known = constants(key)
    if not (known and isinstance(holder, Existing) and holder.kind in (np.ndarray, np.memmap)):
        return False
    array = holder.value
    for each in known:
        walk.outside.snapshot(holder, exact_key(each), lambda key=each: fingerprint(array[key]))  # type: ignore[misc]
    return not array.dtype.hasobject


def store(walk: Walk, holder: Node, key: Nodes, stored: Nodes) -> None:
    """`holder[key] = value`. The old value is guarded, so an assignment that changes it shows."""
    name = "__delitem__" if MISSING in stored else "__setitem__"
    if attributes.overrides(walk, holder, name):
        attributes.special(walk, holder, name, key, stored - {MISSING})
    elif is_container(holder):
        _put(walk, holder, key, stored)
    else:
        walk.escape(stored if _guard_part(walk, holder, key) else stored | key | {holder})


def _put(walk: Walk, holder: Node, key: Nodes, stored: Nodes) -> None:
    known = _known_keys(holder, key)
    if not _is_mapping(holder) and (not known or MISSING in stored):
        walk.escape(stored | key | {holder})
        return
    lookup(walk, holder, key)
    for each in known if known and _is_mapping(holder) else [ANYWHERE]:
        walk.put(holder, each, stored)


def contains(walk: Walk, holder: Node, key: Nodes) -> Nodes:
    """`key in holder`."""
    if attributes.overrides(walk, holder, "__contains__"):
        return attributes.special(walk, holder, "__contains__", key)
    known = None if issubclass(holder.kind, _SEQUENCES) else _known_keys(holder, key)
    if not (known and isinstance(holder, Existing)):
        walk.escape(key | (keys(walk, holder) if _is_mapping(holder) else {holder}))
        return {UNKNOWN}
    found = {UNKNOWN} if holder.items or holder.escaped else set()
    for each in known:
        read = partial(operator.contains, holder.value, each)
        found.add(walk.outside.reference(holder, ("in", exact_key(each)), holder.name, read))
    return found


def length(walk: Walk, holder: Node) -> Nodes:
    """`len(holder)`."""
    if attributes.overrides(walk, holder, "__len__"):
        return attributes.special(walk, holder, "__len__")
    if isinstance(holder, Existing) and (is_container(holder) or is_array(holder)):
        if holder.kind is not np.ndarray or holder.value.ndim:
            walk.outside.snapshot(holder, len, partial(len, holder.value))
    elif not is_container(holder):
        walk.escape({holder})
    return {UNKNOWN}


def truth(walk: Walk, holder: Node) -> Nodes:
    """`bool(holder)`."""
    if holder is UNKNOWN or holder is TENSOR:
        return {UNKNOWN}
    name = next((name for name in ("__bool__", "__len__") if hasattr(holder.kind, name)), None)
    if name is None:
        return {walk.constant(True)}
    if attributes.overrides(walk, holder, name):
        walk.escape(attributes.special(walk, holder, name))
    elif isinstance(holder, Existing) and issubclass(holder.kind, PLAIN):
        return {walk.constant(bool(holder.value))}
    elif isinstance(holder, Existing) and is_container(holder):
        found = walk.outside.reference(holder, bool, holder.name, partial(bool, holder.value))
        return {UNKNOWN} if holder.items or holder.escaped else {found}
    elif not is_container(holder):
        walk.escape({holder})
    return {UNKNOWN}


def method(walk: Walk, holder: Node, name: str, arguments: Entries) -> Nodes:
    """Call a built-in method of a container."""
    given = [arguments[i] - {MISSING} for i in range(len(arguments)) if i in arguments]
    is_mapping, site = _is_mapping(holder), (holder, name)
    is_dict = issubclass(holder.kind, dict)
    is_plain = is_dict or not attributes.overrides(walk, holder, "__getitem__")
    match name, given if len(given) == len(arguments) and is_plain else None:
        case "append" | "extend", [added]:
            # A list that is not read needs no guard.
            walk.grow(walk.appended, {holder})
            items = added if name == "append" else union(iterate(walk, x) for x in added)
            walk.put(holder, ANYWHERE, items)
            return {walk.constant(None)}
        case "__getitem__", [key]:
            return _with_default(walk, holder, key)
        case "get", [key, *default] if is_mapping:
            found = lookup(walk, holder, key)
            if MISSING in found or UNKNOWN in found:
                found |= default[0] if default else {walk.constant(None)}
            return found - {MISSING}
        case "setdefault", [key, default] if is_mapping:
            _put(walk, holder, key, default)
            return lookup(walk, holder, key) - {MISSING}
        case "keys" | "values", [] if is_mapping:
            return walk.listed(site, (keys if name == "keys" else values)(walk, holder))
        case "items", [] if is_mapping:
            return walk.zipped(site, keys(walk, holder), values(walk, holder))
    walk.escape(union(arguments.values()) | {holder})
    return {UNKNOWN}
