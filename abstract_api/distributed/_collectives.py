"""The collectives as users call them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, TypeVar

from abstract_api import tree as trees
from abstract_api._array import namespace as xp
from abstract_api._array.define.arguments import checked_axis
from abstract_api._array.define.op import tensor_of
from abstract_api._array.shape.manipulation import along
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.dims import per_part
from abstract_api._core.interfaces import AbstractContext
from abstract_api._data.batch_leaves import is_tree
from abstract_api._dispatch.scope import placement
from abstract_api._parallel.context import ParallelContext
from abstract_api._support import pytrees
from abstract_api.distributed._buckets import BUCKET_BYTES, in_buckets, label_for, tensors_in
from abstract_api.distributed._groups import group_for
from abstract_api.distributed._ops import (
    ALL_GATHER,
    ALL_REDUCE,
    ALL_TO_ALL,
    BROADCAST,
    REDUCE_SCATTER,
    size_of,
)
from abstract_api.distributed._processes import UnevenLengths
from abstract_api.errors import ArgumentError
from abstract_api.nn._modules.slices import ONLY_ITS_SHAPE, has_shape_of_slice, slices_of
from abstract_api.rtti import isa

Reduction = Literal["sum", "mean", "prod", "min", "max"]
_T = TypeVar("_T")


def _whole_tensor(name: str, x: Any) -> Tensor:
    if has_shape_of_slice(x):
        raise ArgumentError(
            f"{name}: this tensor is one rank's slice of a sharded model, and the other ranks' "
            "hold other elements. Its gradients are averaged already. For whole tensors, call "
            f"gather_model on the tree. {ONLY_ITS_SHAPE}"
        )
    return tensor_of(x)


def _each(name: str, f: Callable[[Tensor, str | None], Tensor], x: Any) -> Any:
    """`f(tensor, label)` for `x`, or for each array and number in it."""
    if not is_tree(x):
        return f(_whole_tensor(name, x), None)
    leaves, structure = trees.flatten(x)
    names, chosen = trees.names(x), tensors_in(name, x, numbers=True)
    label = label_for(name, [names[i] for i in chosen])
    for i, tensor in chosen.items():
        leaves[i] = f(tensor, f"{label}, leaf {i}")
    return structure.unflatten(leaves)


def _joined(name: str, collective: Callable[..., Tensor], x: Any, group: object) -> Any:
    if is_tree(x):
        chosen = tensors_in(name, x, numbers=True)
        return in_buckets(name, collective, x, chosen, BUCKET_BYTES, group)
    x = _whole_tensor(name, x)
    return collective(x, group=group_for(name, x.device, group))


def all_reduce(x: Any, op: Reduction = "sum", *, group: Any = None) -> Any:
    """On every rank, the reduction of all ranks' `x`, a tensor or a tree, element by element.

    It keeps the dtype, except that the mean of integers is float32. With no `group`, the ranks are
    the parts of a packed `x`, and for any other `x` all processes of the job.
    """
    return _joined("all_reduce", partial(ALL_REDUCE, op=op), x, group)


def average_gradients(grads: _T, *, bucket_bytes: int = BUCKET_BYTES, group: Any = None) -> _T:
    """The mean over the ranks of each floating tensor in a tree, such as `(loss, grads)`.

    Tensors of one dtype are joined into buckets of up to `bucket_bytes`, 25 MiB by default, and
    each bucket is one `all_reduce`. Under `jit` it starts as soon as the backward pass has filled
    it. Frozen parameters, integers and other leaves are kept.
    """
    name, frozen = "average_gradients", pytrees.frozen_flags(trees.structure(grads))
    tensors = tensors_in(name, grads, numbers=False).items()
    sliced = slices_of(grads)  # The gradients of a sharded model are averaged already.
    chosen = {i: x for i, x in tensors if x.dtype in dt.FLOATING and not (frozen[i] or sliced[i])}
    return in_buckets(name, partial(ALL_REDUCE, op="mean"), grads, chosen, bucket_bytes, group)


def all_gather(x: Any, *, axis: int = 0, group: Any = None) -> Any:
    """On every rank, all ranks' `x` joined along `axis`, in their order. Scalars give a vector.

    Their lengths along `axis` may differ, except in a traced function between processes or where
    `specs` leaves the length open. For a new axis, gather `x[None]`. A tree gives a tree.
    """
    return _each("all_gather", partial(_gathered, axis=axis, group=group), x)


def _gathered(x: Tensor, label: str | None, axis: int, group: object) -> Tensor:
    x = x if x.ndim else x[None]
    axis = checked_axis("all_gather", axis, x.ndim)
    attribute = group_for("all_gather", x.device, group)
    attrs = {"axis": axis, "size": size_of(attribute, x.device), "label": label, "group": attribute}
    lengths = per_part(x.shape[axis]) if attribute is None else ()
    if not lengths:
        try:
            return ALL_GATHER(x, **attrs)
        except UnevenLengths as uneven:  # The processes have just compared their shapes.
            if isa(x.device, ParallelContext):
                raise
            lengths = uneven.lengths
    longest = max(lengths)
    widths = [(0, longest - n if i == axis else 0) for i, n in enumerate(x.shape)]
    padded = ALL_GATHER(xp.pad(x, widths), **attrs)
    kept = (slice(i * longest, i * longest + n) for i, n in enumerate(lengths))
    return xp.concat([padded[along(axis, span)] for span in kept], axis=axis)


def reduce_scatter(x: Any, op: Reduction = "sum", *, axis: int = 0, group: Any = None) -> Any:
    """`all_reduce(x, op)` cut into equal pieces along `axis`, of which each rank gets its own."""

    def piece(x: Tensor, label: str | None) -> Tensor:
        ranks = group_for("reduce_scatter", x.device, group)
        size = size_of(ranks, x.device)
        return REDUCE_SCATTER(x, op=op, axis=axis, size=size, label=label, group=ranks)

    return _each("reduce_scatter", piece, x)


def all_to_all(x: Any, *, split_axis: int = 0, concat_axis: int = 0, group: Any = None) -> Any:
    """Cut `x` into equal pieces along `split_axis`, and send the `i`th to rank `i`.

    Each rank joins what it gets along `concat_axis`, in the senders' order. A tree gives a tree.
    """

    def exchanged(x: Tensor, label: str | None) -> Tensor:
        ranks = group_for("all_to_all", x.device, group)
        axes = {"split_axis": split_axis, "concat_axis": concat_axis}
        return ALL_TO_ALL(x, **axes, size=size_of(ranks, x.device), label=label, group=ranks)

    return _each("all_to_all", exchanged, x)


def broadcast(x: Any, root: int = 0, *, group: Any = None) -> Any:
    """On every rank, the tensor or tree `x` of the rank `root`.

    The others' must have its structure, shapes and dtypes. Only arrays and numbers are sent: each
    rank keeps its other leaves, such as text, for which there is `set_state`.
    """
    return _joined("broadcast", partial(BROADCAST, root=root), x, group)


def barrier(group: Any = None) -> None:
    """Wait until every rank has come here. In a traced function, that happens at each call."""
    device = group if isa(group, AbstractContext) else placement().device
    nothing = xp.zeros(0, dtype=dt.bool, device=device)
    ALL_REDUCE(nothing, op="max", label="barrier", group=group_for("barrier", device, group))
