"""What this machine can do at best, measured with libraries other than ours."""

from __future__ import annotations

import timeit
from collections.abc import Callable

import numpy as np

from harness.rows import Work


def _best(call: Callable[[], object]) -> float:
    return min(timeit.repeat(call, number=1, repeat=12))


def rates() -> Work:
    """The bytes a second that BLAS reads from memory, and its float32 flops a second."""
    matrix, row = np.ones((1 << 15, 1 << 12), np.float32), np.ones(1 << 12, np.float32)
    square = matrix[:2048, :2048].copy()
    flops = 2 * len(square) ** 3 / _best(lambda: square @ square)
    return Work(matrix.nbytes / _best(lambda: matrix @ row), flops)


def seconds(work: Work, rate: Work) -> float:
    """The time for the bytes or for the products, whichever is longer."""
    return max(work.bytes / rate.bytes, work.flops / rate.flops)
