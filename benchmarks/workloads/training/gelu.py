"""GELU's tanh formula, written in elementwise ops, on an array far larger than the caches."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np
import torch

import abstract_api as ab
from harness.rows import Contestant, Pair, Row, Work, repeating

SCALE = math.sqrt(2 / math.pi)


def gelu(xp: Any, x: Any) -> Any:
    # NumPy computes x**3 with pow, many times slower than two products.
    return 0.5 * x * (1 + xp.tanh(SCALE * (x + 0.044715 * x * x * x)))


def data(size: int) -> Any:
    return np.random.default_rng(0).standard_normal(size, dtype=np.float32)


def ours(size: int, device: str) -> Contestant:
    f, x = ab.jit(lambda x: gelu(ab, x)), ab.asarray(data(size), device=device, copy=True)
    return repeating(lambda: f(x))


def with_numpy(size: int) -> Contestant:
    return repeating(partial(gelu, np, data(size)))


def with_torch(size: int, compiled: bool = False) -> Contestant:
    f = torch.compile(gelu) if compiled else gelu
    return repeating(partial(f, torch, torch.tensor(data(size))))


def fused(size: int) -> Contestant:
    x = torch.tensor(data(size))
    return repeating(lambda: torch.nn.functional.gelu(x, approximate="tanh"))


def with_jax(size: int) -> Contestant:
    import jax

    f, x = jax.jit(partial(gelu, jax.numpy)), jax.numpy.array(data(size))
    return repeating(lambda: f(x).block_until_ready())


def row(size: int = 8_000_000) -> Row:
    return Row(
        "gelu",
        f"GELU on {size / 1e6:g}M floats, jit",
        {"numpy": partial(ours, size, "numpy"), "torch": partial(ours, size, "torch:cpu")},
        {
            "numpy": partial(with_numpy, size),
            "torch eager": partial(with_torch, size),
            "torch's fused F.gelu": partial(fused, size),
            "torch.compile": partial(with_torch, size, compiled=True),
            "jax.jit": partial(with_jax, size),
        },
        [
            Pair("numpy", "numpy", 0.5),
            Pair("numpy", "torch's fused F.gelu", 1.15),
            Pair("numpy", "jax.jit"),
            Pair("torch", "torch eager", 0.5),
            Pair("torch", "torch's fused F.gelu", 1.15),
            Pair("torch", "torch.compile"),
        ],
        work=Work(bytes=2 * 4 * size),
    )
