"""A contestant that runs on several processes, which gloo joins on loopback."""

from __future__ import annotations

import os
import socket
import tempfile
from collections.abc import Callable
from multiprocessing import get_context
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch.distributed as dist

from harness.rows import Contestant


def serve(
    entry: Callable[[], Contestant], rank: int, ranks: int, folder: str, requests: Connection
) -> None:
    """One rank. It answers a count with its time, and None with its results, until hung up on."""
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // ranks))
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
    contestant = entry()
    requests.send("ready")
    try:
        while True:
            count = requests.recv()
            dist.barrier()
            requests.send(contestant.results() if count is None else contestant.measure(count))
    except EOFError:
        dist.destroy_process_group()


def on_ranks(entry: Callable[[], Contestant], ranks: int) -> Contestant:
    """A contestant that is `entry` on each rank. Its processes end when it is dropped."""
    spawn = get_context("spawn")
    pipes: list[Connection] = []

    def ask(count: int | None) -> list[Any]:
        for pipe in pipes:
            pipe.send(count)
        return [pipe.recv() for pipe in pipes]

    def results() -> dict[str, Any]:
        return {f"{k} on rank {i}": v for i, own in enumerate(ask(None)) for k, v in own.items()}

    with tempfile.TemporaryDirectory() as folder:
        for rank in range(ranks):
            near, far = spawn.Pipe()
            with far:
                spawn.Process(
                    target=serve, args=(entry, rank, ranks, folder, far), daemon=True
                ).start()
            pipes.append(near)
        for pipe in pipes:
            pipe.recv()
    return Contestant(lambda count: max(ask(count)), results)
