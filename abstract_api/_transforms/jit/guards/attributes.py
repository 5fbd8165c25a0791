"""Looking up and assigning attributes, as Python does it, but without running the user's code."""

from __future__ import annotations

import functools
import logging
import threading
from collections import namedtuple
from functools import partial
from io import IOBase
from pathlib import PurePath
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import TYPE_CHECKING, Any

from abstract_api._core.interfaces import AbstractContext
from abstract_api._transforms.jit.guards import containers
from abstract_api._transforms.jit.guards.checks import ABSENT, PLAIN, attempt
from abstract_api._transforms.jit.guards.nodes import (
    LOG_METHOD,
    MISSING,
    TENSOR,
    UNKNOWN,
    Created,
    Existing,
    Node,
    Nodes,
    Routine,
    union,
)
from abstract_api._transforms.jit.guards.origins import (
    CLUSTER_READS,
    FILE_READS,
    INERT,
    LOGGING_METHODS,
)
from abstract_api._transforms.jit.guards.outside import inherited

if TYPE_CHECKING:
    from abstract_api._transforms.jit.guards.walk import Walk

_FIELDS = MemberDescriptorType, type(vars(namedtuple("Row", "field"))["field"])
_LOGGERS = logging.Logger, logging.LoggerAdapter
_LAYOUT = {"shape", "dtype", "ndim", "size", "itemsize", "nbytes", "device"}


class Super(Node):
    """What `super(after, instance)` gives."""

    def __init__(self, after: type, instance: Node) -> None:
        super().__init__(object)
        self.after, self.instance = after, instance


def defined(kind: type, name: str) -> Any:
    """The raw attribute in a class or its bases, or `ABSENT`. This leaves no guard."""
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), ABSENT)


def overrides(walk: Walk, holder: Node, name: str) -> bool:
    """Whether the class of `holder` has this method from code that is followed."""
    owner = next((base for base in holder.kind.__mro__ if name in vars(base)), None)
    return owner is not None and owner in walk.followed


def class_of(walk: Walk, holder: Node) -> Node:
    """`type(holder)`."""
    if isinstance(holder, Existing) and holder.kind in walk.followed:
        read = partial(type, holder.value)
        walk.outside.reference(holder, type, f"the class of {holder.name}", read)
    return walk.outside.node(holder.kind) if isinstance(holder, Existing | Created) else UNKNOWN


def special(walk: Walk, holder: Node, name: str, *arguments: Nodes) -> Nodes:
    """Call a method that Python looks for in the class alone."""
    methods = _bind_all(walk, _in_class(walk, holder.kind, name), holder, name)
    return walk.call(methods - {MISSING}, dict(enumerate(arguments)), (holder, name))


def load(walk: Walk, holder: Node, name: str) -> Nodes:
    """`holder.name`, with `MISSING` if there may be none."""
    if holder is UNKNOWN:
        walk.grow(walk.unknown_attrs, {name})
        return {UNKNOWN}
    if holder is TENSOR or holder is MISSING or isinstance(holder, Routine):
        walk.escape({holder})
        return {UNKNOWN}
    if isinstance(holder, Super):
        instance = holder.instance
        kind = instance.value if _is_class(instance) else instance.kind  # type: ignore[attr-defined]
        return _bind_all(walk, _in_class(walk, kind, name, holder.after), instance, name)
    if issubclass(holder.kind, AbstractContext) and name in CLUSTER_READS:
        walk.cannot_guard(f"{holder.name}.{name}()")
    if issubclass(holder.kind, INERT) and holder.kind not in walk.followed:
        if issubclass(holder.kind, IOBase | PurePath) and name.startswith(FILE_READS):
            walk.cannot_guard(holder.name)
        if isinstance(holder, Existing) and issubclass(holder.kind, _LOGGERS):
            if name in LOGGING_METHODS:
                return {LOG_METHOD}
            if name in ("level", "disabled"):
                return {field(walk, holder, name)}
        return {UNKNOWN}
    if name == "__class__":
        return {class_of(walk, holder)}
    if isinstance(holder, Existing) and issubclass(holder.kind, ModuleType):
        found = _of_module(walk, holder, name)
    elif isinstance(holder, Existing) and _is_class(holder):
        found = _of_class(walk, holder, name)
    else:
        found = _of_instance(walk, holder, name)
    return found | {UNKNOWN} if holder.escaped and not _is_method(found) else found


