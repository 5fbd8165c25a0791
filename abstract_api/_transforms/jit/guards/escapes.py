"""Escaped objects: those that reach code which the walk does not enter.

That code may read anything in them and call any of their methods, so all of that is guarded.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextvars import ContextVar
from enum import Enum
from functools import partial
from queue import SimpleQueue
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import TYPE_CHECKING, Any

from abstract_api._core.hidden_arrays import slot_names
from abstract_api._core.interfaces import AbstractContext
from abstract_api._support import pytrees
from abstract_api._transforms.jit.guards import attributes, containers
from abstract_api._transforms.jit.guards.checks import ABSENT
from abstract_api._transforms.jit.guards.contents import fingerprint, generator_state
from abstract_api._transforms.jit.guards.nodes import (
    ANYWHERE,
    MISSING,
    TENSOR,
    UNKNOWN,
    Existing,
    Node,
    Nodes,
    Routine,
    union,
)
from abstract_api._transforms.jit.guards.origins import INERT, global_generators, is_generator
from abstract_api._transforms.jit.guards.outside import is_module

if TYPE_CHECKING:
    from abstract_api._transforms.jit.guards.walk import Walk

_ROUTINES = FunctionType, BuiltinFunctionType, MethodType, partial, type
# Code that only uses an object does not call these, or gets no value back from them.
_LIFECYCLE_METHODS = {
    f"__{name}__"
    for name in (
        *("init", "new", "post_init", "init_subclass", "set_name", "del"),
        *("setattr", "delattr", "annotate", "annotate_func", "replace"),
    )
}
# By name, since their modules may not be loaded: objects that are a block of memory, and objects
# whose state is somewhere else.
_RAW_MEMORY = {"_ctypes._CData", "mmap.mmap"}
_REMOTE = {"_ctypes._Pointer", "multiprocessing.managers.BaseProxy", "sqlite3.Connection"}
# What the library and Python keep for themselves in a module, and in a class.
_LAYOUT = "_layout", "_leaves"
_BOOKKEEPING = "_abc_impl", "_writes_init", "_fields", "_field_defaults"


def is_inert(walk: Walk, node: Node) -> bool:
    """Whether there is nothing to guard in a node."""
    # Whoever wrote a context, the library keeps caches in it, which every op may change.
    if node in (UNKNOWN, TENSOR, MISSING) or issubclass(node.kind, AbstractContext):
        return True
    return issubclass(node.kind, INERT) and node.kind not in walk.followed


def held_by(walk: Walk, node: Node) -> Nodes:
    """Guard an escaped node whole, and return the nodes in it, which escape in turn."""
    found = union([*node.attributes.values(), *node.items.values()])
    if isinstance(node, attributes.Super):
        return {node.instance}
    if not isinstance(node, Existing):
        return found
    value, kind, outside = node.value, node.kind, walk.outside
    if issubclass(kind, ModuleType | type):
        return found | _variables(walk, node)
    if is_generator(kind):
        watch(walk, node.name, value)
        return found
    watch_global_generators(walk, kind.__module__)
    bases = {f"{base.__module__}.{base.__name__}" for base in kind.__mro__}
    if bases & _REMOTE:
        walk.cannot_guard(node.name)
        return found
    if bases & _RAW_MEMORY:
        outside.snapshot(node, bytes, lambda: memoryview(value).tobytes())
    if kind is ContextVar:
        return found | {outside.reference(node, ContextVar, node.name, value.get)}
    if containers.is_container(node):
        found |= containers.values(walk, node)
        if issubclass(kind, containers.MAPPINGS):
            found |= containers.keys(walk, node)
            if not issubclass(kind, dict) and kind not in walk.followed:
                return found
    elif containers.is_array(node) and kind not in walk.followed:
        return found | _elements(walk, node)
    elif kind is SimpleQueue or (
        hasattr(kind, "__next__") and not attributes.overrides(walk, node, "__next__")
    ):
        walk.cannot_guard(node.name)
    elif issubclass(kind, _ROUTINES) or issubclass(kind, Enum):
        return found
    elif kind.__module__ == "builtins" and hasattr(kind, "__len__"):  # A view of a dict.
        items = outside.snapshot(node, tuple, partial(tuple, value))
        return found | outside.nodes(items, node.name)
    if kind.__dictoffset__ or attributes.namespace_of(value):
        own = outside.mapping(node, partial(attributes.namespace_of, value))
        hidden = _LAYOUT if is_module(value) else ()
        found |= {outside.node(x, f"{node.name}.{k}") for k, x in own.items() if k not in hidden}
    return found | {attributes.field(walk, node, name) for name in slot_names(kind)}


def watch(walk: Walk, name: str, generator: Any) -> None:
    """Notice a draw from a generator of random numbers while the function is traced."""
    if type(generator).__name__ == "SystemRandom":
        walk.cannot_guard(name)
        return
    guard = partial(walk.outside.guards.add_during_trace, name, partial(generator_state, generator))
    walk.outside.once((walk.outside.node(generator), watch), guard)


def watch_global_generators(walk: Walk, module: str) -> None:
    """Notice the draws that the code of a module makes, if that code is not followed."""
    if module not in walk.followed:
        for name, generator in global_generators(str(module)):
            watch(walk, name, generator)


def _elements(walk: Walk, array: Existing) -> Nodes:
    try:
        summary = walk.outside.snapshot(array, fingerprint, partial(fingerprint, array.value))
    except (TypeError, RuntimeError):  # It is sparse, say, or has no data.
        summary = ABSENT
    if summary is ABSENT:
        walk.cannot_guard(array.name)
        return set()
    return walk.outside.nodes(summary[1:], array.name)


def _variables(walk: Walk, holder: Existing) -> Nodes:
    """The data in a class or a module of the user's."""
    value = holder.value
    is_class = issubclass(holder.kind, type)
    owner = value if is_class else vars(value).get("__name__")
    if owner not in walk.followed or (is_class and issubclass(value, Enum)):
        return set()
    namespace = vars(value)
    walk.outside.reference(holder, len, holder.name, namespace.__len__)
    found = {
        walk.outside.variable(holder, namespace, name, f"{holder.name}.{name}")
        for name, x in list(namespace.items())
        if not (name.startswith("__") or hasattr(type(x), "__get__") or name in _BOOKKEEPING)
        and not issubclass(type(x), (ModuleType, *_ROUTINES))
    }
    if is_class:
        found |= union(_variables(walk, walk.outside.node(base)) for base in value.__bases__)  # type: ignore[arg-type]
    return found


