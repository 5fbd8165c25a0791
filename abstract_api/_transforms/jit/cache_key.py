"""What must be the same for two calls of a jitted function to share a trace."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from abstract_api._core.default_float import default_float
from abstract_api._core.dtypes import DType
from abstract_api._core.interfaces import AbstractContext
from abstract_api._core.specs import TensorSpec
from abstract_api._support import pytrees
from abstract_api._support.cache import exact_key
from abstract_api._transforms.base.devices import devices_of_leaves
from abstract_api._transforms.jit.flat_call import FlatCall


class CacheKey(NamedTuple):
    structure: pytrees.PyTreeSpec
    """The treedef of `(args, kwargs)`."""
    labels: Hashable
    """See `labels_of`."""
    leaves: tuple[Hashable, ...]
    """A spec for each array. For a static leaf, a key that tells 1 from 1.0 and 0.0 from -0.0."""
    device: AbstractContext
    device_is_default: bool
    """Whether no argument is a tensor, so that a captured tensor may choose another device."""
    default_float: DType
    devices: tuple[AbstractContext | None, ...]
    """That of each array which is a tensor on another than `device`."""


def cache_key(call: FlatCall) -> CacheKey:
    """The key of a call. Making or hashing it raises TypeError if a static leaf is unhashable."""
    pairs = zip(call.leaves, call.specs, strict=True)
    leaves = tuple([spec or exact_key(leaf) for leaf, spec in pairs])
    labels = labels_of(call.structure)
    devices = tuple([None if x is call.device else x for x in devices_of_leaves(call.arrays)])
    return CacheKey(
        call.structure,
        labels,
        leaves,
        call.device,
        call.device_is_default,
        default_float(),
        devices,
    )


def labels_of(structure: pytrees.PyTreeSpec) -> Hashable:
    """An exact key for the dict keys and the classes' static data in a tree, or None if needless.

    Treedefs compare those by `==`, which is enough for strings, but takes `{1: x}` for `{1.0: x}`.
    """
    return exact_key(_labels(structure)) if _has_inexact_labels(structure) else None


def _labels(structure: pytrees.PyTreeSpec) -> tuple[Any, ...]:
    return _frozen(pytrees.static_data(structure))  # type: ignore[no-any-return]


def _frozen(label: Any) -> Any:
    if isinstance(label, dict):
        label = list(label.items())
    if isinstance(label, tuple | list):
        return tuple(map(_frozen, label))
    return label if isinstance(label, Hashable) else None  # The structure itself compares it.


@functools.lru_cache(1024)
def _has_inexact_labels(structure: pytrees.PyTreeSpec) -> bool:
    def inexact(label: object) -> bool:
        if isinstance(label, tuple):
            return any(map(inexact, label))
        is_layout = hasattr(label, "frozen_leaves")  # A layout compares exactly by itself.
        return not (label is None or is_layout or isinstance(label, str | type))

    return inexact(_labels(structure))


def difference(old: CacheKey, new: CacheKey, names: Sequence[str]) -> str:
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
    if old.default_float is not new.default_float:
        return f"the default dtype changed to {new.default_float}"
    if old.device is new.device and old.devices != new.devices:
        return "an argument is on another device"
    return f"the device changed from {old.device} to {new.device}"


def _by_argument(key: CacheKey, names: Sequence[str]) -> dict[str, tuple[Any, list[Any]]]:
    positional, named = key.structure.children()
    leaves = iter(key.leaves)
    trees = zip(
        [*names[: positional.num_children], *named.entries()],
        positional.children() + named.children(),
        strict=True,
    )
    return {name: (part, [next(leaves) for _ in range(part.num_leaves)]) for name, part in trees}
