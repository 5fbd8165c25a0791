"""A tree's leaves by name, sorted into the kinds that a checkpoint tells apart."""

from __future__ import annotations

import inspect
from collections import Counter
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from abstract_api import tree as trees
from abstract_api._transforms.base.leaves import Array, as_array
from abstract_api.errors import ArgumentError, Error
from abstract_api.nn._modules.leaf_paths import leaf_paths


def named_leaves(subject: str, tree: Any) -> tuple[dict[str, Any], dict[str, str]]:
    """The leaves by name, and the aliases: each later name of a tied parameter, to its first."""
    names = trees.names(tree)
    # A module's tied parameter is one leaf, but a file may have it under any of its names.
    aliases = [(name, first) for name, first, _ in leaf_paths(tree) if name != first]
    counts = Counter([*names, *(name for name, _ in aliases)])
    repeated = [name for name, count in counts.items() if count > 1]
    if repeated:
        raise ArgumentError(
            f"{subject}: several leaves have the name {' and '.join(map(repr, repeated))}. A name "
            "is the keys on the way to a leaf, joined by dots: change one of the keys."
        )
    return dict(zip(names, trees.leaves(tree), strict=True)), dict(aliases)


def is_code(leaf: object) -> bool:
    """Whether a leaf is a plain function, which has no state to store."""
    is_builtin = inspect.isbuiltin(leaf) and isinstance(leaf.__self__, ModuleType | None)
    return is_builtin or isinstance(leaf, FunctionType | np.ufunc)


def is_number(leaf: object) -> bool:
    """Whether a leaf is a Python or NumPy scalar."""
    return isinstance(leaf, (bool, int, float, complex, np.generic)) and not isinstance(leaf, str)


def array_of(subject: str, name: str, leaf: Any) -> Array:
    """A leaf that must be an array of some library, as a tensor or a host array."""
    if getattr(leaf, "requires_grad", False) is True and hasattr(leaf, "detach"):
        leaf = leaf.detach()  # No gradient passes through a file.
    try:
        array = as_array(leaf)
    except Error as error:
        raise type(error)(f"{subject}: {name!r}: {error}") from None
    if array is None:
        raise ArgumentError(
            f"{subject}: {name!r} is a {type(leaf).__name__}, and a checkpoint holds arrays, "
            "numbers and strings. Leave it out, make it a static field, or if it holds arrays, "
            "register its class with ab.tree.register."
        )
    return array
