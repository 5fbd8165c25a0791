"""The library's own uses of optree, on which the public `abstract_api.tree` is built too."""

from __future__ import annotations

import atexit
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from abstract_api._support.locks import finish_before_fork, new_lock

if TYPE_CHECKING:
    from optree import PyTreeSpec as PyTreeSpec

# Two namespaces of optree, which differ only in the order of a dict's children.
SORTED = "abstract_api"
AS_WRITTEN = "abstract_api.as_written"
REGISTERED: dict[type, Callable[[Any], tuple[Any, ...]]] = {}
"""The function that flattens each class of `tree.register`."""
_importing = new_lock()
finish_before_fork(_importing)  # A child would be left with half a module.


@functools.cache
def load_optree() -> Any:
    """The optree module, imported at first use to keep `import abstract_api` quick."""
    with _importing:
        import optree

    # optree offers this mode only as a context manager; the namespace is ours, so it stays on.
    mode = optree.dict_insertion_ordered(True, namespace=AS_WRITTEN)
    mode.__enter__()
    atexit.register(mode.__exit__, None, None, None)
    return optree


def flatten_as_written(tree: Any) -> tuple[list[Any], PyTreeSpec]:
    """Flatten with the order of a dict as part of the structure, since traced code can see it."""
    return load_optree().tree_flatten(tree, namespace=AS_WRITTEN)  # type: ignore[no-any-return]


def flatten_down_to(cls: type, tree: Any) -> tuple[list[Any], PyTreeSpec]:
    """Flatten with each instance of `cls` as a leaf."""
    return load_optree().tree_flatten(tree, lambda x: isinstance(x, cls), namespace=SORTED)  # type: ignore[no-any-return]


def broadcast_prefix(prefix: Any, tree: Any) -> list[Any]:
    """For each leaf of `tree`, the leaf or None that lies above it in `prefix`."""
    optree = load_optree()
    values, structure = optree.tree_flatten(prefix, none_is_leaf=True, namespace=SORTED)
    parts = zip(values, structure.flatten_up_to(tree), strict=True)
    return [value for value, part in parts for _ in optree.tree_leaves(part, namespace=SORTED)]


def containers(tree: Any) -> list[Any]:
    """The nodes of `tree` that are not leaves."""
    nodes: list[Any] = []
    leaves = set(map(id, load_optree().tree_leaves(tree, nodes.append, namespace=SORTED)))
    return [node for node in nodes if id(node) not in leaves]


@functools.lru_cache(256)
def frozen_flags(structure: PyTreeSpec) -> tuple[bool | None, ...]:
    """For each leaf in a module, whether it is frozen. For any other, None."""

    def flags(cls: type, static: Any, children: tuple[list[Any], ...]) -> list[Any]:
        if (frozen := getattr(static, "frozen_leaves", None)) is None:  # Not a module's layout.
            return [flag for child in children for flag in child]
        return [bool(flag) or i in frozen for i, child in enumerate(children) for flag in child]

    unknown: list[Any] = [[None]] * structure.num_leaves
    return tuple(structure.walk(unknown, flags))


def static_data(structure: PyTreeSpec) -> list[Any]:
    """What the containers keep besides their children, such as a module's settings."""
    found: list[Any] = []
    structure.walk([None] * structure.num_leaves, lambda _, static, __: found.append(static))
    return found


def format_structure(structure: PyTreeSpec) -> str:
    """A structure as messages show it, with a star for each leaf."""
    return str(structure).removeprefix("PyTreeSpec(")[:-1].partition(", namespace=")[0]


def paths(structure: PyTreeSpec) -> list[list[str]]:
    """For each leaf, the keys, indices and field names that lead to it."""

    def key(entry: Any) -> str:
        return str(entry.field if isinstance(entry, load_optree().NamedTupleEntry) else entry.entry)

    return [[key(entry) for entry in accessor] for accessor in structure.accessors()]
