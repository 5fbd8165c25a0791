"""The torch kernels for slicing, gathering and scattering."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from abstract_api.backend import Kernel, Signature, check_indices, dtypes as dt
from abstract_api.errors import IndexingError
from abstract_torch._kernels import KERNELS, NATIVE

if TYPE_CHECKING:
    from abstract_torch._context import TorchContext


def _ascending(signature: Signature) -> tuple[tuple[Any, ...], list[int]]:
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
    return tuple(key), flips


@KERNELS.specialize("slice", dtypes=NATIVE)
def _slice(signature: Signature, context: TorchContext) -> Kernel:
    key, flips = _ascending(signature)
    select = operator.itemgetter(key[0] if len(key) == 1 else key)
    return (lambda x: select(x).flip(flips)) if flips else select


@KERNELS.specialize("update_slice", dtypes=NATIVE)
def _update_slice(signature: Signature, context: TorchContext) -> Kernel:
    key, flips = _ascending(signature)

    def kernel(x: Tensor, updates: Tensor) -> Tensor:
        result = x.clone(memory_format=torch.contiguous_format)
        part = result[key]
        part.copy_(updates.expand(part.shape).flip(flips) if flips else updates)
        return result

    return kernel


def _row_numbers(x: Tensor, indices: Sequence[Tensor], context: TorchContext) -> Tensor:
    """The indices, checked and merged into one over the leading axes of `x` taken together."""
    if context.on_host:
        check_indices(x.shape, [index.numpy() for index in indices])
    rows = None
    for size, index in zip(x.shape, indices, strict=False):
        if not context.on_host:
            # Reading the indices would stall the device, and a bad one would end the process.
            if size == 0 and index.numel():
                raise IndexingError("every index is out of range for an axis of size 0")
            given, index = index, index.clamp(-size, size - 1)
            flag = (given != index).any()
            context.bad_index = flag if context.bad_index is None else context.bad_index | flag
        index = index.remainder(max(size, 1))
        rows = index if rows is None else rows * size + index
    assert rows is not None
    return rows


def _as_rows(x: Tensor, leading: int) -> Tensor:
    return x.reshape(math.prod(x.shape[:leading]), *x.shape[leading:])


@KERNELS.specialize("gather", dtypes=NATIVE)
def _gather(signature: Signature, context: TorchContext) -> Kernel:
    def kernel(x: Tensor, *indices: Tensor) -> Tensor:
        rows = _row_numbers(x, indices, context).reshape(-1)
        return _as_rows(x, len(indices)).index_select(0, rows).reshape(signature.outputs[0].shape)

    return kernel


def _assign(table: Tensor, rows: Tensor, updates: Tensor) -> None:
    # torch lets any duplicate win, so each is first given the value of the last.
    order = torch.arange(rows.shape[0], device=rows.device)
    last = rows.new_zeros(table.shape[0]).scatter_reduce_(0, rows, order, "amax")
    table.index_put_((rows,), updates.index_select(0, last[rows]))


def _add_to(table: Tensor, rows: Tensor, updates: Tensor) -> None:
    if table.is_complex():  # torch would multiply by 1 + 0j first, which turns infinities to NaN.
        table, updates = torch.view_as_real(table), torch.view_as_real(updates)
    table.index_add_(0, rows, updates)


def _raise_to(table: Tensor, rows: Tensor, updates: Tensor) -> None:
    spread = rows.reshape(-1, *[1] * (updates.ndim - 1)).expand(updates.shape)
    table.scatter_reduce_(0, spread, updates, "amax")


_WRITERS: dict[str, Kernel] = {
    "scatter": _assign,
    "scatter_add": _add_to,
    "scatter_max": _raise_to,
}


@KERNELS.specialize("scatter", dtypes=NATIVE)
@KERNELS.specialize("scatter_add", "scatter_max", dtypes=NATIVE - dt.HALF)
def _scatter(signature: Signature, context: TorchContext) -> Kernel:
    write = _WRITERS[signature.op.name]

    def kernel(x: Tensor, updates: Tensor, *indices: Tensor) -> Tensor:
        rows = _row_numbers(x, indices, context)
        result = x.clone(memory_format=torch.contiguous_format)
        write(_as_rows(result, len(indices)), rows.reshape(-1), _as_rows(updates, rows.ndim))
        return result

    return kernel
