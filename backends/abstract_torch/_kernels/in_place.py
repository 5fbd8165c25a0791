"""Writing to a tensor that shares its memory with nothing."""

from __future__ import annotations

import math
import operator
import weakref

import numpy as np
import torch
from torch import Tensor

from abstract_api.backend import (
    LONGEST_PLAIN_SUM,
    HostArray,
    Kernel,
    KernelTable,
    Signature,
    count_references,
    dtypes as dt,
)
from abstract_torch._device import TorchDevice
from abstract_torch._dtypes import TO_TORCH, WIDE_UNSIGNED
from abstract_torch._kernels import index_checks
from abstract_torch._kernels.basic import NATIVE

IN_PLACE = KernelTable()
_FEW_BYTES = 4096
_MAX_HALVES_IN_FLOAT32 = 8192
"""How many 16-bit floats can be added sequentially in float32 and still round correctly."""
_base_of = operator.attrgetter("_base")


def _holders(x: Tensor) -> tuple[int | None, ...]:
    """How many hold the storage of `x` and its base, in C++ and in Python, and `x` in C++."""
    counts = (
        torch._C._storage_Use_Count(x.untyped_storage()._cdata),
        count_references(Tensor.untyped_storage, x),
        x._use_count(),  # type: ignore[attr-defined]
    )
    if x._base is None:
        return counts
    return (*counts, count_references(_base_of, x), x._base._use_count())  # type: ignore[attr-defined]


def _holders_when_alone() -> tuple[tuple[int | None, ...], ...]:
    """The counts of a new tensor and of a view of one. They are private to torch, so we measure."""
    try:
        with torch.inference_mode(False):
            alone = [torch.empty(1, device="cpu"), torch.empty(1, device="cpu")[None]]
        counts = tuple(map(_holders, alone))
        storages = list(map(weakref.ref, map(Tensor.untyped_storage, alone)))
    except (AttributeError, RuntimeError):
        return ()
    alone.clear()
    # If a debugger has kept one of them, the counts are too high, and shared tensors would match.
    were_alone = all(storage() is None for storage in storages)
    return counts if were_alone and None not in counts[0] else ()


_ALONE = _holders_when_alone()


def is_exclusive(native: Tensor) -> bool:
    """Whether no other tensor or owner reaches the memory of `native`."""
    if not _ALONE or type(native) is not Tensor or native.is_inference():
        return False
    try:
        if _holders(native) not in _ALONE:
            return False
    except RuntimeError:  # The tensors inside torch.func's transforms have no storage.
        return False
    # torch cannot resize memory that it has borrowed: from NumPy, DLPack, a buffer or a file.
    storage = native.untyped_storage()
    return (
        storage.resizable()
        and not (native.is_cpu and storage.is_shared())
        and not native.requires_grad
        and (native.is_contiguous() or not _may_repeat_elements(native))
    )


def as_array(x: Tensor) -> HostArray:
    """A NumPy view of a tensor on the CPU. A large one is exclusive again once the view dies."""
    # `numpy()` is quicker, but leaves the storage unresizable for good, as if it were borrowed.
    return x.numpy() if x.nbytes < _FEW_BYTES else np.from_dlpack(x)


def _may_repeat_elements(x: Tensor) -> bool:
    reach = 1
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += stride * (size - 1)
    return False


@IN_PLACE.specialize("update_slice", dtypes=NATIVE)
def _update_slice(signature: Signature, context: TorchDevice) -> Kernel:
    key, flips = index_checks.ascending(signature)

    def kernel(x: Tensor, updates: Tensor) -> Tensor:
        part = x[key]
        part.copy_(updates.expand(part.shape).flip(flips) if flips else updates)
        return x

    return kernel


def _add_to(table: Tensor, rows: Tensor, updates: Tensor) -> None:
    if table.is_complex():  # torch would multiply by 1 + 0j first, which turns infinities to NaN.
        table, updates = torch.view_as_real(table), torch.view_as_real(updates)
    table.index_add_(0, rows, updates)


def _add_in_order(table: Tensor, rows: Tensor, updates: Tensor) -> None:
    """On CUDA `index_add_` adds in whatever order its threads arrive. This sorts the rows first."""
    if table.is_complex():
        table, updates = torch.view_as_real(table), torch.view_as_real(updates)
    torch.ops.aten._index_put_impl_(table, [rows], updates, True, True)  # The rows are in range.


def _raise_to(table: Tensor, rows: Tensor, updates: Tensor) -> None:
    spread = rows.reshape(-1, *[1] * (updates.ndim - 1)).expand(updates.shape)
    table.scatter_reduce_(0, spread, updates, "amax")


