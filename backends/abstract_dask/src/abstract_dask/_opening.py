"""Making contexts: finding the worker, checking its versions, and starting a session there."""

from __future__ import annotations

import atexit
import contextlib
import math
import pickle
import pkgutil
from typing import Any
from weakref import WeakValueDictionary

from distributed import Client

from abstract_api.backend import new_lock
from abstract_api.errors import ArgumentError, BackendError
from abstract_dask._cluster import running_cluster
from abstract_dask._commands import Failure, Traits
from abstract_dask._context import Connection, RemoteContext
from abstract_dask._link import Link, within
from abstract_dask._session import eager_context
from abstract_dask._stream import Stream

_TIMEOUT_SECONDS = 30.0
_VERSIONED = "abstract_api", "abstract_dask"

_lock = new_lock()
_opened: WeakValueDictionary[tuple[str, str, str], RemoteContext] = WeakValueDictionary()
"""By the client's id, the worker's address and the device's full name."""
_on_own_cluster: dict[str, RemoteContext] = {}
_own_clients: list[Client] = []
_own_lock = new_lock()


def open_remote(
    client: Client, worker: int | str, device: str, timeout: float | None
) -> RemoteContext:
    """See `abstract_dask.remote`."""
    if not isinstance(client, Client) or client.asynchronous:
        raise ArgumentError(f"remote takes a synchronous distributed.Client, not {client!r:.80}")
    if not isinstance(device, str):
        raise ArgumentError(f'remote: `device` is a name such as "torch:cpu", not {device!r:.80}')
    if timeout is not None and not (isinstance(timeout, int | float) and 0 < timeout < math.inf):
        raise ArgumentError(f"remote: `timeout` is a positive number of seconds, not {timeout!r}")
    # Only the worker can tell which names of devices mean the same, so it is always asked.
    link, traits = _start_session(client, worker, device, timeout or _TIMEOUT_SECONDS)
    key = client.id, link.address, traits.name
    with _lock:
        context = _opened.get(key)
        if context is None or _link_of(context).is_lost:
            name, stream = f"dask:{traits.name}@{link.address}", Stream(link)
            context = _opened[key] = RemoteContext(name, traits, Connection(lambda: stream))
        elif timeout is not None:
            _link_of(context).timeout = timeout
    return context


def _link_of(context: RemoteContext) -> Link:
    return context._connection().link  # noqa: SLF001


def context_named(device: str | None) -> RemoteContext:
    """`ab.context("dask:" + device)`: one that `remote` gave, or one on a cluster of our own."""
    if device is not None and "@" in device:
        with _lock:
            found = [x for x in _opened.values() if x.name == f"dask:{device}"]
        if len(found) != 1:
            raise BackendError(
                f"{len(found)} contexts named dask:{device} are open in this process. Use what "
                "abstract_dask.remote gives, and move tensors to a local device to pickle them."
            )
        return found[0]
    local = eager_context("numpy" if device is None else device)
    name = "dask" if local.name == "numpy" else f"dask:{local.name}"

    def connect() -> Stream:
        return Stream(_start_session(_own_client(), 0, local.name, _TIMEOUT_SECONDS)[0])

    # The cluster waits for the first tensor, as listing the backends makes a context of each.
    if name not in _on_own_cluster:
        _on_own_cluster.setdefault(name, RemoteContext(name, Traits.of(local), Connection(connect)))
    return _on_own_cluster[name]


def _own_client() -> Client:
    with _own_lock:
        if not _own_clients:
            stack = contextlib.ExitStack()
            _own_clients.append(stack.enter_context(running_cluster(1, None)))
            atexit.register(stack.close)
    return _own_clients[0]


def _start_session(
    client: Client, worker: int | str, device: str, timeout: float
) -> tuple[Link, Traits]:
    async def describe() -> Any:
        return await client.scheduler.identity(n_workers=-1)

    cluster = within(timeout, client, "the scheduler", describe)
    address = _address_of(worker, cluster["workers"])
    _check_versions(client, address, timeout)
    link = Link(client, cluster["id"], address, timeout)
    link.run(link.started)
    found = pickle.loads(link.run(lambda: link.actor.open(device)))
    if isinstance(found, Failure):
        raise found.error()
    return link, found


def _address_of(worker: int | str, workers: dict[str, Any]) -> str:
    # `dask worker --name 0` gives a name that is text, and a LocalCluster one that is a number.
    for address, about in workers.items():
        if str(worker) in (address, address.partition("://")[2], str(about["name"])):
            return address
    listed = ", ".join(f"{about['name']!r} at {address}" for address, about in workers.items())
    raise BackendError(
        f"no worker has the name or address {worker!r}. "
        + (f"There are {listed:.500}." if workers else "See client.wait_for_workers.")
    )


def _check_versions(client: Client, address: str, timeout: float) -> None:
    """It sends only a function of Python's own, which works whatever is installed there."""

    async def version(name: str, *, of_scheduler: bool) -> Any:
        try:
            if of_scheduler:
                return await client.run_on_scheduler(pkgutil.resolve_name, name)
            return (await client.run(pkgutil.resolve_name, name, workers=[address]))[address]
        except (ImportError, AttributeError):
            return None

    async def compare() -> None:
        for package in _VERSIONED:
            name = f"{package}:__version__"
            ours = pkgutil.resolve_name(name)
            for whom, found in (
                (f"the worker at {address}", await version(name, of_scheduler=False)),
                ("the scheduler", await version(name, of_scheduler=True)),
            ):
                if found != ours:
                    has = f"{package} {found}" if found else f"no {package}"
                    raise BackendError(
                        f"{whom} has {has}, but this client has version {ours}. Install the same "
                        "version on the client, the scheduler and the workers."
                    )

    within(timeout, client, f"the worker at {address}", compare)
