"""What some functions that are not followed do, so that their arguments need not escape."""

from __future__ import annotations

import functools
import importlib
import inspect
import io
import logging
import os
import sys
from collections.abc import Callable, Hashable
from types import FunctionType
from typing import TYPE_CHECKING, Any, TypeVar

from abstract_api._transforms.jit.guards import attributes, calls, containers, escapes
from abstract_api._transforms.jit.guards.nodes import (
    MISSING,
    UNKNOWN,
    Created,
    Entries,
    Existing,
    Node,
    Nodes,
    constants,
    union,
)
from abstract_api._transforms.jit.guards.origins import LOGGING_FUNCTIONS

if TYPE_CHECKING:
    from abstract_api._transforms.jit.guards.walk import Walk

_Model = TypeVar("_Model", bound=Callable[..., Nodes | None])
_models: dict[int, Callable[..., Nodes | None]] = {}
_signature = functools.cache(inspect.signature)
_TRANSFORMS = {"grad", "value_and_grad", "jacobian", "jacfwd", "hessian", "jit", "remat", "vmap"}


def call(walk: Walk, function: Any, arguments: Entries, site: Hashable) -> Nodes | None:
    """What a call returns, or None if there is no model of it."""
    model = _models.get(id(function))
    if type(function) is FunctionType and function.__name__ in _TRANSFORMS:
        is_transform = function.__globals__["__name__"].startswith("abstract_api._transforms")
        model = _transform if is_transform else None
    named = {key: nodes for key, nodes in arguments.items() if isinstance(key, str)}
    positional = [arguments.get(i) for i in range(len(arguments) - len(named))]
    if model is None or any(nodes is None or MISSING in nodes for nodes in positional):
        return None
    try:
        _signature(model).bind(walk, site, *positional, **named)
    except TypeError:
        return None
    return model(walk, site, *positional, **named)


def _models_of(*functions: object) -> Callable[[_Model], _Model]:
    def register(model: _Model) -> _Model:
        _models.update(dict.fromkeys(map(id, functions), model))
        return model

    return register


def _transform(walk: Walk, site: Hashable, f: Nodes, /, *rest: Nodes, **named: Nodes) -> Nodes:
    def transformed(arguments: Entries) -> Nodes:
        escapes.flatten(walk, union(arguments.values()))
        walk.escape(walk.call(f, arguments, site))
        return {UNKNOWN}

    walk.escape(union([*rest, *named.values()]))
    return {walk.routine((site, _transform), transformed)}


@_models_of(functools.partial)
def _partial(walk: Walk, site: Hashable, f: Nodes, /, *first: Nodes, **named: Nodes) -> Nodes:
    def completed(arguments: Entries) -> Nodes:
        return walk.call(f, calls.after(list(first), {**named, **arguments}), site)  # type: ignore[dict-item]

    return {walk.routine((site, _partial), completed)}


@_models_of(print)
def _print(walk: Walk, site: Hashable, /, *values: Nodes, **named: Nodes) -> Nodes:
    if any(x is UNKNOWN or x.kind is io.StringIO for x in named.get("file", ())):
        walk.escape(union(values))  # The function may read back what it prints.
    return {UNKNOWN}


@_models_of(id, callable, issubclass, *LOGGING_FUNCTIONS)
def _reading_nothing(walk: Walk, site: Hashable, /, *values: Nodes, **named: Nodes) -> Nodes:
    return {UNKNOWN}


@_models_of(type)
def _type(walk: Walk, site: Hashable, value: Nodes, /) -> Nodes:
    return {attributes.class_of(walk, x) for x in value}


@_models_of(isinstance)
def _isinstance(walk: Walk, site: Hashable, value: Nodes, classes: Nodes, /) -> Nodes:
    _type(walk, site, value)
    return {UNKNOWN}


@_models_of(len)
def _len(walk: Walk, site: Hashable, value: Nodes, /) -> Nodes:
    return union(containers.length(walk, x) for x in value)


@_models_of(bool)
def _bool(walk: Walk, site: Hashable, value: Nodes, /) -> Nodes:
    return union(containers.truth(walk, x) for x in value)


def _items(walk: Walk, iterable: Nodes) -> Nodes:
    return union(containers.iterate(walk, x) for x in iterable)


