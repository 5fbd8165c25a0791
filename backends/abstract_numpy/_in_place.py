"""Writing to an array that shares its memory with nothing."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import numpy as np

from abstract_api.backend import (
    LONGEST_PLAIN_SUM,
    HostArray as Array,
    Kernel,
    KernelTable,
    Signature,
    cast_array,
    check_indices,
    count_references,
    dtypes as dt,
)

IN_PLACE = KernelTable()
_FEW = 256
_base_of = operator.attrgetter("base")


def is_exclusive(native: Any) -> bool:
    """Whether no other array or owner reaches the memory of `native`.

    A view refers to the array that owns the memory, so the views of an owner are among the
    references to it, which the caller counts.
    """
    if type(native) is not np.ndarray:
        return False
    flags = native.flags
    if native.base is None:
        return flags.owndata and flags.writeable
    return (
        count_references(_base_of, native) == 1
        and type(native.base) is np.ndarray
        and native.base.flags.owndata
        and native.base.flags.writeable
        and (flags.forc or not _may_repeat_elements(native))
        and flags.writeable
    )


def _may_repeat_elements(x: Array) -> bool:
    reach = x.itemsize
    for stride, size in sorted(zip(map(abs, x.strides), x.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += stride * (size - 1)
    return False


@IN_PLACE.specialize("update_slice")
def _update_slice(signature: Signature, context: object) -> Kernel:
    key = signature.params["key"]

    def kernel(x: Array, updates: Array) -> Array:
        x[key] = updates
        return x

    return kernel


def _assign(x: Array, indices: tuple[Array, ...], updates: Array) -> None:
    # NumPy picks its order of writing from the strides, and the last write must win.
    if len(indices) > 1:
        indices = np.broadcast_arrays(*indices)
    x[tuple(map(np.ascontiguousarray, indices))] = np.ascontiguousarray(updates)


def _combine(ufunc: np.ufunc, x: Array, indices: tuple[Array, ...], updates: Array) -> None:
    if x.ndim == 1 or updates.size < _FEW or not x.flags.c_contiguous:
        ufunc.at(x, indices, updates)
        return
    # NumPy has quick loops for this only on vectors.
    width = math.prod(x.shape[len(indices) :])
    places = _row_numbers(x, indices)[:, None] * width + np.arange(width)
    ufunc.at(x.reshape(-1), places.reshape(-1), updates.reshape(-1))


def _row_numbers(x: Array, indices: tuple[Array, ...]) -> Array:
    """The indices, checked and merged into one vector over the leading axes of `x` together."""
    sizes = x.shape[: len(indices)]
    try:
        return np.ravel(np.ravel_multi_index(indices, sizes))
    except ValueError:
        check_indices(sizes, indices)
        return np.ravel(np.ravel_multi_index(indices, sizes, mode="wrap"))


def _add(x: Array, indices: tuple[Array, ...], updates: Array) -> None:
    """Add in the dtype of `x`, unless one row gets more terms than that can take sequentially."""
    if updates.size > LONGEST_PLAIN_SUM:
        rows = np.sort(_row_numbers(x, indices))
        if (rows[LONGEST_PLAIN_SUM:] == rows[:-LONGEST_PLAIN_SUM]).any():
            _add_in_double(x, indices, updates)
            return
    _combine(np.add, x, indices, updates)


def _add_in_double(x: Array, indices: tuple[Array, ...], updates: Array) -> None:
    """Add in double precision and round once. It widens no more rows than there are updates."""
    if not updates.size:
        return
    rows, sizes = _row_numbers(x, indices), x.shape[: len(indices)]
    if math.prod(sizes) <= len(rows):
        touched = np.arange(math.prod(sizes))
    else:
        touched, rows = np.unique(rows, return_inverse=True)
    places, dtype = np.unravel_index(touched, sizes), dt.as_dtype(x.dtype)
    double = np.complex128 if dtype in dt.COMPLEX else np.float64
    totals = x[places].astype(double, order="C")
    _combine(np.add, totals, (rows,), updates.astype(double).reshape(len(rows), *totals.shape[1:]))
    x[places] = cast_array(totals, dtype)


_WRITERS: dict[str, Kernel] = {
    "scatter": _assign,
    "scatter_add": functools.partial(_combine, np.add),
    "scatter_max": functools.partial(_combine, np.maximum),
}
_ADDERS: dict[dt.DType, Kernel] = {
    **dict.fromkeys([dt.float32, dt.complex64], _add),
    **dict.fromkeys(dt.HALF, _add_in_double),
}


@IN_PLACE.specialize("scatter", "scatter_add")
@IN_PLACE.specialize("scatter_max", dtypes=dt.WIDE)
def _scatter(signature: Signature, context: object) -> Kernel:
    write = _WRITERS[signature.op.name]
    if signature.op.name == "scatter_add":
        write = _ADDERS.get(signature.dtype, write)
    # NumPy checks every index before it writes, but may check none when nothing is selected.
    unchecked = any(0 in spec.shape for spec in signature.inputs)

    def kernel(x: Array, updates: Array, *indices: Array) -> Array:
        if unchecked:
            check_indices(x.shape, indices)
        try:
            write(x, indices, updates)
        except IndexError:
            check_indices(x.shape, indices)
            raise
        return x

    return kernel