def is_plain_field(holder: Node, name: str) -> bool:
    """Whether `holder.name` is now a number or the like, and reading it runs no code."""
    return (
        isinstance(holder, Existing)
        and not _is_class(holder)
        and not hasattr(type(defined(holder.kind, name)), "__set__")
        and type(defined(holder.kind, "__getattribute__")) is not FunctionType
        and issubclass(type(namespace_of(holder.value).get(name, ABSENT)), PLAIN)
    )


def _is_method(found: Nodes) -> bool:
    return all(isinstance(node, Routine) or node.kind is FunctionType for node in found)


def _is_class(node: Node) -> bool:
    return isinstance(node, Existing) and issubclass(node.kind, type)


def _of_module(walk: Walk, module: Existing, name: str) -> Nodes:
    namespace = vars(module.value)
    if name == "__dict__":
        return {walk.outside.node(namespace, module.name)}
    is_lazy = name not in namespace and "__getattr__" in namespace
    if is_lazy and namespace.get("__name__") not in walk.followed:
        # A package loads some of its parts at first use.
        return {walk.outside.once((module, name), partial(_loaded, walk, module, name))}
    found = {walk.outside.variable(module, namespace, name, f"{module.name}.{name}")}
    if is_lazy:
        hook = {walk.outside.node(namespace["__getattr__"])}
        found |= walk.call(hook, {0: {walk.constant(name)}}, (module, name))
    return found | walk.outside.node(namespace).items.get(name, set())


def _loaded(walk: Walk, module: Existing, name: str) -> Node:
    try:
        return walk.outside.node(getattr(module.value, name), name)
    except Exception:  # The function will meet it too, if it gets this far.
        return MISSING


def _in_class(walk: Walk, kind: type, name: str, after: type | None = None) -> Nodes:
    """What a class has by this name, guarded in each base down to the one that defines it."""
    bases = kind.__mro__
    found: Nodes = set()
    for base in bases[bases.index(after) + 1 :] if after in bases else bases:
        node: Any = walk.outside.node(base, base.__name__)
        entry = walk.outside.variable(node, vars(base), name, f"{base.__name__}.{name}")
        found |= node.attributes.get(name, set())
        if entry is not MISSING:
            return found | {entry}
    return found | {MISSING}


def _of_class(walk: Walk, holder: Existing, name: str) -> Nodes:
    found: Nodes = set()
    for entry in _in_class(walk, holder.value, name):
        if entry is MISSING:
            found |= _bind_all(walk, _in_class(walk, holder.kind, name), holder, name)
        elif entry.kind in (classmethod, staticmethod) or overrides(walk, entry, "__get__"):
            found |= _bind(walk, entry, holder, name)
        else:
            found.add(entry)
            if hasattr(entry.kind, "__set__"):  # As the members of an Enum are in Python 3.11.
                found.add(UNKNOWN)
    if MISSING in found and overrides(walk, holder, "__getattr__"):
        found |= special(walk, holder, "__getattr__", {walk.constant(name)})
    return found


def _of_instance(walk: Walk, holder: Node, name: str) -> Nodes:
    found: Nodes = set()
    if overrides(walk, holder, "__getattribute__"):
        found = special(walk, holder, "__getattribute__", {walk.constant(name)})
    if name in _LAYOUT and containers.is_array(holder) and not overrides(walk, holder, name):
        assert isinstance(holder, Existing)
        read = partial(_shown, holder.value, name)
        walk.outside.snapshot(holder, name, read)
        return {UNKNOWN}
    if not hasattr(type(defined(holder.kind, name)), "__set__"):
        found |= _own(walk, holder, name)
        if MISSING not in found:
            return found
    class_of(walk, holder)
    found = found - {MISSING} | _bind_all(walk, _in_class(walk, holder.kind, name), holder, name)
    if MISSING in found and defined(holder.kind, "__getattr__") is not ABSENT:
        found |= special(walk, holder, "__getattr__", {walk.constant(name)})
    return found


def _shown(array: Any, name: str) -> Any:
    value = getattr(array, name)
    return value if isinstance(value, (tuple, *INERT)) else str(value)


def namespace_of(value: Any) -> Any:
    """The `__dict__` of an object, or an empty one."""
    found = attempt(partial(inherited(type(value), "__getattribute__"), value, "__dict__"))
    return {} if found is ABSENT else found


