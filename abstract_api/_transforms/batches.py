"""The leaves of a batch of data, which may hold more than a tensor can."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeGuard

import numpy as np

from abstract_api import tree
from abstract_api._core.dims import Dim
from abstract_api._core.host import HostArray, is_array
from abstract_api.errors import ArgumentError


def is_not_numeric(leaf: object) -> TypeGuard[HostArray]:
    """Whether `leaf` is a NumPy array of text, dates or objects, such as the names of files."""
    return isinstance(leaf, np.ndarray) and leaf.dtype.kind in "OSUTMm"


def is_number(leaf: object) -> bool:
    """Whether `leaf` is a Python or NumPy number, or a symbolic size."""
    return isinstance(leaf, int | float | complex | np.number | np.bool_ | Dim)


def is_tree(x: object) -> bool:
    """Whether `x` is a container, and not one operand, which a nested list of numbers is.

    A tuple is a container, as one dtype for `(count, loss)` would round the count.
    """
    if type(x) is list:
        return any(is_tree(item) if type(item) is list else not is_number(item) for item in x)
    return not is_array(x) and not tree.structure(x).is_leaf()


def refuse_hidden_arrays(subject: str, leaves: list[Any]) -> None:
    """Raise if a leaf is a container of arrays that is not a tree, and so would be passed over."""
    for leaf in leaves:
        if _hides_arrays(leaf, depth=4):
            raise ArgumentError(
                f"{subject}: a {type(leaf).__name__} holds arrays, but is not a tree. Use a dict "
                "or a named tuple, or register the class with ab.tree.register."
            )


def _hides_arrays(leaf: object, depth: int) -> bool:
    if not depth or is_array(leaf):
        return False
    if isinstance(leaf, Mapping):
        contents = list(leaf.values())
    elif dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
        contents = [getattr(leaf, field.name, None) for field in dataclasses.fields(leaf)]
    else:
        return False
    return any(is_array(x) or _hides_arrays(x, depth - 1) for x in tree.leaves(contents))
