"""The rows for a CUDA device. Each batch of steps ends by waiting for it, inside the clock."""

from __future__ import annotations

from functools import partial

import numpy as np
import torch

from harness.rows import Contestant, Entry, Pair, Results, Row
from workloads.training import mlp, transformer
from workloads.training.weights import TOLERANCE

LARGE = transformer.Size(batch=8, length=512, width=768, heads=12, layers=12, vocabulary=32768)
MIXED_TOLERANCE = 0.25
"""Of the change in all parameters. Adam turns a gradient that is only rounding into a full step."""


def card() -> str | None:
    """The name of the GPU, if there is one."""
    return torch.cuda.get_device_name() if torch.cuda.is_available() else None


def as_a_whole(entry: Entry) -> Contestant:
    """With one result for all parameters: in bfloat16, the change in the keys' bias is noise."""
    contestant = entry()

    def results() -> Results:
        changes = dict(contestant.results())
        loss = changes.pop("loss")
        return {
            "loss": loss,
            "parameters": np.hstack([changes[k].ravel() for k in sorted(changes)]),
        }

    return contestant._replace(results=results)


def rows(device: str = "cuda", large: transformer.Size = LARGE) -> list[Row]:
    small = partial(mlp.ours, mlp.SMALL, f"torch:{device}")
    ours = partial(transformer.ours, large, f"torch:{device}")
    theirs = partial(transformer.with_torch, large, device)
    return [
        Row(
            "gpu-mlp",
            f"MLP step, {mlp.SMALL}, jit",
            {"torch, cuda_graph": partial(small, executor="cuda_graph"), "torch": small},
            {"torch eager": partial(mlp.with_torch, mlp.SMALL, device)},
            [Pair("torch, cuda_graph", "torch eager", 0.33), Pair("torch", "torch eager")],
            TOLERANCE,
        ),
        Row(
            "gpu-transformer",
            f"Transformer step, {large}, jit",
            {"torch": ours},
            {"torch.nn eager": theirs},
            [Pair("torch", "torch.nn eager", 1)],
            TOLERANCE,
            # Long enough for the host to run ahead of the device, as it does in training.
            turn_seconds=1,
        ),
        Row(
            "gpu-transformer-bfloat16",
            f"Transformer step, {large}, mixed bfloat16, jit",
            {
                "torch": partial(as_a_whole, partial(ours, mixed=True)),
                "torch, cuda_graph": partial(
                    as_a_whole, partial(ours, mixed=True, executor="cuda_graph")
                ),
            },
            {"torch.nn eager": partial(as_a_whole, partial(theirs, mixed=True))},
            [Pair("torch", "torch.nn eager", 1), Pair("torch, cuda_graph", "torch.nn eager")],
            MIXED_TOLERANCE,
            turn_seconds=1,
        ),
    ]
