"""The collectives as users call them, and which group a call means."""

from __future__ import annotations

from typing import Any, Literal

from abstract_api._array import namespace as xp
from abstract_api._array.arguments import checked_axis
from abstract_api._array.manipulation import along
from abstract_api._array.op import tensor_of
from abstract_api._array.tensor import Operand, Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.dims import per_part
from abstract_api._core.interfaces import AbstractContext
from abstract_api._dispatch.scope import placement
from abstract_api._parallel.context import ParallelContext
from abstract_api.distributed._ops import (
    ALL_GATHER,
    ALL_REDUCE,
    BROADCAST,
    RANK,
    REDUCE_SCATTER,
    size_of,
)
from abstract_api.distributed._processes import ProcessGroup, UnevenLengths
from abstract_api.distributed._world import processes
from abstract_api.errors import BackendError
from abstract_api.rtti import isa

Reduction = Literal["sum", "mean", "prod", "min", "max"]


def group_for(name: str, device: AbstractContext, group: object) -> ProcessGroup | None:
    """The attribute for a `group=` argument, for a collective on a tensor of `device`."""
    if not isa(group, ParallelContext):
        return None if group is None else processes(group)
    if group is not device:
        raise BackendError(
            f"{name}: the group is {group}, but the tensor is not packed there: it is on {device}"
        )
    return None


def _where(group: object) -> AbstractContext:
    return group if isa(group, ParallelContext) else placement().device


def world_size(group: Any = None) -> int:
    """How many ranks the group has: its processes, or its parts with nested contexts flattened.

    With no `group`, it is the current placement if that is parallel, and else all processes.
    """
    device = _where(group)
    return size_of(group_for("world_size", device, group), device)


def rank(group: Any = None) -> Any:
    """This process's number in the group, from 0. For a parallel context, a tensor of each part's.

    With no `group`, it is the current placement if that is parallel, and else all processes.
    """
    device = _where(group)
    attribute = group_for("rank", device, group)
    if attribute is None and isa(device, ParallelContext):
        return RANK(xp.asarray(False, device=device))
    return processes(attribute).rank


def all_reduce(x: Operand, op: Reduction = "sum", *, group: Any = None) -> Tensor:
    """On every rank, the reduction of all ranks' `x`, element by element.

    It keeps the dtype, except that the mean of integers is float32. With no `group`, the ranks are
    the parts of a packed `x`, and for any other `x` all processes of the job.
    """
    x = tensor_of(x)
    return ALL_REDUCE(x, op=op, group=group_for("all_reduce", x.device, group))


def all_gather(x: Operand, *, axis: int = 0, group: Any = None) -> Tensor:
    """On every rank, all ranks' `x` joined along `axis`, in their order. Scalars give a vector.

    Their lengths along `axis` may differ, except between processes in a traced function. For a new
    axis, gather `x[None]`.
    """
    x = tensor_of(x)
    x = x if x.ndim else x[None]
    axis = checked_axis("all_gather", axis, x.ndim)
    attribute = group_for("all_gather", x.device, group)
    attrs = {"axis": axis, "size": size_of(attribute, x.device), "group": attribute}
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


def reduce_scatter(
    x: Operand, op: Reduction = "sum", *, axis: int = 0, group: Any = None
) -> Tensor:
    """`all_reduce(x, op)` cut into equal pieces along `axis`, of which each rank gets its own."""
    x = tensor_of(x)
    attribute = group_for("reduce_scatter", x.device, group)
    return REDUCE_SCATTER(x, op=op, axis=axis, size=size_of(attribute, x.device), group=attribute)


def broadcast(x: Operand, root: int = 0, *, group: Any = None) -> Tensor:
    """On every rank, the `x` of the rank `root`. The others' must have its shape and dtype."""
    x = tensor_of(x)
    return BROADCAST(x, root=root, group=group_for("broadcast", x.device, group))


def barrier(group: Any = None) -> None:
    """Wait until every rank has come here. In a traced function, that happens at each call.

    With no `group`, it is the current placement if that is parallel, and else all processes.
    """
    device = _where(group)
    nothing = xp.zeros(0, dtype=dt.bool, device=device)
    ALL_REDUCE(nothing, op="max", label="barrier", group=group_for("barrier", device, group))
