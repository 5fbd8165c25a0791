"""The structure of a tree as plain data, for a process that may lack the tree's classes."""

from __future__ import annotations

import collections
import pkgutil
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from abstract_api._support import pytrees
from abstract_api._support.cache import exact_key

if TYPE_CHECKING:
    from optree import PyTreeSpec

_KINDS: dict[object, str] = {
    type(None): "none",
    tuple: "tuple",
    list: "list",
    dict: "dict",
    collections.OrderedDict: "dict",
    collections.defaultdict: "dict",
}
_PLAIN_MODULES = {"KeyValueCache": ("keys", "values", "length")}
"""The classes of `ab.nn` that hold only these tensors, and so can be stored by their name."""


def _is_plain(name: str, fields: object) -> bool:
    return name in _PLAIN_MODULES and fields == _PLAIN_MODULES[name]


def _static_of(cls: type, data: Any) -> Any:
    """The static data of a class, or for one of `_PLAIN_MODULES` the names of its tensors."""
    names = getattr(data, "names", None) if cls.__module__ == "abstract_api.nn" else None
    return names if _is_plain(cls.__name__, names) else data


@dataclass
class Outline:
    """Stands in for a `PyTreeSpec` in the calling convention of a loaded function.

    Where a named tuple or a class was traced, it takes one of the same fields, or of the same name
    and static data, or else a plain tuple of the children. It builds a look-alike for a named
    tuple, and a plain tuple for a class other than `nn.KeyValueCache`.
    """

    kind: str
    """One of leaf, none, tuple, list, dict, namedtuple and class."""
    children: tuple[Outline, ...] = ()
    name: str = ""
    """The name of a named tuple's type, or of a class."""
    static: Any = None
    """The keys of a dict, the fields of a named tuple, or the static data of a class."""
    _named_tuple: Any = field(init=False, default=None)

    def __post_init__(self) -> None:
        if self.kind in ("dict", "namedtuple") and not (
            type(self.static) is tuple
            and len(set(self.static)) == len(self.static) == len(self.children)
        ):
            raise ValueError(f"a {self.kind} needs a distinct key for each of its children")
        if self.kind == "namedtuple":
            # It accepts only identifiers, and renames any field that is not one.
            self._named_tuple = collections.namedtuple(self.name, self.static, rename=True)  # type: ignore[misc]

    @staticmethod
    def of(structure: PyTreeSpec | Outline) -> Outline:
        """The outline of a structure."""
        if isinstance(structure, Outline):
            return structure

        def node(cls: type, data: Any, children: tuple[Outline, ...]) -> Outline:
            kind = _KINDS.get(cls)
            if kind == "dict":
                keys = data[1] if cls is collections.defaultdict else data
                return Outline(kind, children, static=tuple(keys))
            if kind:
                return Outline(kind, children)
            if data is cls and hasattr(cls, "_fields"):
                return Outline("namedtuple", children, cls.__name__, tuple(cls._fields))
            return Outline("class", children, cls.__name__, _static_of(cls, data))

        leaves: list[Any] = [Outline("leaf")] * structure.num_leaves
        return structure.walk(leaves, node)

    @property
    def num_children(self) -> int:
        """The number of subtrees."""
        return len(self.children)

    def unflatten(self, leaves: Iterable[Any]) -> Any:
        """The tree of this outline that has these leaves."""
        leaves = iter(leaves)  # The children share it, and each takes its own leaves.
        items = [child.unflatten(leaves) for child in self.children]
        match self.kind:
            case "leaf":
                return next(leaves)
            case "none":
                return None
            case "list":
                return items
            case "dict":
                return dict(zip(self.static, items, strict=True))
            case "namedtuple":
                return self._named_tuple(*items)
            case "class" if _is_plain(self.name, self.static) and len(items) == len(self.static):
                return pkgutil.resolve_name(f"abstract_api.nn:{self.name}")(*items)
        return tuple(items)

    def flatten_up_to(self, value: Any) -> list[Any]:
        """What `value` has where this outline has leaves. Raises ValueError if it does not fit."""
        if self.kind == "leaf":
            return [value]
        items = self._items(value)
        if items is None or len(items) != len(self.children):
            raise ValueError(f"expected {self._describe()}, not {value!r:.200}")
        pairs = zip(self.children, items, strict=True)
        return [leaf for child, item in pairs for leaf in child.flatten_up_to(item)]

    def _items(self, value: Any) -> list[Any] | None:
        """The children of `value`, if it is the right sort of container."""
        cls, kind = type(value), self.kind
        if _KINDS.get(cls) == kind == "dict":
            return [value[key] for key in self.static] if value.keys() == set(self.static) else None
        if _KINDS.get(cls) == kind or (cls is tuple and kind in ("namedtuple", "class")):
            return list(value or ())
        if kind == "namedtuple" and isinstance(value, tuple):
            return list(value) if getattr(cls, "_fields", None) == self.static else None
        if kind == "class" and cls.__name__ == self.name:
            level = pytrees.load_optree().tree_flatten_one_level(
                value, namespace=pytrees.AS_WRITTEN
            )
            return (
                level[0] if exact_key(_static_of(cls, level[1])) == exact_key(self.static) else None
            )
        return None

    def _describe(self) -> str:
        count = len(self.children)
        return {
            "none": "None",
            "dict": f"a dict with the keys {self.static}",
            "namedtuple": f"a named tuple with the fields {self.static}, or a tuple of {count}",
            "class": f"a {self.name} with the static data {self.static!r}, or a tuple of {count}",
        }.get(self.kind, f"a {self.kind} of {count}")
