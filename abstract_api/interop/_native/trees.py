"""The caller's own trees: classes that are registered with JAX or torch, and not with us."""

from __future__ import annotations

import sys
from typing import Any

from abstract_api import tree
from abstract_api._core.host import is_array
from abstract_api._support import pytrees
from abstract_api._support.locks import new_lock

# Each has a `tree_flatten(tree, is_leaf)`. One that has not been imported has no classes.
_TREE_MODULES = "jax.tree_util", "torch.utils._pytree"
_registering = new_lock()


def flatten(value: Any) -> tuple[list[Any], pytrees.PyTreeSpec]:
    """The leaves and the structure of `value`, after any such class in it has become our tree too.

    It stays one, so the function can give it to `tree.map`, `scan` or `grad`.
    """
    while True:
        leaves, structure = pytrees.flatten_as_written(value)
        if not any(map(_adopt_class_of, leaves)):
            return leaves, structure


def _adopt_class_of(leaf: Any) -> bool:
    # One that can be called, such as a module of Equinox, is a callback.
    if is_array(leaf) or isinstance(leaf, int | float | str) or callable(leaf):
        return False
    for module in filter(None, map(sys.modules.get, _TREE_MODULES)):
        if any(map(is_array, module.tree_flatten(leaf)[0])):
            _register(type(leaf), module.tree_flatten)
            return True
    return False


def _register(cls: type, their_flatten: Any) -> None:
    with _registering:
        if cls not in pytrees.REGISTERED:
            tree.register(
                cls,
                lambda node: their_flatten(node, lambda x: x is not node),
                lambda structure, children: structure.unflatten(list(children)),
            )
