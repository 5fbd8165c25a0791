"""Collectives on whole trees, with many small tensors in each message."""

from __future__ import annotations

import itertools
import math
import zlib
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from abstract_api import tree as trees
from abstract_api._array import namespace as xp
from abstract_api._array.define.op import device_of
from abstract_api._array.tensor import Tensor
from abstract_api._core.dims import Dim
from abstract_api._core.hidden_arrays import refuse_hidden_arrays
from abstract_api._core.specs import byte_count
from abstract_api._data.batch_leaves import is_number
from abstract_api._transforms.base.leaves import as_array, on_device
from abstract_api.distributed._groups import group_for
from abstract_api.errors import ArgumentError
from abstract_api.nn._modules.slices import check_slices, refuse_slices, refuse_stray_slices

_T = TypeVar("_T")
BUCKET_BYTES = 25 << 20


def tensors_in(name: str, tree: Any, *, numbers: bool) -> dict[int, Tensor]:
    """The leaves that are arrays, or `numbers`, as tensors, by their position among all leaves."""
    leaves = trees.leaves(tree)
    refuse_hidden_arrays(name, leaves)
    check_slices(tree)
    if numbers:  # The collectives that take every leaf would mix the slices of different ranks.
        refuse_slices(name, tree, "Leave the model out, or call gather_model first.")
    else:
        refuse_stray_slices(name, tree)
    device, found = device_of(leaves), {}
    for i, leaf in enumerate(leaves):
        array = leaf if numbers and is_number(leaf) else as_array(leaf)
        if array is not None:
            found[i] = on_device(array, device)
    return found


def in_buckets(
    name: str,
    collective: Callable[..., Tensor],
    tree: _T,
    chosen: Mapping[int, Tensor],
    bucket_bytes: int,
    group: object,
) -> _T:
    """`tree`, with what `collective(x, label=, group=)` gives for each of the `chosen` leaves."""
    if type(bucket_bytes) is not int or bucket_bytes < 0:
        raise ArgumentError(f"{name}: `bucket_bytes` is an int from 0, not {bucket_bytes!r:.80}")
    leaves, structure = trees.flatten(tree)
    names, buckets = trees.names(tree), _buckets(chosen, bucket_bytes)
    layout = [
        [(names[i], chosen[i].dtype.name, _fixed_shape(chosen[i])) for i in b] for b in buckets
    ]
    whole_tree = label_for(name, layout)
    for number, bucket in enumerate(buckets):
        members = [chosen[i] for i in bucket]
        # Buckets are often alike, and a rank that is out of step must not get another's mean.
        label = f"{whole_tree}, bucket {number}" if len(buckets) > 1 else whole_tree
        attrs = {"label": label, "group": group_for(name, members[0].device, group)}
        if len(members) == 1:
            leaves[bucket[0]] = collective(members[0], **attrs)
            continue
        whole = collective(xp.concat(members, axis=None), **attrs)
        ends = itertools.accumulate((math.prod(x.shape) for x in members), initial=0)
        for i, x, (start, end) in zip(bucket, members, itertools.pairwise(ends), strict=True):
            leaves[i] = xp.reshape(whole[start:end], x.shape)
    return structure.unflatten(leaves)  # type: ignore[return-value]


def label_for(name: str, layout: object) -> str:
    """The ranks compare labels, so trees that differ are refused even if their data is alike."""
    return f"{name} (tree {zlib.crc32(ascii(layout).encode()):08x})"


def _fixed_shape(x: Tensor) -> tuple[int, ...] | None:
    return None if any(isinstance(size, Dim) for size in x.shape) else tuple(x.shape)


def _buckets(tensors: Mapping[int, Tensor], limit: int) -> list[list[int]]:
    """The positions in each bucket. A tensor over the limit, or of unknown size, is alone.

    They are filled from the end of the tree, as a backward pass gives the last layer's first.
    """
    buckets: list[list[int]] = []
    filling: dict[object, tuple[list[int], int]] = {}
    for i, x in reversed([*tensors.items()]):
        size = limit if _fixed_shape(x) is None else byte_count(x.spec)
        if size >= limit:
            buckets.append([i])
            continue
        bucket, filled = filling.get((x.device, x.dtype), (None, 0))
        if bucket is None or filled + size > limit:
            bucket, filled = [], 0
            buckets.append(bucket)
        bucket.append(i)
        filling[x.device, x.dtype] = bucket, filled + size
    return buckets
