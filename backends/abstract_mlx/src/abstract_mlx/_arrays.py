"""MLX's dtypes, and the way of its arrays to NumPy and back."""

from __future__ import annotations

from typing import Any

import mlx.core as mx
import numpy as np

from abstract_api.backend import DType, HostArray, dtypes as dt

DTYPES = dt.ALL_DTYPES - {dt.complex128}
TO_MLX: dict[DType, Any] = {d: mx.bool_ if d is dt.bool else getattr(mx, d.name) for d in DTYPES}
FROM_MLX = {theirs: ours for ours, theirs in TO_MLX.items()}


def from_numpy(array: HostArray) -> Any:
    dtype = dt.as_dtype(array.dtype)
    array = np.asarray(array, dtype.numpy)
    if min(array.strides, default=0) < 0:  # MLX refuses that.
        array = array.copy()
    if dtype is dt.bfloat16:  # NumPy has no such dtype of its own.
        return mx.array(array.view(np.uint16)).view(mx.bfloat16, stream=mx.cpu)
    return mx.array(array, TO_MLX[dtype])


def to_numpy(x: Any) -> HostArray:
    if x.dtype == mx.bfloat16:
        return to_numpy(x.view(mx.uint16, stream=mx.cpu)).view(dt.bfloat16.numpy)
    return np.asarray(x)


def scalar(number: Any, like: Any) -> Any:
    """A Python number beside an array would go by way of 32 bits."""
    return from_numpy(np.array(number, FROM_MLX[like.dtype].numpy))
