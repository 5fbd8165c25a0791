"""What this machine can do at best, measured with libraries other than ours."""

from __future__ import annotations

import operator
import timeit
from collections.abc import Callable

import numpy as np

from harness.rows import Work


def _best(call: Callable[[], object]) -> float:
    return min(timeit.repeat(call, number=1, repeat=12))


def rates() -> Work:
    """The most bytes and float32 flops a second that NumPy, torch or XLA get from this machine."""
    import jax
    import torch

    matrix, row = np.ones((1 << 15, 1 << 12), np.float32), np.ones(1 << 12, np.float32)
    square, tensor = matrix[:2048, :2048].copy(), torch.from_numpy(matrix)
    in_torch, in_jax, product = (
        torch.from_numpy(square),
        jax.numpy.array(square),
        jax.jit(operator.matmul),
    )
    products = (
        lambda: square @ square,
        lambda: in_torch @ in_torch,
        lambda: product(in_jax, in_jax).block_until_ready(),
    )
    passes = (lambda: matrix @ row, 1), (tensor.sum, 1), (tensor.neg_, 2)
    bandwidth = max(times * matrix.nbytes / _best(call) for call, times in passes)
    return Work(bandwidth, 2 * len(square) ** 3 / min(map(_best, products)))


def seconds(work: Work, rate: Work) -> float:
    """The time for the bytes or for the products, whichever is longer."""
    return max(work.bytes / rate.bytes, work.flops / rate.flops)
