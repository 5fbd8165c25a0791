"""Trees: nested tuples, lists, dicts, named tuples and registered classes, with leaves.

None is an empty tree, not a leaf. A dict's leaves come in the order of its sorted keys.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeVar

from abstract_api._support.pytrees import AS_WRITTEN, REGISTERED, SORTED, load_optree, paths
from abstract_api.errors import ArgumentError

if TYPE_CHECKING:
    from optree import PyTreeSpec

__all__ = ["flatten", "leaves", "map", "names", "register", "structure", "unflatten"]

_T = TypeVar("_T")
_IsLeaf = Callable[[Any], bool] | None


def flatten(tree: Any, is_leaf: _IsLeaf = None) -> tuple[list[Any], PyTreeSpec]:
    """The leaves of `tree`, and the structure that `unflatten` puts them back into.

    Here and below, a part for which `is_leaf` holds is one leaf. A module is one node, whose
    children are all its arrays, so to reach those inside it use `Module.map_modules`.
    """
    return load_optree().tree_flatten(tree, is_leaf, namespace=SORTED)  # type: ignore[no-any-return]


def unflatten(structure: PyTreeSpec, leaves: Iterable[Any]) -> Any:
    """The tree with this structure and these leaves."""
    leaves = list(leaves)
    if len(leaves) != structure.num_leaves:
        raise ArgumentError(f"the structure has {structure.num_leaves} leaves, not {len(leaves)}")
    return structure.unflatten(leaves)


def leaves(tree: Any, is_leaf: _IsLeaf = None) -> list[Any]:
    """The leaves of `tree`."""
    return flatten(tree, is_leaf)[0]


def names(tree: Any, is_leaf: _IsLeaf = None) -> list[str]:
    """The path to each leaf, in the order of `leaves`, as in `layers.0.weight`."""
    return [".".join(path) for path in paths(structure(tree, is_leaf))]


def structure(tree: Any, is_leaf: _IsLeaf = None) -> PyTreeSpec:
    """The structure of `tree`. Structures compare and hash by value."""
    return flatten(tree, is_leaf)[1]


def map(f: Callable[..., Any], tree: Any, *rest: Any, is_leaf: _IsLeaf = None) -> Any:
    """A tree like `tree` holding `f` of each leaf and of its counterparts in `rest`."""
    first, treedef = flatten(tree, is_leaf)
    try:
        others = [treedef.flatten_up_to(other) for other in rest]
    except ValueError as error:
        raise ArgumentError(f"tree.map: the trees differ in structure: {error}") from None
    return treedef.unflatten([f(*group) for group in zip(first, *others, strict=True)])


def register(
    cls: type[_T],
    flatten: Callable[[_T], tuple[Any, ...]],
    unflatten: Callable[[Any, Iterable[Any]], _T],
) -> None:
    """Make `cls` a container of trees.

    `flatten(obj)` gives `(children, static)`, and `unflatten(static, children)` rebuilds it. A
    third item from `flatten` gives the children names.
    """
    for namespace in (SORTED, AS_WRITTEN):
        try:
            load_optree().register_pytree_node(cls, flatten, unflatten, namespace=namespace)
        except (TypeError, ValueError) as error:
            raise ArgumentError(f"tree.register: {error}") from None
    REGISTERED[cls] = flatten