def _own(walk: Walk, holder: Node, name: str) -> Nodes:
    """What the instance itself has by this name."""
    stored = holder.attributes.get(name, set())
    if not isinstance(holder, Existing):
        return stored | {MISSING}
    value, label = holder.value, f"{holder.name}.{name}"
    namespace = namespace_of(value)
    if issubclass(holder.kind, threading.local):
        entry = walk.outside.reference(holder, name, label, lambda: vars(value).get(name, ABSENT))
    elif name in namespace:
        entry = field(walk, holder, name)
    elif holder.kind.__dictoffset__:
        field(walk, holder, "__dict__")
        entry = walk.outside.variable(holder, namespace, name, label)
    else:
        entry = MISSING
    # The function may also assign through `vars(holder)`.
    through = walk.outside.known(namespace)
    return stored | {entry} | (containers.stored_in(through, name) if through else set())


def field(walk: Walk, holder: Existing, name: str) -> Node:
    """An attribute that is read without running Python code."""
    read = partial(inherited(type(holder.value), "__getattribute__"), holder.value, name)
    return walk.outside.reference(holder, name, f"{holder.name}.{name}", read)


def _bind_all(walk: Walk, entries: Nodes, instance: Node, name: str) -> Nodes:
    return union(_bind(walk, entry, instance, name) for entry in entries)


def _bind(walk: Walk, entry: Node, instance: Node, name: str) -> Nodes:
    """The descriptor protocol: what the class attribute `entry` gives when read on `instance`."""
    if not isinstance(entry, Existing):
        return {entry, walk.bound(entry, instance)} if isinstance(entry, Routine) else {entry}
    value, kind, node = entry.value, entry.kind, walk.outside.node
    owner = instance if _is_class(instance) else node(instance.kind)
    if defined(kind, "__get__") is ABSENT:
        return {entry}
    if overrides(walk, entry, "__get__"):
        subject = {instance, walk.constant(None)} if instance is owner else {instance}
        return special(walk, entry, "__get__", subject, {owner})
    if issubclass(kind, staticmethod):
        return {node(value.__func__)}
    if issubclass(kind, classmethod):
        return {walk.bound(node(value.__func__), owner)}
    if issubclass(kind, property | functools.cached_property):
        getter = value.fget if isinstance(value, property) else value.func
        return walk.call({node(getter)}, {0: {instance}}, (instance, name))
    if issubclass(kind, _FIELDS) and not _is_class(instance):
        own = field(walk, instance, name) if isinstance(instance, Existing) else UNKNOWN
        if kind is not MemberDescriptorType and own is UNKNOWN:
            walk.escape({instance})
        return {own} | instance.attributes.get(name, set())
    if kind is GetSetDescriptorType and name in ("__name__", "__qualname__"):
        return {UNKNOWN}
    if callable(value):
        if containers.is_container(instance) and not overrides(walk, instance, name):
            return {
                walk.routine((instance, name), partial(containers.method, walk, instance, name))
            }
        return {walk.bound(entry, instance)}
    if name == "__dict__" and isinstance(instance, Existing) and not instance.immutable:
        return {field(walk, instance, name)}
    walk.escape({entry, instance})
    return {UNKNOWN}


def store(walk: Walk, holder: Node, name: str, values: Nodes) -> None:
    """`holder.name = value`. The old value is guarded, so an assignment that changes it shows."""
    if not isinstance(holder, Existing | Created) or holder is MISSING:
        walk.escape(values)
        return
    setter = defined(holder.kind, name)
    if overrides(walk, holder, "__setattr__"):
        special(walk, holder, "__setattr__", {walk.constant(name)}, values - {MISSING})
    if isinstance(setter, property):
        accessor = setter.fdel if MISSING in values else setter.fset
        walk.call({walk.outside.node(accessor)}, {0: {holder}, 1: values}, (holder, name))
    elif isinstance(holder, Existing) and issubclass(holder.kind, ModuleType):
        _of_module(walk, holder, name)
        walk.put(walk.outside.node(vars(holder.value)), name, values)
    elif isinstance(holder, Existing) and _is_class(holder):
        _in_class(walk, holder.value, name)
    elif isinstance(holder, Existing) and isinstance(setter, MemberDescriptorType):
        field(walk, holder, name)
    elif hasattr(type(setter), "__set__") and not isinstance(setter, MemberDescriptorType):
        walk.escape({holder, walk.outside.node(setter)})
    elif isinstance(holder, Existing) and type(defined(holder.kind, "__setattr__")) is FunctionType:
        walk.escape({holder})  # There is no telling where it keeps the value.
    else:
        _own(walk, holder, name)
    walk.grow(holder.attributes.setdefault(name, set()), values)
    if holder.escaped:
        walk.escape(values)
