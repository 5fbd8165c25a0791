"""Finding the arrays that a tree holds and that are not its leaves.

They are in closures, wrappers, bound methods, dataclasses and other static values. Those cannot be
rebuilt around new arrays, so a load could never put the arrays back.
"""

from __future__ import annotations

import dis
import gc
import inspect
import logging
from collections.abc import Iterator, Mapping
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np

from abstract_api import tree as trees
from abstract_api._array.tensor import Tensor
from abstract_api._core.interfaces import AbstractContext, AbstractFunction
from abstract_api._core.op_record import OpRecord
from abstract_api._support import pytrees
from abstract_api.errors import ArgumentError
from abstract_api.nn._modules.layout import Layout
from abstract_api.rtti import isa

# The search stops at these. They are not data, and some of them refer to the whole program.
_SHARED = (type, ModuleType, CodeType, FrameType, logging.Logger, AbstractContext, OpRecord)


def refuse_hidden_arrays(subject: str, tree: Any, leaves: Mapping[str, Any]) -> None:
    """Raise if a save would leave an array out, or a load would leave one as it was."""
    # A hidden array that is also a leaf does get saved.
    seen = {id(x): x for x in leaves.values() if subject == "save" and _is_array(x)}
    pending: list[tuple[str, bool, Any]] = [("a container", False, trees.structure(tree))]
    for name, leaf in leaves.items():
        if not _is_array(leaf):
            pending.append((f"the {type(leaf).__name__} {name!r}".removesuffix(" ''"), True, leaf))
    while pending:
        holder, in_leaf, value = pending.pop()
        if id(value) in seen or isinstance(value, _SHARED):
            continue
        seen[id(value)] = value
        if _is_array(value):
            fate = "be left out" if subject == "save" else "keep its old values"
            raise ArgumentError(
                f"{subject}: {holder} holds an array that is no leaf of the tree, and would "
                f"{fate}. Give the model itself, and not what jit, another wrapper or a closure "
                "makes of it. Keep arrays in dicts, tuples, the fields of an nn.Module (nn.freeze "
                "stops them training), or a class that ab.tree.register knows; of a torch module, "
                "give its state_dict()."
            )
        if isinstance(value, Layout):
            owner = value.cls.__name__
            pending += [(f"{owner}.{name}", False, node) for name, node in value.fields.items()]
        else:
            pending += [(holder, in_leaf, x) for x in _held_by(value, in_leaf)]


def _is_array(value: object) -> bool:
    # The class is asked, since an object may answer to any attribute.
    return hasattr(type(value), "__array__") and not isinstance(value, np.generic)


def _held_by(value: Any, in_leaf: bool) -> list[Any]:
    if isinstance(value, pytrees.load_optree().PyTreeSpec):
        return pytrees.static_data(value)
    if isa(value, AbstractFunction):
        # A graph keeps the numbers in its source as 0-d constants.
        attrs = [x for operation in value.operations for x in operation.attrs.values()]
        return [x for x in attrs if getattr(x, "ndim", None) != 0]
    # The closure of jit's wrapper, like the inside of functools.cache's, is a cache.
    if isinstance(value, FunctionType):
        if value.__globals__.get("__name__", "").startswith("abstract_api."):
            return [vars(value) if "__wrapped__" in vars(value) else value.__closure__]
        held = [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)]
        return [*held, *_global_tensors(value, value.__code__)] if in_leaf else held
    if hasattr(type(value), "cache_clear"):
        return [getattr(value, "__wrapped__", None)]
    return gc.get_referents(value)


def _global_tensors(function: FunctionType, code: CodeType) -> Iterator[Tensor]:
    """The tensors in the globals that `code` reads, which are what a script has for a closure.

    They count for a function that is given as a leaf. To a module's activation, as to its
    `__call__`, they are constants of the program.
    """
    for instruction in dis.get_instructions(code):
        if isinstance(instruction.argval, CodeType):
            yield from _global_tensors(function, instruction.argval)
        elif instruction.opname == "LOAD_GLOBAL":
            value = function.__globals__.get(instruction.argval)
            if isinstance(value, FunctionType):
                value = inspect.unwrap(value)
            yield from (x for x in trees.leaves(value) if isinstance(x, Tensor))