@_models_of(list, tuple, iter, reversed)
def _collected(walk: Walk, site: Hashable, iterable: Nodes, /) -> Nodes:
    return walk.listed(site, _items(walk, iterable))


@_models_of(zip)
def _zip(walk: Walk, site: Hashable, /, *iterables: Nodes, strict: Nodes | None = None) -> Nodes:
    return walk.zipped(site, *(_items(walk, iterable) for iterable in iterables))


@_models_of(enumerate)
def _enumerate(walk: Walk, site: Hashable, iterable: Nodes, /, start: Nodes | None = None) -> Nodes:
    return walk.zipped(site, {UNKNOWN}, _items(walk, iterable))


@_models_of(next)
def _next(walk: Walk, site: Hashable, iterator: Nodes, /, *default: Nodes) -> Nodes:
    return union([*(containers.advance(walk, x) for x in iterator), *default])


def _names(name: Nodes) -> list[str] | None:
    known = constants(name)
    return known if known and all(isinstance(each, str) for each in known) else None


def _attribute(walk: Walk, holder: Nodes, name: Nodes) -> Nodes:
    if names := _names(name):
        return union(attributes.load(walk, x, each) for x in holder for each in names)
    for x in holder:
        escapes.escape_all_attributes(walk, x)
    return {UNKNOWN}


@_models_of(getattr)
def _getattr(walk: Walk, site: Hashable, holder: Nodes, name: Nodes, /, *default: Nodes) -> Nodes:
    found = _attribute(walk, holder, name)
    return found.union(*default) - {MISSING} if found & {MISSING, UNKNOWN} else found


@_models_of(hasattr)
def _hasattr(walk: Walk, site: Hashable, holder: Nodes, name: Nodes, /) -> Nodes:
    found = _attribute(walk, holder, name)
    # A property may raise AttributeError.
    computed = {x for x in holder for each in _names(name) or () if hasattr(x.kind, each)}
    if UNKNOWN in found or computed or not found:
        return {UNKNOWN}
    return {walk.constant(x is not MISSING) for x in found}


@_models_of(setattr)
def _setattr(
    walk: Walk, site: Hashable, holder: Nodes, name: Nodes, value: Nodes, /
) -> Nodes | None:
    if not (names := _names(name)):
        return None
    for x in holder:
        for each in names:
            attributes.store(walk, x, each, value)
    return {walk.constant(None)}


@_models_of(vars)
def _vars(walk: Walk, site: Hashable, holder: Nodes, /) -> Nodes:
    return union(attributes.load(walk, x, "__dict__") for x in holder)


@_models_of(super)
def _super(walk: Walk, site: Hashable, after: Nodes, instance: Nodes, /) -> Nodes:
    def parent(cls: Node, x: Node) -> Node:
        if isinstance(cls, Existing) and isinstance(x, Existing | Created):
            return walk.outside.once((cls, x), lambda: attributes.Super(cls.value, x))  # type: ignore[no-any-return]
        walk.escape({cls, x})
        return UNKNOWN

    return {parent(cls, x) for cls in after for x in instance}


@_models_of(os.getenv)
def _getenv(walk: Walk, site: Hashable, key: Nodes, default: Nodes | None = None) -> Nodes:
    arguments: Entries = {0: key, 1: default} if default else {0: key}
    return containers.method(walk, walk.outside.node(os.environ, "os.environ"), "get", arguments)


@_models_of(importlib.import_module)
def _import_module(walk: Walk, site: Hashable, name: Nodes) -> Nodes | None:
    if not (names := _names(name)):
        return None
    modules: Any = walk.outside.node(sys.modules)
    return {walk.outside.variable(modules, sys.modules, each) for each in names}


@_models_of(logging.getLogger)
def _get_logger(walk: Walk, site: Hashable, name: Nodes | None = None) -> Nodes | None:
    names = _names(name) if name else [""]
    return {walk.outside.node(logging.getLogger(each)) for each in names} if names else None


@_models_of(dict)
def _dict(walk: Walk, site: Hashable, /, **named: Nodes) -> Nodes:
    created = walk.created(site, dict)
    for key, nodes in named.items():
        walk.put(created, key, nodes)
    return {created}
