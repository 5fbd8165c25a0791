"""Ranks whose sockets are all on 127.0.0.1. As a script, it is torchrun held to that address.

Left to itself, torch's store listens on every interface.
"""

import contextlib
import os
import socket
import subprocess
import sys

import torch.distributed as dist

ENVIRONMENT = {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "OMP_NUM_THREADS": "1"}
PATIENCE = 300
_TCPStore = dist.TCPStore


def tcp_store(host_name, port, is_master=False, **options):
    if is_master:
        listener = socket.create_server(("127.0.0.1", port))
        port, options["master_listen_fd"] = listener.getsockname()[1], listener.detach()
    return _TCPStore("127.0.0.1", port, is_master=is_master, **options)


@contextlib.contextmanager
def ranks(size, *arguments, store=None):
    """Python processes with torchrun's variables. Unlike torchrun's, they outlive a dead one."""
    store = store or tcp_store("127.0.0.1", 0, is_master=True)
    shared = {
        **os.environ,
        **ENVIRONMENT,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "WORLD_SIZE": str(size),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }
    with contextlib.ExitStack() as stack:
        processes = []
        for rank in range(size):
            process = subprocess.Popen(
                [sys.executable, "-W", "error", *map(str, arguments)],
                env={**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        yield processes


def finish(process, status=0):
    """The rest of a process's output."""
    output = process.communicate(timeout=PATIENCE)[0]
    assert process.returncode == status, output
    return output


if __name__ == "__main__":
    from torch.distributed import run
    from torch.distributed.elastic.rendezvous import c10d_rendezvous_backend

    os.environ.update(ENVIRONMENT)
    dist.TCPStore = c10d_rendezvous_backend.TCPStore = tcp_store
    run.main(["--local-addr", "127.0.0.1", *sys.argv[1:]])