def _layout(signature: Signature) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
    """How many indices a scatter has, and the shapes of `x` and of the updates as lists of rows."""
    x, updates, *indices = signature.inputs
    row = x.shape[len(indices) :]
    selected = updates.shape[: len(updates.shape) - len(row)]
    return len(indices), (math.prod(x.shape[: len(indices)]), *row), (math.prod(selected), *row)


def _write_nothing(context: TorchDevice) -> Kernel:
    def kernel(x: Tensor, updates: Tensor, *indices: Tensor) -> Tensor:
        if context.on_host:
            index_checks.check_on_host(x, indices)
        else:
            index_checks.clamped(x, indices, context)
        return x

    return kernel


@IN_PLACE.specialize("scatter", dtypes=NATIVE)
def _scatter(signature: Signature, context: TorchDevice) -> Kernel:
    _, table, listed = _layout(signature)
    if 0 in table or 0 in listed:
        return _write_nothing(context)

    def kernel(x: Tensor, updates: Tensor, *indices: Tensor) -> Tensor:
        rows = None
        if context.on_host:
            numbers = index_checks.host_row_numbers(x, indices)
            if listed[0] > 1 and not (numbers[1:] > numbers[:-1]).all():
                rows = torch.from_numpy(numbers)
        else:
            indices = tuple(index_checks.clamped(x, indices, context))
            if listed[0] > 1:
                rows = index_checks.row_numbers(x, indices)
        if rows is not None:
            # torch lets any duplicate win, so each is first given the value of the last.
            last = index_checks.last_mentions(rows, table[0])
            updates = updates.reshape(listed).index_select(0, last).view(updates.shape)
        return x.index_put_(indices, updates)

    return kernel


@IN_PLACE.specialize("scatter_add", dtypes=NATIVE)
@IN_PLACE.specialize("scatter_max", dtypes=NATIVE - dt.HALF)
def _accumulate(signature: Signature, context: TorchDevice) -> Kernel:
    is_sum, dtype = signature.op.name == "scatter_add", signature.dtype
    combine = _add_to if is_sum else _raise_to
    if is_sum and dtype in dt.FLOATING and not context.on_host:
        combine = _add_in_order
    leading, table, listed = _layout(signature)
    if 0 in table or 0 in listed:
        return _write_nothing(context)
    double = torch.complex128 if dtype in dt.COMPLEX else torch.float64
    may_drift = is_sum and dtype in (dt.float32, dt.complex64) and listed[0] > LONGEST_PLAIN_SUM

    def working_dtype(x: Tensor, rows: Tensor) -> torch.dtype:
        # Off the CPU, looking for a row that gets many terms would stall the device.
        if may_drift and (not context.on_host or index_checks.has_long_run(rows.numpy())):
            return double
        if dtype in dt.HALF and not context.on_host and listed[0] <= _MAX_HALVES_IN_FLOAT32:
            return torch.float32
        return double if dtype in dt.HALF else x.dtype

    def kernel(x: Tensor, updates: Tensor, *indices: Tensor) -> Tensor:
        if context.on_host:
            rows = torch.from_numpy(index_checks.host_row_numbers(x, indices))
        else:
            indices = tuple(index_checks.clamped(x, indices, context))
            rows = index_checks.row_numbers(x, indices)
        working = working_dtype(x, rows)
        if working is x.dtype and (leading == 1 or x.is_contiguous()):
            combine(x if leading == 1 else x.view(table), rows, updates.reshape(listed))
            return x
        terms = updates.reshape(listed).to(working)
        if table[0] <= listed[0]:
            whole = x.reshape(table).to(working, copy=True)
            combine(whole, rows, terms)
            return x.copy_(whole.view(x.shape))
        # Only the selected rows are copied, so that a few updates of a large table cost little.
        selected = updates.shape[: updates.ndim - x.ndim + leading]
        indices = tuple(index.expand(selected).reshape(-1) for index in indices)
        part, last = x[indices].to(working), index_checks.last_mentions(rows, table[0])
        combine(part, last, terms)
        return x.index_put_(indices, part.to(x.dtype).index_select(0, last))

    return kernel


_SAME_BITS = {"update_slice": _update_slice, "scatter": _scatter, "scatter_add": _accumulate}


@IN_PLACE.specialize(*_SAME_BITS, dtypes=WIDE_UNSIGNED)
def _as_signed(signature: Signature, context: TorchDevice) -> Kernel:
    write = _SAME_BITS[signature.op.name](signature, context)
    signed = TO_TORCH[dt.integer_dtype(signature.dtype.bits, signed=True)]

    def kernel(x: Tensor, updates: Tensor, *indices: Tensor) -> Tensor:
        write(x.view(signed), updates.view(signed), *indices)
        return x

    return kernel
