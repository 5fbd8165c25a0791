"""A cluster on this machine that only this machine can reach. As a script, it is one of its nodes.

Dask's LocalCluster always serves HTTP, restarts workers, and runs the user's script again in each.
"""

from __future__ import annotations

import asyncio
import contextlib
import gc
import logging
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from typing import Any

from distributed import Client, Scheduler, SchedulerPlugin, Security, Worker

from abstract_api.errors import ArgumentError, BackendError
from abstract_dask._stream import finish

# With no host, Dask listens everywhere, and finds its own address by routing to a public one.
_HOST = "127.0.0.1"
_CLOSE_SECONDS = 2
# They go by the environment, since Dask reads some as it is imported.
_SETTINGS = {
    # These feed only the dashboard, and take the GIL from the thread that computes.
    "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
    "DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL": "500ms",
    "DASK_DISTRIBUTED__ADMIN__SYSTEM_MONITOR__INTERVAL": "5s",
    # To find the messages worth pickling in a thread, Dask measures each. Ours are bytes already.
    "DASK_DISTRIBUTED__COMM__OFFLOAD": "False",
}


@contextlib.contextmanager
def running_cluster(workers: int, security: Security | None) -> Iterator[Client]:
    """See `abstract_dask.local_cluster`."""
    if type(workers) is not int or workers < 1:
        raise ArgumentError(f"local_cluster: `workers` is a number from 1, not {workers!r:.80}")
    if security is not None and not isinstance(security, Security):
        raise ArgumentError(f"`security` is a distributed.Security, not {security!r:.80}")
    with contextlib.ExitStack() as stack:
        options = {"host": _HOST, "protocol": "tls" if security else "tcp", "security": security}
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="abstract_dask-"))
        # They all start now, and so import at the same time.
        scheduler, *others = [stack.enter_context(_node()) for _ in range(1 + workers)]
        _tell(scheduler, scratch, options)
        address = _address_of(scheduler)
        for name, worker in enumerate(others):
            _tell(worker, scratch, {**options, "scheduler_ip": address, "name": name})
        for worker in others:
            _address_of(worker)
        client = Client(address, security=security, set_as_default=False, direct_to_workers=True)
        stack.callback(_close, client)
        _send_at_once(client.scheduler_comm)
        yield client


def _send_at_once(stream: Any) -> None:
    """After each message, a stream of Dask's waits for 2 to 10 ms, to gather the next ones."""
    stream.interval = 0


def _close(client: Client) -> None:
    finish(client)
    with contextlib.suppress(TimeoutError, OSError):  # The scheduler may have hung.
        client.close(timeout=_CLOSE_SECONDS)


@contextlib.contextmanager
def _node() -> Iterator[subprocess.Popen[bytes]]:
    paths = os.pathsep.join(path or os.getcwd() for path in sys.path)
    with subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={**os.environ, **_SETTINGS, "PYTHONPATH": paths},
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def _tell(node: Any, scratch: str, options: dict[str, Any]) -> None:
    """By a pipe, since any user could read keys on a command line."""
    with contextlib.suppress(BrokenPipeError):  # `_address_of` reports that it has ended.
        pickle.dump((scratch, options), node.stdin)
        node.stdin.flush()


def _address_of(node: Any) -> str:
    """Wait until a node has started."""
    if not (line := node.stdout.readline()):
        raise BackendError(f"a process of the local cluster ended with status {node.wait()}")
    return str(line.decode().strip())


# In a node


class _WithoutHttp:
    def start_http_server(self, *args: Any, **kwargs: Any) -> None:
        pass


class _Scheduler(_WithoutHttp, Scheduler):  # type: ignore[misc]
    pass


class _Worker(_WithoutHttp, Worker):  # type: ignore[misc]
    pass


class _Prompt(SchedulerPlugin):  # type: ignore[misc]
    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        _send_at_once(scheduler.stream_comms[worker])


def _main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the user's program.
    logging.getLogger("distributed").setLevel(logging.ERROR)
    to_parent = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Nobody reads the pipe after one line.
    with contextlib.suppress(EOFError):
        scratch, options = pickle.load(sys.stdin.buffer)
        threading.Thread(target=_end_with_parent, args=[scratch], daemon=True).start()
        asyncio.run(_serve(scratch, options, to_parent))
    os._exit(0)


def _end_with_parent(scratch: str) -> None:
    """The pipe closes however the parent ends."""
    sys.stdin.buffer.read()
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)


async def _serve(scratch: str, options: dict[str, Any], to_parent: Any) -> None:
    if "name" in options:
        # One thread can carry parcels while the other computes.
        node = _Worker(**options, nthreads=2, memory_limit=0, local_directory=scratch)
        _send_at_once(node.batched_stream)
    else:
        node = _Scheduler(**options, port=0, dashboard=False, plugins=[_Prompt()])
    async with node:
        gc.freeze()  # A full collection would search all that Dask has imported, between two steps.
        print(node.address, file=to_parent, flush=True)
        await node.finished()


if __name__ == "__main__":
    _main()
