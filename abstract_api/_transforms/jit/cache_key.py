"""What must be the same for two calls of a jitted function to share a trace."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from abstract_api._core.interfaces import AbstractContext
from abstract_api._core.specs import TensorSpec
from abstract_api._support import pytrees
from abstract_api._support.cache import exact_key

if TYPE_CHECKING:
    from optree import PyTreeSpec


class TraceKey(NamedTuple):
    structure: PyTreeSpec
    """That of `(args, kwargs)`."""
    labels: Hashable
    leaves: tuple[Hashable, ...]
    """A spec for each array, and an exact key for each other leaf."""
    device: AbstractContext
    by_default: bool
    """Whether the device is only the current placement, so that a captured tensor may choose."""


def labels_of(structure: PyTreeSpec) -> Hashable:
    """The keys of dicts and the static data of classes, where `==` would take 1 for 1.0."""
    return exact_key(_labels(structure)) if _has_loose_labels(structure) else None


def _labels(structure: PyTreeSpec) -> tuple[Any, ...]:
    found: list[Any] = []
    structure.walk([None] * structure.num_leaves, lambda kind, data, children: found.append(data))
    return _frozen(found)  # type: ignore[no-any-return]


def _frozen(label: Any) -> Any:
    if isinstance(label, dict):
        label = list(label.items())
    if isinstance(label, tuple | list):
        return tuple(map(_frozen, label))
    return label if isinstance(label, Hashable) else None  # The structure itself compares it.


@functools.lru_cache(1024)
def _has_loose_labels(structure: PyTreeSpec) -> bool:
    def loose(label: object) -> bool:
        if isinstance(label, tuple):
            return any(map(loose, label))
        is_layout = hasattr(label, "frozen_leaves")  # A layout compares exactly by itself.
        return not (label is None or is_layout or isinstance(label, str | type))

    return loose(_labels(structure))


def difference(old: TraceKey, new: TraceKey, names: Sequence[str]) -> str:
    """Which argument makes two keys differ, in words. `names` are those of the positional ones."""
    before, after = _by_argument(old, names), _by_argument(new, names)
    for name in {**after, **before}:
        if name not in before or name not in after:
            return f"the argument `{name}` was {'given' if name in after else 'left out'}"
        (structure, leaves), (other, others) = before[name], after[name]
        if structure != other or labels_of(structure) != labels_of(other):
            return (
                f"the structure of the argument `{name}` changed from "
                f"{pytrees.format_structure(structure)} to {pytrees.format_structure(other)}"
            )
        for path, a, b in zip(structure.paths(), leaves, others, strict=True):
            where = name + "".join(f"[{step!r}]" for step in path)
            if a != b and isinstance(a, TensorSpec) and isinstance(b, TensorSpec):
                return f"the argument `{where}` changed from {a} to {b}"
            if a != b:
                return f"the argument `{where}`, which is not an array, changed"
    if old.structure != new.structure:
        return "the order of the keyword arguments changed"
    return f"the device changed from {old.device} to {new.device}"


def _by_argument(key: TraceKey, names: Sequence[str]) -> dict[str, tuple[PyTreeSpec, list[Any]]]:
    positional, named = key.structure.children()
    leaves = iter(key.leaves)
    trees = zip(
        [*names[: positional.num_children], *named.entries()],
        positional.children() + named.children(),
        strict=True,
    )
    return {name: (part, [next(leaves) for _ in range(part.num_leaves)]) for name, part in trees}
