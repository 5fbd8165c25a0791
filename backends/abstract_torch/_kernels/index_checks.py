"""Keys and indices, checked and put in the forms that torch takes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from abstract_api.backend import LONGEST_PLAIN_SUM, Signature, check_indices
from abstract_torch._device import TorchDevice

_TABLE_ROWS_PER_INDEX = 16


def ascending(signature: Signature) -> tuple[Any, list[int]]:
    """torch has no negative steps. This is the key without them, and the result's axes to flip."""
    sizes = iter(signature.inputs[0].shape)
    key, flips, axis = [], [], 0
    for entry in signature.params["key"]:
        size = 1 if entry is None else next(sizes)
        if isinstance(entry, slice) and entry.step < 0:
            taken = range(*entry.indices(size))
            entry = slice(taken[-1], taken[0] + 1, -taken.step)
            flips.append(axis)
        key.append(entry)
        axis += not isinstance(entry, int)
    return key[0] if len(key) == 1 else tuple(key), flips


def check_on_host(x: Tensor, indices: Sequence[Tensor]) -> None:
    """Raise if an index on the CPU is out of range."""
    check_indices(x.shape, [index.numpy() for index in indices])


def clamped(x: Tensor, indices: Sequence[Tensor], context: TorchDevice) -> list[Tensor]:
    """The indices moved into range. If any had to move, the context raises at its next read."""
    # Reading the indices would stall the device, and a bad one would end the process.
    pairs = zip(indices, x.shape, strict=False)
    return [context.bad_indices.in_range(index, size) for index, size in pairs]


def clamped_labels(labels: Tensor, count: int, context: TorchDevice) -> Tensor:
    """Likewise for labels or tokens, which do not count from the end."""
    safe: Tensor = context.bad_indices.in_range(labels, count, from_end=False)
    return safe


def row_numbers(x: Tensor, indices: Sequence[Tensor]) -> Tensor:
    """Indices that are in range, merged into one vector over the leading axes of `x` together."""
    rows = indices[0].remainder(max(x.shape[0], 1))
    for size, index in zip(x.shape[1:], indices[1:], strict=False):
        rows = torch.add(index.remainder(max(size, 1)), rows, alpha=size)
    return rows.reshape(-1)


def host_row_numbers(x: Tensor, indices: Sequence[Tensor]) -> np.ndarray[Any, Any]:
    """`row_numbers` for unchecked indices on the CPU, where NumPy does it all in one call."""
    arrays, sizes = [index.numpy() for index in indices], x.shape[: len(indices)]
    try:
        rows = np.ravel_multi_index(arrays, sizes)
    except ValueError:
        check_indices(sizes, arrays)
        rows = np.ravel_multi_index(arrays, sizes, mode="wrap")
    return rows.ravel()


def has_long_run(rows: np.ndarray[Any, Any]) -> bool:
    """Whether some row is named more often than floats should be added sequentially."""
    ranked = np.sort(rows)
    return bool((ranked[LONGEST_PLAIN_SUM:] == ranked[:-LONGEST_PLAIN_SUM]).any())


def last_mentions(rows: Tensor, row_count: int) -> Tensor:
    """For each of `rows`, the last position in `rows` that holds the same number."""
    count = rows.shape[0]
    if row_count <= _TABLE_ROWS_PER_INDEX * count:
        order = torch.arange(count, device=rows.device)
        return rows.new_zeros(row_count).scatter_reduce_(0, rows, order, "amax")[rows]
    ranked, order = rows.sort(stable=True)
    return order[torch.searchsorted(ranked, rows.contiguous(), right=True) - 1]
