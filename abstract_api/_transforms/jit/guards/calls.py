"""Calls. The user's code is entered, and what is given to any other code escapes."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Hashable
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType, MethodWrapperType, ModuleType
from typing import TYPE_CHECKING, Any

from abstract_api._transforms.jit.guards import attributes, containers, escapes, models, origins
from abstract_api._transforms.jit.guards.checks import ABSENT, PLAIN
from abstract_api._transforms.jit.guards.contents import cached_results, still_cached
from abstract_api._transforms.jit.guards.nodes import (
    ANYWHERE,
    MISSING,
    UNKNOWN,
    Entries,
    Existing,
    Node,
    Nodes,
    Routine,
    union,
)

if TYPE_CHECKING:
    from abstract_api._transforms.jit.guards.walk import Walk

_CACHED = type(functools.cache(abs))
_MOST_POSITIONS = 64  # A function that passes on its `*args` after one more may call itself.
# The modules that define the wrappers which `grad`, `vmap` and the like return.
_TRANSFORMS_WRAPPERS = "abstract_api._transforms", "abstract_api._dispatch.scope"
_DEEPEST_SETTINGS = 2


def after(first: list[Nodes], arguments: Entries) -> Entries:
    """These arguments, with the positional ones `first` in front."""
    joined: Entries = dict(enumerate(first))
    for key, nodes in arguments.items():
        if isinstance(key, int):
            key = key + len(first) if key < _MOST_POSITIONS else ANYWHERE
        joined[key] = joined.get(key, set()) | nodes
    return joined


def call(walk: Walk, callee: Node, arguments: Entries, site: Hashable) -> Nodes:
    """What a call may return. `site` tells the objects that it makes from those of other calls."""
    if isinstance(callee, Routine):
        return callee.call(arguments)
    walk.followed.adopt(callee.kind)
    if attributes.overrides(walk, callee, "__call__"):
        return walk.call(attributes.load(walk, callee, "__call__"), arguments, site)
    if not isinstance(callee, Existing):
        return _opaque_call(walk, arguments, callee)
    value, kind, node = callee.value, callee.kind, walk.outside.node
    if not callable(value):
        return set()
    if (modelled := models.call(walk, value, arguments, site)) is not None:
        return modelled
    if kind is FunctionType:
        return _function(walk, callee, arguments, site)
    if kind is MethodType:
        _note_unguardable(walk, value, arguments)
        instance = node(value.__self__, "self")
        if containers.is_container(instance) and value.__module__ not in walk.followed:
            return containers.method(walk, instance, value.__name__, arguments)
        return walk.call({node(value.__func__)}, after([{instance}], arguments), site)
    if issubclass(kind, partial):
        named = containers.entries(walk, node(value.keywords, f"{callee.name}.keywords"))
        given = after([{node(x)} for x in value.args], {**named, **arguments})
        return walk.call({node(value.func, callee.name)}, given, site)
    if kind is _CACHED:
        return _cached(walk, callee, arguments, site)
    if issubclass(kind, weakref.ref):
        return {walk.outside.reference(callee, weakref.ref, callee.name, value)}
    if issubclass(kind, type) and value in walk.followed:
        return _construct(walk, callee, arguments, site)
    is_named = issubclass(kind, type) or attributes.defined(kind, "__name__") is not ABSENT
    if is_named and _note_unguardable(walk, value, arguments):
        # If the callee escaped, it would count as called even where the trace skips this line.
        return _opaque_call(walk, arguments)
    if type(method := attributes.defined(kind, "__call__")) is FunctionType:
        walk.call({node(method)}, after([{callee}], arguments), site)
    owner = value.__self__ if kind in (BuiltinFunctionType, MethodWrapperType) else None
    if owner is not None and not isinstance(owner, ModuleType | type):
        instance = node(owner, callee.name)
        if containers.is_container(instance):
            return containers.method(walk, instance, value.__name__, arguments)
        return _opaque_call(walk, after([{instance}], arguments))
    return _opaque_call(walk, arguments, callee)


def _opaque_call(walk: Walk, arguments: Entries, *others: Node) -> Nodes:
    walk.escape(union(arguments.values()).union(others))
    return {UNKNOWN}


def _note_unguardable(walk: Walk, routine: Any, arguments: Entries) -> bool:
    """Watch the generators that a call may draw from, and tell whether it is unguardable."""
    name = origins.full_name(routine)
    seeds = union(arguments.values())
    has_seed = bool(seeds) and not any(x.kind is type(None) for x in seeds)
    module = name.removesuffix(f".{getattr(routine, '__qualname__', '')}")
    escapes.watch_global_generators(walk, module)
    if module in walk.followed or not origins.is_unrepeatable(name, has_seed):
        return False
    walk.calls_unrepeatable(f"{name.rpartition('.')[2]}()")
    return True


def _function(walk: Walk, callee: Existing, arguments: Entries, site: Hashable) -> Nodes:
    function, node = callee.value, walk.outside.node
    module = str(function.__globals__.get("__name__"))
    walk.followed.adopt(module)
    if module in walk.followed:
        return walk.enter(callee, arguments)
    _note_unguardable(walk, function, arguments)
    if "__wrapped__" in vars(function):
        # `singledispatch` keeps the other functions that it may call in a registry.
        inner = [function.__wrapped__, *vars(function).get("registry", {}).values()]
        if module.startswith(_TRANSFORMS_WRAPPERS):
            escapes.flatten(walk, union(arguments.values()))
        walk.escape(walk.call({node(x, callee.name) for x in inner}, arguments, site))
        return {UNKNOWN}
    if not origins.is_ours(module) and not origins.is_standard(module):
        walk.outside.once((callee, _settings), partial(_settings, walk, function, 0))
    held = [walk.cell(cell, callee.name, guarded=False) for cell in function.__closure__ or ()]
    return _opaque_call(walk, arguments, *held)


def _settings(walk: Walk, function: FunctionType, depth: int) -> None:
    """Guard the numbers and flags that a function of another package names.

    They may be globals, or in a global object or dict. Its other globals are mostly caches.
    """
    outside, names = walk.outside, function.__code__.co_names
    module: Any = outside.node(function.__globals__)
    for name in names:
        value = module.value.get(name, ABSENT)
        if type(value) is FunctionType:
            is_own = origins.package_of(value.__module__) == origins.package_of(function.__module__)
            if is_own and depth < _DEEPEST_SETTINGS:
                _settings(walk, value, depth + 1)
        elif _is_setting(value):
            walk.escape({outside.variable(module, module.value, name)})
        elif not callable(value):
            namespace = attributes.namespace_of(value)
            for member in names:
                if _is_setting(namespace.get(member, ABSENT)):
                    holder = outside.variable(module, module.value, name)
                    walk.escape(attributes.load(walk, holder, member))


def _is_setting(value: object) -> bool:
    parts = list(value.values()) if type(value) is dict else [value]
    return bool(parts) and all(issubclass(type(part), PLAIN) for part in parts)


def _cached(walk: Walk, callee: Existing, arguments: Entries, site: Hashable) -> Nodes:
    """Guard the cache of an `lru_cache` and not its code, since a miss changes the cache."""
    function, guards = callee.value, walk.outside.guards
    if origins.is_ours(getattr(function, "__module__", None)):
        return _opaque_call(walk, arguments)
    if function.cache_info().maxsize == 0:
        return walk.call({walk.outside.node(function.__wrapped__)}, arguments, site)

    def guard() -> Nodes:
        name, results = callee.name, partial(cached_results, function)
        guards.add_during_trace(name, results, lambda a, b: len(a) == len(b) and still_cached(a, b))
        return walk.outside.nodes(guards.add_snapshot(name, results, still_cached), name)

    # The arguments are hashed, which reads nothing of an object that is hashed by its identity.
    walk.escape({x for x in union(arguments.values()) if x.kind.__hash__ is not object.__hash__})  # type: ignore[comparison-overlap]
    return walk.outside.once((callee, _cached), guard) | {UNKNOWN}  # type: ignore[no-any-return]


def _construct(walk: Walk, cls: Existing, arguments: Entries, site: Hashable) -> Nodes:
    instance = walk.created((site, cls), cls.value)
    found: Nodes = {instance}
    if attributes.defined(cls.value, "__new__") is not object.__new__:
        new = attributes.load(walk, cls, "__new__")
        found |= walk.call(new, after([{cls}], arguments), site)
        walk.escape({instance})
    if attributes.defined(cls.value, "__init__") is not object.__init__:
        walk.call(attributes.load(walk, instance, "__init__") - {MISSING}, arguments, site)
    return found
