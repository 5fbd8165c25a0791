"""The rows for a CUDA device. Each batch of steps ends by waiting for it, inside the clock."""

from __future__ import annotations

from functools import partial

import torch

from harness.rows import Pair, Row
from workloads import mlp, transformer
from workloads.weights import TOLERANCE

LARGE = transformer.Size(batch=8, length=512, width=768, heads=12, layers=12, vocabulary=32768)


def card() -> str | None:
    """The name of the GPU, if there is one."""
    return torch.cuda.get_device_name() if torch.cuda.is_available() else None


def rows(device: str = "cuda", large: transformer.Size = LARGE) -> list[Row]:
    small = partial(mlp.ours, mlp.SMALL, f"torch:{device}")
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
            {"torch": partial(transformer.ours, large, f"torch:{device}")},
            {"torch.nn eager": partial(transformer.with_torch, large, device)},
            [Pair("torch", "torch.nn eager", 1)],
            TOLERANCE,
            # Long enough for the host to run ahead of the device, as it does in training.
            turn_seconds=1,
        ),
    ]
