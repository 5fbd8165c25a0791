"""The kernels that move elements. No array is ever written to, so any of them may give a view."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from abstract_api.backend import LONGEST_PLAIN_SUM, Kernel, Signature, dtypes as dt
from abstract_mlx._arrays import TO_MLX
from abstract_mlx._table import COMPILER, KERNELS, to_complex

KERNELS.add(
    {
        "copy": lambda x: x,
        "iota": lambda size: mx.arange(size, dtype=mx.int64),
        "bitcast": lambda x, dtype: x.view(TO_MLX[dtype]),
        "reshape": lambda x, shape: mx.reshape(x, shape),
        "permute_dims": lambda x, axes: mx.transpose(x, axes),
        "broadcast_to": lambda x, shape: mx.broadcast_to(x, shape),
        "concat": lambda *xs, axis: mx.concatenate(xs, axis),
    }
)


def _slices(signature: Signature) -> tuple[tuple[slice, ...], list[int], list[int]]:
    """The key as a slice for each axis, the shape that it selects, and that without its ints."""
    sizes, key, shape, kept = iter(signature.inputs[0].shape), [], [], []
    for entry in signature.params["key"]:
        if entry is None:
            kept.append(1)
            continue
        taken = range(next(sizes))[entry]
        kept += [len(taken)] if isinstance(taken, range) else []
        taken = taken if isinstance(taken, range) else range(taken, taken + 1)
        key.append(slice(taken.start, taken.stop if taken.stop >= 0 else None, taken.step))
        shape.append(len(taken))
    return tuple(key), shape, kept


@KERNELS.specialize("slice")
def _slice(signature: Signature, context: object) -> Kernel:
    key, _, kept = _slices(signature)
    if 0 in kept:
        return lambda x: mx.zeros(kept, x.dtype)
    return lambda x: (x[key] if key else x).reshape(kept)


@KERNELS.specialize("update_slice")
def _update_slice(signature: Signature, context: object) -> Kernel:
    key, shape, kept = _slices(signature)

    def kernel(x: Any, updates: Any) -> Any:
        updates = mx.broadcast_to(updates, kept).reshape(shape)
        if not (key and updates.size):
            return x if key else updates
        x = mx.array(x)  # Assignment rebinds this new name, and writes to no memory.
        x[key] = updates
        return x

    return kernel


def _rows(x: Any, indices: Sequence[Any]) -> tuple[Any, Any, tuple[int, ...]]:
    """`x` as a matrix, the row of it for each index, and the shape of what those select."""
    sizes, row = x.shape[: len(indices)], x.shape[len(indices) :]
    rows = 0
    for size, index in zip(sizes, COMPILER.in_range(sizes, indices), strict=True):
        rows = rows * size + mx.where(index < 0, index + size, index)
    found: Any = rows
    return x.reshape(math.prod(sizes), math.prod(row)), found.reshape(-1), (*found.shape, *row)


@KERNELS.register("gather")
def _gather(x: Any, *indices: Any) -> Any:
    matrix, rows, shape = _rows(x, indices)
    if not math.prod(shape):
        return mx.zeros(shape, x.dtype)
    return mx.take(matrix, rows, axis=0).reshape(shape)


@KERNELS.register("checked_index")
def _checked_index(index: Any, *, size: int) -> Any:
    return COMPILER.in_range([size], [index], from_end=False)[0]


def _set(matrix: Any, rows: Any, updates: Any) -> Any:
    matrix = mx.array(matrix)
    matrix[rows] = updates
    return matrix


def _add(matrix: Any, rows: Any, updates: Any) -> Any:
    """MLX adds the terms of one place in a row."""
    if rows.size <= LONGEST_PLAIN_SUM or matrix.dtype not in (mx.float32, mx.complex64):
        return matrix.at[rows].add(updates)
    if matrix.dtype == mx.complex64:
        return to_complex(*(_add(part(matrix), rows, part(updates)) for part in (mx.real, mx.imag)))
    return matrix.astype(mx.float64).at[rows].add(updates.astype(mx.float64)).astype(mx.float32)


def _maximum(matrix: Any, rows: Any, updates: Any) -> Any:
    """MLX's own `at[].maximum` drops NaN."""
    largest = matrix.at[rows].maximum(updates)
    if not mx.issubdtype(matrix.dtype, mx.floating):
        return largest
    return mx.where(mx.isnan(matrix).at[rows].maximum(mx.isnan(updates)), math.nan, largest)


def _scattering(write: Kernel) -> Kernel:
    def kernel(x: Any, updates: Any, *indices: Any) -> Any:
        matrix, rows, shape = _rows(x, indices)
        if not math.prod(shape):
            return x
        listed = mx.broadcast_to(updates, shape).reshape(rows.size, -1)
        return write(matrix, rows, listed).reshape(x.shape)

    return kernel


KERNELS.add({"scatter": _scattering(_set)})
KERNELS.add({"scatter_add": _scattering(_add)}, dt.WIDE)
KERNELS.add({"scatter_max": _scattering(_maximum)}, dt.WIDE)
