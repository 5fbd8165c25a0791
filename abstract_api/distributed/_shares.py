"""What each rank has of its own: a share of the batch, and a key."""

from __future__ import annotations

from typing import Any, TypeVar

from abstract_api import random, tree as trees
from abstract_api._array import namespace as xp
from abstract_api._array.define.arguments import checked_axis
from abstract_api._array.define.op import fresh, tensor_of
from abstract_api._array.shape.manipulation import along
from abstract_api._array.tensor import Tensor
from abstract_api._core.hidden_arrays import refuse_hidden_arrays
from abstract_api._core.host import is_array
from abstract_api._core.interfaces import AbstractContext
from abstract_api._data.batch_leaves import is_not_numeric
from abstract_api._dispatch.scope import home, placement
from abstract_api._parallel.context import ParallelContext
from abstract_api._parallel.handles import pack_parts
from abstract_api._support import pytrees
from abstract_api._transforms.base.leaves import Array, as_array
from abstract_api.distributed._groups import group_for
from abstract_api.distributed._ops import RANK, size_of
from abstract_api.distributed._world import rank_info
from abstract_api.errors import ArgumentError, ShapeError
from abstract_api.rtti import isa

_T = TypeVar("_T")


def rank_key(key: Tensor, *, group: Any = None) -> Tensor:
    """A different key on each rank, from one that they share: `ab.random.fold_in(key, rank)`."""
    key = tensor_of(key)
    device = _device_for(key, group)
    number = RANK(xp.asarray(False, device=device), group=group_for("rank_key", device, group))
    return random.fold_in(key.to_device(device), number)


def shard(batch: _T, *, axis: int = 0, group: Any = None) -> _T:
    """This rank's share of a batch that all ranks have: of each array, a run of rows along `axis`.

    The shares are equal, so that the mean of their means is the mean of the batch. If the rows do
    not divide evenly, it raises `ShapeError`. For a parallel context, the result is packed:
    that is `group`, a tensor's device, or for a NumPy array the placement.
    """
    leaves, structure = trees.flatten(batch)
    refuse_hidden_arrays("shard", leaves)
    arrays = [leaf if is_not_numeric(leaf) else as_array(leaf) for leaf in leaves]
    if all(array is None for array in arrays):
        raise ArgumentError(f"shard takes an array, or a tree of them, not {batch!r:.80}")
    named = zip(trees.names(batch), leaves, arrays, strict=True)
    shares = [leaf if x is None else _share(name, x, axis, group) for name, leaf, x in named]
    _refuse_listed_rows(batch, {x.shape[axis] for x in arrays if x is not None})
    return structure.unflatten(shares)  # type: ignore[return-value]


def _refuse_listed_rows(batch: object, lengths: set[Any]) -> None:
    """A list of labels or names is a tree, which would stay whole beside its rows' shares."""
    for node in pytrees.flatten_down_to(list, batch)[0]:
        if not isinstance(node, list):
            continue
        if any(map(is_array, trees.leaves(node))):
            _refuse_listed_rows(tuple(node), lengths)
        elif len(node) in lengths:
            raise ArgumentError(
                f"shard: the list {node!r:.60} has an item for each row, but only arrays are "
                "divided. Make it one with np.asarray, or a tuple if each rank is to have it all."
            )


def _device_for(x: Array, group: object) -> AbstractContext:
    """Where the ranks' shares of `x` belong."""
    if isa(group, AbstractContext):
        return group
    return x.device if isinstance(x, Tensor) else placement().device


def _share(name: str, x: Array, axis: int, group: object) -> Array:
    device = _device_for(x, group)
    attribute = group_for("shard", device, group)
    subject = f"shard: the leaf {name!r}" if name else "shard"
    axis, count = checked_axis(subject, axis, x.ndim), size_of(attribute, device)
    rows, left = x.shape[axis] // count, x.shape[axis] % count
    if isinstance(left, int) and left:
        raise ShapeError(
            f"shard: {x.shape[axis]} rows do not divide evenly among {count} ranks. Use a batch "
            f"size that is a multiple of {count}, and drop or pad a short last batch."
        )

    def rows_of(rank: int) -> Any:
        key: Any = along(axis, slice(rank * rows, (rank + 1) * rows))
        return fresh(x[key]) if isinstance(x, Tensor) else x[key]

    if home(device) is device:
        if attribute is not None or not isa(device, ParallelContext):
            return rows_of(rank_info(attribute).rank)  # type: ignore[no-any-return]
        if not (isinstance(x, Tensor) and x.device is device):
            members = enumerate(device.members)
            return pack_parts(device, [xp.asarray(rows_of(i), device=d) for i, d in members])
    # One graph serves every rank, so it asks for the rank when it runs.
    number = RANK(xp.asarray(False, device=device), size=count, group=attribute)
    shares = xp.reshape(
        xp.asarray(x, device=device), (*x.shape[:axis], count, rows, *x.shape[axis + 1 :])
    )
    return shares[along(axis, number)]
