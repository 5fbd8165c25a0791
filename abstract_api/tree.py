"""Trees: nested tuples, lists, dicts, named tuples and registered classes, with leaves.

None is an empty tree, not a leaf. A dict's leaves come in the order of its sorted keys.
"""

from __future__ import annotations

import atexit
import functools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeVar

from abstract_api._support.locks import finish_before_fork, new_lock
from abstract_api.errors import ArgumentError

if TYPE_CHECKING:
    from optree import PyTreeSpec

__all__ = ["flatten", "leaves", "map", "names", "register", "structure", "unflatten"]

_T = TypeVar("_T")
_SORTED = "abstract_api"
_AS_WRITTEN = "abstract_api.as_written"
_registered: set[type] = set()
_importing = new_lock()
finish_before_fork(_importing)  # A child would be left with half a module.


@functools.cache
def _optree() -> Any:
    """The optree module, imported at first use to keep `import abstract_api` quick."""
    with _importing:
        import optree

    # optree offers this mode only as a context manager; the namespace is ours, so it stays on.
    mode = optree.dict_insertion_ordered(True, namespace=_AS_WRITTEN)
    mode.__enter__()
    atexit.register(mode.__exit__, None, None, None)
    return optree


def flatten(tree: Any) -> tuple[list[Any], PyTreeSpec]:
    """The leaves of `tree`, and the structure that `unflatten` puts them back into."""
    return _optree().tree_flatten(tree, namespace=_SORTED)  # type: ignore[no-any-return]


def _flatten_as_written(tree: Any) -> tuple[list[Any], PyTreeSpec]:
    """Like `flatten`, but the order of a dict is part of the structure: traced code can see it."""
    return _optree().tree_flatten(tree, namespace=_AS_WRITTEN)  # type: ignore[no-any-return]


def _flatten_down_to(cls: type, tree: Any) -> tuple[list[Any], PyTreeSpec]:
    """Like `flatten`, but each instance of `cls` is a leaf."""
    return _optree().tree_flatten(tree, lambda x: isinstance(x, cls), namespace=_SORTED)  # type: ignore[no-any-return]


def _spread(prefix: Any, tree: Any) -> list[Any]:
    """For each leaf of `tree`, the leaf or None that stands over it in `prefix`."""
    values, outline = _optree().tree_flatten(prefix, none_is_leaf=True, namespace=_SORTED)
    parts = zip(values, outline.flatten_up_to(tree), strict=True)
    return [value for value, part in parts for _ in leaves(part)]


def _nodes(tree: Any) -> tuple[list[Any], list[Any]]:
    """The containers in `tree`, and its leaves."""
    met: list[Any] = []
    found = _optree().tree_leaves(tree, lambda x: met.append(x), namespace=_SORTED)
    ids = {id(leaf) for leaf in found}
    return [x for x in met if id(x) not in ids], found


@functools.lru_cache(256)
def _frozen(structure: PyTreeSpec) -> tuple[bool | None, ...]:
    """For each leaf in a module, whether it is frozen. For any other, None."""

    def flags(cls: type, static: Any, children: tuple[list[Any], ...]) -> list[Any]:
        if (frozen := getattr(static, "_frozen_children", None)) is None:
            return [flag for child in children for flag in child]
        return [bool(flag) or i in frozen for i, child in enumerate(children) for flag in child]

    unknown: list[Any] = [[None]] * structure.num_leaves
    return tuple(structure.walk(unknown, flags))


def _statics(structure: PyTreeSpec) -> list[Any]:
    """What the containers keep besides their children, such as a module's settings."""
    found: list[Any] = []
    structure.walk([None] * structure.num_leaves, lambda _, static, __: found.append(static))
    return found


def _shown(structure: PyTreeSpec) -> str:
    """A structure as messages show it, with a star for each leaf."""
    return str(structure).removeprefix("PyTreeSpec(")[:-1].partition(", namespace=")[0]


def unflatten(structure: PyTreeSpec, leaves: Iterable[Any]) -> Any:
    """The tree with this structure and these leaves."""
    leaves = list(leaves)
    if len(leaves) != structure.num_leaves:
        raise ArgumentError(f"the structure has {structure.num_leaves} leaves, not {len(leaves)}")
    return structure.unflatten(leaves)


def leaves(tree: Any) -> list[Any]:
    """The leaves of `tree`."""
    return flatten(tree)[0]


def names(tree: Any) -> list[str]:
    """The path to each leaf, in the order of `leaves`, as in `layers.0.weight`."""
    return [".".join(steps) for steps in _steps(structure(tree))]


def _steps(outline: PyTreeSpec) -> list[list[str]]:
    def step(entry: Any) -> str:
        return str(entry.field if isinstance(entry, _optree().NamedTupleEntry) else entry.entry)

    return [[step(entry) for entry in accessor] for accessor in outline.accessors()]


def structure(tree: Any) -> PyTreeSpec:
    """The structure of `tree`. Structures compare and hash by value."""
    return flatten(tree)[1]


def map(f: Callable[..., Any], tree: Any, *rest: Any) -> Any:
    """A tree like `tree` holding `f` of each leaf and of its counterparts in `rest`."""
    first, outline = flatten(tree)
    try:
        others = [outline.flatten_up_to(other) for other in rest]
    except ValueError as error:
        raise ArgumentError(f"tree.map: the trees differ in structure: {error}") from None
    return outline.unflatten([f(*group) for group in zip(first, *others, strict=True)])


def register(
    cls: type[_T],
    flatten: Callable[[_T], tuple[Any, ...]],
    unflatten: Callable[[Any, Iterable[Any]], _T],
) -> None:
    """Make `cls` a container of trees.

    `flatten(obj)` gives `(children, static)`, and `unflatten(static, children)` rebuilds it. A
    third item from `flatten` gives the children names.
    """
    for namespace in (_SORTED, _AS_WRITTEN):
        try:
            _optree().register_pytree_node(cls, flatten, unflatten, namespace=namespace)
        except (TypeError, ValueError) as error:
            raise ArgumentError(f"tree.register: {error}") from None
    _registered.add(cls)
