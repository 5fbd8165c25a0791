"""Which processes there are: finding, starting and ending their group."""

from __future__ import annotations

import functools
import os
import sys
from numbers import Real
from typing import Any, NamedTuple

from abstract_api._plugins.registry import process_groups
from abstract_api._support.locks import new_lock
from abstract_api.distributed._background import stop_workers
from abstract_api.distributed._processes import ProcessGroup
from abstract_api.errors import ArgumentError, BackendError

DEFAULT_TIMEOUT = 300.0
# torch counts in whole milliseconds, takes 0 for no limit, and overflows on a much longer one.
_SHORTEST, _LONGEST = 0.001, 1e6

_timeout = DEFAULT_TIMEOUT
_starting = new_lock()
_torch = functools.cache(process_groups)


def init(*, timeout: float | None = None) -> None:
    """Join the other processes that torchrun started, and select this one's GPU if there is one.

    Without it, that happens at the first call that needs them. It does nothing more in a process
    that is on its own, or has a group already. `timeout` limits each later wait for the others, and
    starts as 300 seconds.
    """
    global _timeout
    if timeout is not None:
        _timeout = checked_timeout("init", timeout, _SHORTEST)
    transport = processes(None).transport
    if transport is not None and timeout is not None:
        transport.set_timeout(_timeout)


def shutdown() -> None:
    """End every process group of this process, and forget the timeout. An exit does not need it."""
    global _timeout
    _timeout = DEFAULT_TIMEOUT
    if _may_have_groups():
        stop_workers()
        _torch().stop()


def checked_timeout(name: str, timeout: object, shortest: float = 0) -> float:
    """A `timeout=` argument in seconds. None is the one given to `init`."""
    if timeout is None:
        return _timeout
    if isinstance(timeout, Real) and not isinstance(timeout, bool) and float(timeout) >= shortest:
        return min(float(timeout), _LONGEST)
    raise ArgumentError(
        f"{name}: `timeout` is a number of seconds, {shortest:g} or more, not {timeout!r:.80}"
    )


def processes(group: object) -> ProcessGroup:
    """The group that a `group=` argument means. None is all processes of the job."""
    if isinstance(group, ProcessGroup):
        return group
    if group is None:
        return ProcessGroup(_world())
    transport = _torch().transport(group) if _may_have_groups() else None
    if transport is None:
        raise ArgumentError(f"`group` is a parallel context or a process group, not {group!r:.80}")
    return ProcessGroup(transport)


class RankInfo(NamedTuple):
    """A process's number in a group, and how many there are."""

    rank: int
    size: int


def rank_info(group: object) -> RankInfo:
    """The rank and size for a `group=` argument. It joins no group, so a data worker may ask."""
    if group is None and _running() is None and _is_launched():
        rank, size = os.environ["RANK"], os.environ["WORLD_SIZE"]
        if not (rank.isdecimal() and size.isdecimal() and int(rank) < int(size)):
            raise BackendError(
                f"$RANK is {rank!r}, which is not a rank among $WORLD_SIZE, {size!r}. Use torchrun."
            )
        return RankInfo(int(rank), int(size))
    found = processes(group)
    return RankInfo(found.rank, found.size)


def _may_have_groups() -> bool:
    return "torch.distributed" in sys.modules and _torch() is not None


def _is_launched() -> bool:
    return bool(os.environ.get("RANK") and os.environ.get("WORLD_SIZE"))


def _running() -> Any:
    return _torch().world() if _may_have_groups() else None


def _world() -> Any:
    transport = _running()
    if transport is not None or not _is_launched():
        return transport
    if _torch() is None:
        raise BackendError(
            "$RANK and $WORLD_SIZE are set, but no plugin starts a process group; see "
            "`abstract-api backends` for the torch backend"
        )
    with _starting:
        if _torch().world() is None:
            _torch().start(_timeout)
    return _torch().world()
