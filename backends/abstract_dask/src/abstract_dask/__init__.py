"""Remote contexts, on the workers of a Dask cluster. Importing this module does not import Dask."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from abstract_api.backend import AbstractContext, Backend, hookimpl

if TYPE_CHECKING:
    from distributed import Client, Security

    from abstract_dask._context import RemoteContext

__all__ = ["local_cluster", "remote"]
__version__ = "0.1.0"

ABSTRACT_API_VERSION = 1


def remote(
    client: Client, worker: int | str = 0, device: str = "numpy", *, timeout: float | None = None
) -> RemoteContext:
    """A context whose tensors live on `device` of the worker that has this name or address.

    The same client, worker and device give the same context, until it is lost. That is when the
    worker or the scheduler has gone, or has not answered for `timeout` seconds: 30 unless given.
    """
    from abstract_dask._opening import open_remote

    return open_remote(client, worker, device, timeout)


def local_cluster(
    workers: int = 1, *, security: Security | None = None
) -> AbstractContextManager[Client]:
    """Start a cluster on this machine for a `with` block, and give a client of it.

    The workers are processes named 0, 1 and so on. They listen on 127.0.0.1 alone, by TLS if
    `security` is given, and end with the block or with this process.
    """
    from abstract_dask._cluster import running_cluster

    return running_cluster(workers, security)


@hookimpl
def abstract_api_backends() -> list[Backend]:
    return [Backend("dask", _create)]


def _create(device: str | None) -> AbstractContext:
    from abstract_dask._opening import context_named

    return context_named(device)
