"""The perceptron's step on two processes, with its gradients averaged by gloo on loopback.

Each rank has half of the batch and half of the cores. A step costs what the slower rank takes.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

import abstract_api as ab
from harness.ranks import on_ranks
from harness.rows import Contestant, Pair, Row
from workloads.training import mlp, steps
from workloads.training.mlp import Size
from workloads.training.weights import TOLERANCE

RANKS = 2
PEER = "DistributedDataParallel"


def share(size: Size) -> list[Any]:
    whole = mlp.data(size._replace(batch=RANKS * size.batch))
    return [np.split(array, RANKS)[dist.get_rank()] for array in whole]


def ours(size: Size) -> Contestant:
    return steps.with_ours(
        partial(mlp.our_model, size),
        ab.optim.sgd(mlp.RATE),
        share(size),
        "torch:cpu",
        average=ab.distributed.average_gradients,
    )


def with_torch(size: Size) -> Contestant:
    sgd, wrap = partial(torch.optim.SGD, lr=mlp.RATE), torch.nn.parallel.DistributedDataParallel
    return steps.with_torch(mlp.torch_model(size), sgd, share(size), wrap=wrap)


def rows(small: Size = mlp.SMALL, large: Size = mlp.LARGE) -> Iterator[Row]:
    for name, size in ("data-parallel-small", small), ("data-parallel-large", large):
        yield Row(
            name,
            f"MLP step on each of {RANKS} processes, {size}, jit",
            {"torch": partial(on_ranks, partial(ours, size), RANKS)},
            {PEER: partial(on_ranks, partial(with_torch, size), RANKS)},
            [Pair("torch", PEER, 1.1)],
            TOLERANCE,
            turn_seconds=0.3,
        )
