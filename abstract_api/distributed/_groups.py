"""Resolving the `group=` argument, and this process's rank in a group."""

from __future__ import annotations

from typing import Any

from abstract_api._array import namespace as xp
from abstract_api._core.interfaces import AbstractContext
from abstract_api._parallel.context import ParallelContext
from abstract_api.distributed._ops import RANK, size_of
from abstract_api.distributed._processes import ProcessGroup
from abstract_api.distributed._world import processes, rank_info
from abstract_api.errors import BackendError
from abstract_api.rtti import isa


def group_for(name: str, device: AbstractContext, group: object) -> ProcessGroup | None:
    """The attribute for a `group=` argument, for a collective on a tensor of `device`."""
    if isa(group, AbstractContext):
        if group is not device:
            raise BackendError(
                f"{name}: the group is {group}, but the tensor is not packed there: it is on "
                f"{device}"
            )
        return None
    if group is not None:
        return processes(group)
    # Either guess would let replicas drift apart with no error.
    if isa(device, ParallelContext) and (size := rank_info(None).size) > 1:
        raise BackendError(
            f"{name}: the ranks could be the parts of {device}, or the {size} processes. Give "
            "`group=`: the parallel context, or torch.distributed.group.WORLD."
        )
    return None


def without_device(group: object) -> object:
    """`group`, or None if it is a device: the ranks of a plain tensor are all processes."""
    return None if isa(group, AbstractContext) else group


def world_size(group: Any = None) -> int:
    """How many processes the job has, or `group`. For a parallel context, how many parts.

    `world_size(x.device)` counts the ranks of a collective on `x`, whether or not it is packed.
    """
    if isa(group, ParallelContext):
        return size_of(None, group)
    return rank_info(without_device(group)).size


def rank(group: Any = None) -> Any:
    """This process's number in the job or in `group`, as an int from 0.

    For a parallel context, it is a packed tensor of each part's. `rank(x.device)` serves both.
    """
    if isa(group, ParallelContext):
        return RANK(xp.asarray(False, device=group))
    return rank_info(without_device(group)).rank