def _method_names(walk: Walk, kind: type) -> Iterator[str]:
    """The methods of the user's that may be called on an object that has escaped."""
    ours = [base for base in kind.__mro__ if base in walk.followed]
    others = [base for base in kind.__mro__ if base not in ours]
    for base in ours:
        for name, value in list(vars(base).items()):
            is_special = name.startswith("__") and name.endswith("__")
            if is_special and (type(value) is not FunctionType or name in _LIFECYCLE_METHODS):
                continue
            # A base class that is not followed may call whatever is overridden.
            if is_special or name in walk.unknown_attrs or any(name in vars(x) for x in others):
                yield name


def names_of_method(walk: Walk, code: CodeType) -> set[str]:
    """The names by which the objects that have escaped have a method with this code."""
    kinds = {node.kind for node in walk.escaped_code}
    return {
        name
        for base in {base for kind in kinds for base in kind.__mro__ if base in walk.followed}
        for name, value in list(vars(base).items())
        if not name.startswith("__") and _code_of(value) is code
    }


def _code_of(method: Any) -> CodeType | None:
    if type(method) is property:
        method = method.fget
    elif type(method) in (classmethod, staticmethod):
        method = method.__func__
    return method.__code__ if type(method) is FunctionType else None


def may_run_code(walk: Walk, node: Node) -> bool:
    """Whether a node that has escaped may run code."""
    if isinstance(node, Existing) and (callable(node.value) or issubclass(node.kind, ModuleType)):
        return True
    return isinstance(node, Routine) or node.kind in walk.followed


def run_by_unknown_code(walk: Walk, node: Node) -> Nodes:
    """Walk each call that unknown code could make on an escaped node, and return the results."""
    found: Nodes = set()
    if isinstance(node, Existing) and issubclass(node.kind, ModuleType | type):
        spaces = node.value.__mro__ if issubclass(node.kind, type) else [node.value]
        if not node.immutable or issubclass(node.kind, ModuleType):
            names = [x for x in list(walk.unknown_attrs) if any(x in vars(s) for s in spaces)]
            found = union(attributes.load(walk, node, name) for name in names)
    elif node.kind in walk.followed:
        found = _variables(walk, walk.outside.node(node.kind))  # type: ignore[arg-type]
        for name in _method_names(walk, node.kind):
            found |= attributes.load(walk, node, name)
    elif isinstance(node, Existing) and node.kind is FunctionType:
        names = [name for name in list(vars(node.value)) if name in walk.unknown_attrs]
        found = union(attributes.load(walk, node, name) for name in names)
    is_routine = isinstance(node, Routine) or (isinstance(node, Existing) and callable(node.value))
    if is_routine and not attributes.overrides(walk, node, "__call__"):
        found |= walk.call({node}, {ANYWHERE: {UNKNOWN}}, node)
    return found


def escape_all_attributes(walk: Walk, holder: Node) -> None:
    """For `getattr(holder, name)` with an unknown name, which may read any attribute."""
    walk.escape({holder})
    spaces: Any = holder.kind.__mro__
    if isinstance(holder, Existing) and issubclass(holder.kind, ModuleType | type):
        spaces = getattr(holder.value, "__mro__", [holder.value])
    for space in spaces:
        if (space if isinstance(space, type) else space.__name__) in walk.followed:
            names = [name for name in vars(space) if not name.startswith("__")]
            walk.escape(union(attributes.load(walk, holder, name) for name in names))


def flatten(walk: Walk, nodes: Nodes) -> None:
    """Guard what flattening these trees reads: the containers and the arrays, but no other leaf."""
    pending, seen = list(nodes), set(nodes)
    for node in pending:
        if containers.is_container(node):
            children = containers.values(walk, node)
        elif isinstance(node, Existing) and is_module(node.value):
            children = held_by(walk, node)
        else:
            if containers.is_array(node) or node.kind in pytrees.REGISTERED:
                walk.escape({node})
            continue
        pending += children - seen
        seen |= children
