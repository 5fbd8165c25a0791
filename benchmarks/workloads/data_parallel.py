"""The perceptron's step on two processes, with its gradients averaged by gloo on loopback.

Each rank has half of the batch and half of the cores. A step costs what the slower rank takes.
"""

from __future__ import annotations

import os
import socket
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing import get_context
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

import abstract_api as ab
from harness.rows import Contestant, Pair, Row
from workloads import mlp, training
from workloads.mlp import Size
from workloads.weights import TOLERANCE

RANKS = 2
PEER = "DistributedDataParallel"


def share(size: Size) -> list[Any]:
    whole = mlp.data(size._replace(batch=RANKS * size.batch))
    return [np.split(array, RANKS)[dist.get_rank()] for array in whole]


def ours(size: Size) -> Contestant:
    return training.with_ours(
        partial(mlp.our_model, size),
        ab.optim.sgd(mlp.RATE),
        share(size),
        "torch:cpu",
        average=ab.distributed.average_gradients,
    )


def with_torch(size: Size) -> Contestant:
    sgd, wrap = partial(torch.optim.SGD, lr=mlp.RATE), torch.nn.parallel.DistributedDataParallel
    return training.with_torch(mlp.torch_model(size), sgd, share(size), wrap=wrap)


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


def on_ranks(entry: Callable[[], Contestant], ranks: int = RANKS) -> Contestant:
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


def rows(small: Size = mlp.SMALL, large: Size = mlp.LARGE) -> Iterator[Row]:
    for name, size in ("data-parallel-small", small), ("data-parallel-large", large):
        yield Row(
            name,
            f"MLP step on each of {RANKS} processes, {size}, jit",
            {"torch": partial(on_ranks, partial(ours, size))},
            {PEER: partial(on_ranks, partial(with_torch, size))},
            [Pair("torch", PEER, 1.1)],
            TOLERANCE,
            turn_seconds=0.3,
        )
