"""What the NumPy kernels for the composites of `ab.nn` share.

Rows lie along the last axis. Other axes, and empty arrays, are left to the decompositions.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

import numpy as np

from abstract_api.backend import (
    LONGEST_PLAIN_SUM,
    DType,
    EagerContext,
    HostArray as Array,
    Kernel,
    Signature,
    dtypes as dt,
)
from abstract_numpy._kernels import KERNELS

_LONGEST_SHORT_ROW = 48
Maker = Callable[[Signature], Kernel | None]


def _is_served(signature: Signature) -> bool:
    last = len(signature.inputs[0].shape) - 1
    empty = any(0 in spec.shape for spec in signature.inputs + signature.outputs)
    return not empty and signature.params.get("axis", last) == last


def fused(name: str) -> Callable[[Maker], Maker]:
    """A decorator for the function that makes an op's kernel."""

    def decorate(make: Maker) -> Maker:
        @KERNELS.specialize(name, dtypes=dt.WIDE_REAL_FLOATING)
        def specialize(signature: Signature, context: object) -> Kernel | None:
            return make(signature) if _is_served(signature) else None

        return make

    return decorate


def checked(
    *names: str, dtypes: frozenset[DType] = dt.WIDE_REAL_FLOATING
) -> Callable[[Maker], Maker]:
    """Likewise, for a kernel that gives None to leave a hard case to the decomposition."""

    def decorate(make: Maker) -> Maker:
        @KERNELS.specialize(*names, dtypes=dtypes)
        def specialize(signature: Signature, context: EagerContext) -> Kernel | None:
            if not _is_served(signature) or (quick := make(signature)) is None:
                return None
            careful = context.decomposition(signature)
            return lambda *arrays: careful(*arrays) if (y := quick(*arrays)) is None else y

        return make

    return decorate


def scalar(value: float, signature: Signature) -> Array:
    """NumPy takes a 0-d array faster than a Python number."""
    return np.array(value, signature.dtype.numpy)


# NumPy starts its inner loop afresh for each row, which for short rows costs more than the work.


def row_sum(size: int, signature: Signature) -> Kernel:
    """The function that adds up each row of this size, and keeps the axis."""
    if size > LONGEST_PLAIN_SUM:
        # NumPy adds pairwise only along contiguous memory.
        return lambda x: np.add.reduce(np.ascontiguousarray(x), -1, keepdims=True)
    ones = np.ones((size, 1), signature.dtype.numpy)
    is_matrix = len(signature.inputs[0].shape) == 2 and size > 1
    return operator.methodcaller("dot", ones) if is_matrix else lambda x: x @ ones


def row_max(shape: tuple[int, ...]) -> Kernel:
    """The function that finds the maximum of each row of this shape, and keeps the axis."""
    size, kept = shape[-1], (*shape[:-1], 1)
    if size > min(_LONGEST_SHORT_ROW, math.prod(kept)):
        return lambda x: np.maximum.reduce(x, -1, keepdims=True)
    if len(shape) == 2:
        return lambda x: np.maximum.reduce(x.T.copy())[:, None]
    return lambda x: np.maximum.reduce(x.reshape(-1, size).T.copy()).reshape(kept)


def through_softmax(total: Kernel, g: Array, y: Array) -> Array:
    """The cotangent of the input of a softmax, whose result is `y`."""
    result: Array = g * y
    np.subtract(g, total(result), result)
    result *= y
    return result
