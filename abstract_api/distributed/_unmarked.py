"""Noticing slices in a tree that does not mark them, of which a save would keep only the first.

A tensor computed from a slice is known by nothing but its length. So a vector of that length, in
a process that has sharded a model, must be the same on all ranks to be saved as whole.
"""

from __future__ import annotations

import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from abstract_api import tree as trees
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._parallel.context import ParallelContext
from abstract_api._parallel.handles import unpack_parts
from abstract_api.errors import ArgumentError
from abstract_api.nn._modules.slices import Slice, slices_of
from abstract_api.rtti import isa

_over_processes: set[int] = set()
_over_parts: WeakKeyDictionary[ParallelContext, set[int]] = WeakKeyDictionary()
# Each rank keeps statistics of its own for a BatchNorm, and any one's will do.
_MAY_DIFFER = "running_mean", "running_var"


def _lengths(group: Any) -> set[int]:
    """Those of the slices that this process has made, for a parallel context or for processes."""
    return _over_parts.setdefault(group, set()) if isa(group, ParallelContext) else _over_processes


def remember(group: Any, slices: Iterable[Slice]) -> None:
    """Take note of the slices of a model."""
    _lengths(group).update(cut.length for cut in slices if cut.ranks.size > 1)


def checksums(tree: Any) -> dict[str, list[int]]:
    """For each leaf that might be an unmarked slice, a checksum of each of its parts."""
    found = {}
    for name, x, cut in zip(trees.names(tree), trees.leaves(tree), slices_of(tree), strict=True):
        if cut or not isinstance(x, Tensor) or x.ndim != 1 or name.endswith(_MAY_DIFFER):
            continue
        parts = unpack_parts(x) if isa(x.device, ParallelContext) else [x]
        if x.dtype in dt.FLOATING and parts[0].size in _lengths(x.device):
            found[name] = [zlib.crc32(np.asarray(part).tobytes()) for part in parts]
    return found


def refuse_differences(of_each_rank: Sequence[Mapping[str, list[int]]]) -> None:
    """Raise if the ranks' `checksums` show a leaf that is not the same on all."""
    seen = defaultdict[str, set[int]](set)
    for found in of_each_rank:
        for name, sums in found.items():
            seen[name].update(sums)
    for name in (name for name, sums in seen.items() if len(sums) > 1):
        raise ArgumentError(
            f"save: {name!r} differs between the ranks, as one rank's slice of a sharded model "
            "would, and all but the first would be lost. Keep slices in a tree like the model, "
            "as ab.tree.map does. For another vector, save its all_gather or its broadcast."
        )
