"""Containers that are not trees, whose arrays a function of trees would silently pass over."""

from __future__ import annotations

import copy
import functools
import inspect
import logging
from collections import UserDict, deque
from collections.abc import Callable, Iterable, Mapping
from types import FunctionType, MappingProxyType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np

from abstract_api import tree
from abstract_api._core.host import is_array
from abstract_api._core.interfaces import AbstractContext, AbstractFunction
from abstract_api._support import pytrees
from abstract_api.errors import ArgumentError

Wanted = Callable[[Any], bool]

_PLAIN = (str, bytes, int, float, complex, np.generic, type(None))
# The search stops at these. They are not data, and some of them refer to the whole program.
_SHARED = (type, ModuleType, logging.Logger, AbstractContext, AbstractFunction)


def map_arrays(
    subject: str,
    f: Callable[[Any], Any],
    value: Any,
    takes: Wanted,
    changes: Wanted = lambda array: True,
) -> Any:
    """The tree `value`, with `f(x)` in place of each array `x` for which `takes(x)` holds.

    It also goes into the mappings that it can rebuild. Any other object that holds such an array
    is refused, unless `changes(x)` says that `f` would leave the array as it is.
    """

    def wanted(x: object) -> bool:
        return takes(x) and changes(x)

    def convert(leaf: Any) -> Any:
        if takes(leaf):
            return f(leaf)
        if not _holds(leaf, wanted):
            return leaf
        if not _can_rebuild(leaf, wanted):
            raise _hidden(subject, leaf)
        items = {key: map_arrays(subject, f, item, takes, changes) for key, item in leaf.items()}
        if isinstance(leaf, MappingProxyType):
            return MappingProxyType(items)
        rebuilt = copy.copy(leaf)
        rebuilt.update(items)
        return rebuilt

    leaves, structure = tree.flatten(value)
    # A NumPy array that a module keeps as a setting serves on every device.
    for static in pytrees.static_data(structure):
        if _holds(static, lambda x: wanted(x) and not isinstance(x, np.ndarray)):
            raise ArgumentError(
                f"{subject}: a module or a registered class holds tensors that are not among its "
                "leaves. Keep them in its fields, or there in tuples, lists or dicts."
            )
    return structure.unflatten(map(convert, leaves))


def refuse_hidden_arrays(subject: str, leaves: Iterable[Any]) -> None:
    """Raise if a leaf holds arrays, but is not a tree."""
    for leaf in leaves:
        if not is_array(leaf) and _holds(leaf, is_array):
            raise _hidden(subject, leaf)


def _hidden(subject: str, leaf: object) -> ArgumentError:
    if hasattr(leaf, "state_dict"):
        remedy = "Pass its state_dict()."
    elif hasattr(leaf, "__wrapped__"):
        remedy = "Pass what it wraps, and wrap the result again."
    else:
        remedy = "Use a dict or a named tuple, or register the class with ab.tree.register."
    kind = type(leaf).__name__
    return ArgumentError(f"{subject}: a {kind} holds arrays, but is not a tree. {remedy}")


def _can_rebuild(leaf: object, wanted: Wanted) -> bool:
    """Whether `leaf` is a mapping whose copy has items of its own, and holds arrays only there."""
    if not isinstance(leaf, dict | UserDict | MappingProxyType):
        return False
    items = leaf.data if isinstance(leaf, UserDict) else None
    return not _holds([x for x in _attributes(leaf) if x is not items], wanted)


def _holds(value: object, wanted: Wanted) -> bool:
    pending, seen = [value], {}
    while pending:
        x = pending.pop()
        if isinstance(x, _PLAIN) or id(x) in seen or isinstance(x, _SHARED):
            continue
        seen[id(x)] = x  # It is kept alive, so that no other object gets its id.
        if wanted(x):
            return True
        if not is_array(x):
            pending += _contents(x)
    return False


def _contents(x: object) -> list[Any]:
    if isinstance(x, FunctionType):  # What a closure uses is a constant of the program.
        return [inspect.unwrap(x)]
    if isinstance(x, MethodType):
        return [x.__self__]
    if isinstance(x, functools.partial):
        return [x.func, x.args, x.keywords]
    if isinstance(x, Mapping):
        return [*x.values(), *_attributes(x)]
    if isinstance(x, list | tuple | set | frozenset | deque):
        return [*x, *_attributes(x)]
    return _attributes(x)


def _attributes(x: object) -> list[Any]:
    in_slots = [getattr(x, name, None) for name in slot_names(type(x))]
    return [*getattr(x, "__dict__", {}).values(), *in_slots]


def slot_names(kind: type) -> list[str]:
    """The attributes that a class and its bases keep in `__slots__`."""
    return [
        name
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, MemberDescriptorType)
    ]
