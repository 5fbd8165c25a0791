"""Starting a job whose address is loopback, so that no other machine can reach it.

torch's own store listens on every interface whatever its address, and gloo on that of the hostname.
"""

from __future__ import annotations

import errno
import ipaddress
import os
import socket
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from abstract_api.errors import BackendError

_INTERFACE_VARIABLES = "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"
_served: set[tuple[str, int]] = set()
_set_by_us: dict[str, str] = {}


def own_address() -> str | None:
    """$MASTER_ADDR in numbers, if it is loopback and the store is ours to create."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return None
    # Other names are not looked up: a hostname may be loopback here, and not to other machines.
    name = os.environ.get("MASTER_ADDR", "").lower().removesuffix(".").strip("[]")
    if name == "localhost" or name.endswith(".localhost") or name == "localhost.localdomain":
        return "127.0.0.1"
    if name in ("ip6-localhost", "ip6-loopback", "localhost6"):
        return "::1"
    try:
        found = socket.getaddrinfo(name, None, flags=socket.AI_NUMERICHOST)[0][4][0]
    except (OSError, UnicodeError):
        return None
    address = ipaddress.ip_address(found)
    address = getattr(address, "ipv4_mapped", None) or address
    return str(address) if address.is_loopback else None


def rendezvous(host: str, timeout: timedelta) -> tuple[Any, int, int]:
    """The store, rank and size, as from torch's "env://". Rank 0 listens on `host` alone."""
    rank, size, port = map(_number, ("RANK", "WORLD_SIZE", "MASTER_PORT"))
    if not 0 <= port < 1 << 16:
        raise ValueError(f"$MASTER_PORT must be from 0 to 65535, not {port}")
    port, listener = _listen(host, port) if rank == 0 else (port, None)
    store = dist.TCPStore(  # type: ignore[attr-defined]
        host,
        port,
        size,
        rank == 0,
        timeout,
        multi_tenant=True,
        master_listen_fd=listener,
        use_libuv=os.environ.get("USE_LIBUV", "0" if os.name == "nt" else "1") == "1",
    )
    return store, rank, size


def _number(variable: str) -> int:
    if not os.environ.get(variable):
        raise ValueError(f"environment variable {variable} expected, but not set")
    return int(os.environ[variable])


def _listen(host: str, port: int) -> tuple[int, int | None]:
    """The port, and the descriptor of a socket that listens there, which the store will close."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        if error.errno == errno.EADDRINUSE and (host, port) in _served:
            return port, None  # Someone still holds our last store, whose server torch shares.
        raise BackendError(
            f"cannot start the process group: rank 0 cannot listen on {host}, port {port} "
            f"({os.strerror(error.errno or 0)}). Choose another $MASTER_PORT or $MASTER_ADDR."
        ) from None
    port = listener.getsockname()[1]
    _served.add((host, port))
    return port, listener.detach()


def confine_transports() -> None:
    """Have gloo and NCCL listen on loopback, in later subgroups too, unless the user has chosen."""
    for name in {"lo", "lo0"}.intersection(name for _, name in socket.if_nameindex()):
        for variable in _INTERFACE_VARIABLES:
            if not os.environ.get(variable):
                os.environ[variable] = _set_by_us[variable] = name


def release_transports() -> None:
    """Undo `confine_transports`, as the next group may span machines."""
    while _set_by_us:
        variable, name = _set_by_us.popitem()
        if os.environ.get(variable) == name:
            del os.environ[variable]
