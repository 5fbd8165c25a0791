"""The half of `ab.distributed` that needs torch: starting, finding and ending process groups."""

from __future__ import annotations

import atexit
import logging
import os
import time
import uuid
import weakref
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from abstract_api.errors import ArgumentError, BackendError, WaitError
from abstract_torch._distributed import loopback
from abstract_torch._distributed.store import TimedStore
from abstract_torch._distributed.transport import Transport, reason

_transports: weakref.WeakKeyDictionary[Any, Transport] = weakref.WeakKeyDictionary()
_started: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
"""The default group if `start` made it, with the id of the process that did."""


def world() -> Transport | None:
    """torch's default group, if there is one."""
    return transport(dist.group.WORLD) if dist.is_available() and dist.is_initialized() else None


def transport(group: object) -> Transport | None:
    """The one transport of a ProcessGroup. None for anything else."""
    if not dist.is_available():
        return None
    if type(group) is int and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ArgumentError(
            "this process is not a member of the group, for which torch's new_group gave it "
            f"{group}. Use a group only on the ranks that it lists."
        )
    if not isinstance(group, dist.ProcessGroup):
        return None
    if group not in _transports:
        # The store of a group that `start` made is new already.
        ours = dist.group.WORLD is not None and dist.group.WORLD in _started
        attempt = "" if ours else os.environ.get("TORCHELASTIC_RESTART_COUNT", "")
        _transports.setdefault(group, Transport(group, f"abstract_api/{attempt}/"))
    return _transports[group]


def start(timeout: float) -> None:
    """Make the default group that torchrun's environment variables describe."""
    if not dist.is_available():
        raise BackendError(f"torch {torch.__version__} was built without torch.distributed")
    limit = timedelta(seconds=timeout)
    loopback.release_transports()
    try:
        if host := loopback.own_address():
            store, rank, size = loopback.rendezvous(host, limit)
            loopback.confine_transports()
        else:
            store, rank, size = next(dist.rendezvous("env://", timeout=limit))  # type: ignore[attr-defined]
        store = dist.PrefixStore(_new_prefix(store, rank, size, timeout), store)  # type: ignore[attr-defined]
        backends = _backends(TimedStore(store, timeout), rank, size, timeout)
        dist.init_process_group(backends, store=store, rank=rank, world_size=size, timeout=limit)
    except ValueError as error:
        raise BackendError(f"cannot start the process group: {error}. Use torchrun.") from None
    except RuntimeError as error:
        raise WaitError(
            f"the process group did not start, with a timeout of {timeout:g} s: {reason(error)}"
        ) from error
    _started[dist.group.WORLD] = os.getpid()


def _new_prefix(shared: Any, rank: int, size: int, timeout: float) -> str:
    """A name that all ranks agree on, and under which nothing has been stored.

    torchrun's store outlives its workers, and their count of restarts can differ between machines.
    So each rank leaves a token of its own, and rank 0 answers every token until all have heard it.
    """
    store, token = TimedStore(shared, timeout), f"abstract_api/{uuid.uuid4().hex}"
    if rank:
        store.set(f"abstract_api/token/{rank}", token)
        if not store.appears(token):
            raise _absent([0], timeout)
        prefix = store.get(token).decode()
        store.set(f"{prefix}/heard/{rank}", "")
        return prefix
    missing = list(range(1, size))
    while missing := [other for other in missing if not store.has(f"{token}/heard/{other}")]:
        if store.is_late:
            raise _absent(missing, timeout)
        for key in (f"abstract_api/token/{other}" for other in missing):
            if store.has(key):
                store.set(store.get(key).decode(), token)
        time.sleep(0.01)
    return token


def _absent(ranks: list[int], timeout: float) -> WaitError:
    return WaitError(
        f"the process group did not start: rank {', '.join(map(str, ranks))} did not join within "
        f"{timeout:g} s. Call ab.distributed.init() on every rank, before any long work."
    )


def _backends(store: TimedStore, rank: int, size: int, timeout: float) -> str:
    """Select this process's GPU, and name what carries the tensors of each kind of device."""

    def of_all_ranks(name: str, own: str) -> list[str]:
        store.set(f"abstract_api/{name}/{rank}", own)
        keys = [f"abstract_api/{name}/{other}" for other in range(size)]
        if missing := [other for other, key in enumerate(keys) if not store.appears(key)]:
            raise _absent(missing, timeout)
        return [store.get(key).decode() for key in keys]

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    gpus = [str(torch.cuda.get_device_properties(i).uuid) for i in range(count)]
    # Only torchrun sets LOCAL_RANK. The ranks that see the same GPUs can take them in turn.
    seen = of_all_ranks("visible", " ".join(gpus))
    index = int(os.environ.get("LOCAL_RANK", seen[:rank].count(seen[rank]))) % max(count, 1)
    if gpus:
        torch.cuda.set_device(index)
    if not any(seen):
        return "gloo"
    taken = of_all_ranks("taken", gpus[index] if gpus else "")
    if all(taken) and len(set(taken)) == size and dist.is_nccl_available():
        return "cpu:gloo,cuda:nccl"
    logging.getLogger("abstract_api").warning(
        "tensors on a GPU will travel by way of the host: NCCL needs a GPU of its own for each rank"
    )
    return "gloo"


def stop() -> None:
    """Destroy the default group and all others."""
    if world() is not None:
        dist.destroy_process_group()
    loopback.release_transports()


@atexit.register
def _stop_ours() -> None:
    # gloo's threads can abort an interpreter that is shutting down. A fork does not have them.
    if os.getpid() in _started.values() and dist.group.WORLD in list(_started):
        stop()
