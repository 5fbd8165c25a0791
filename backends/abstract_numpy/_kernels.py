"""The NumPy kernels. What is missing for 16-bit floats, the core computes in float32."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import numpy as np

from abstract_api.backend import (
    LONGEST_PLAIN_SUM,
    DType,
    HostArray as Array,
    Kernel,
    KernelTable,
    Signature,
    cast_array,
    dtypes as dt,
    host_kernel,
    product_piece,
)

KERNELS = KernelTable()
INTO = KernelTable()
"""Kernels that take `out`, besides the ufuncs."""


# Elementwise

KERNELS.add_from(np, "add subtract multiply divide negative where")
KERNELS.add_from(
    np,
    "abs square conj real imag maximum minimum ceil trunc remainder "
    "exp log sqrt hypot copysign nextafter signbit logaddexp "
    "sin cos tan asin acos atan atan2 sinh cosh asinh acosh atanh "
    "equal not_equal less less_equal greater greater_equal isnan isinf isfinite "
    "bitwise_and bitwise_or bitwise_xor bitwise_invert bitwise_left_shift bitwise_right_shift "
    "logical_and logical_or logical_xor logical_not",
    dt.WIDE,
)
_CORRECTED = "floor round floor_divide pow expm1 log1p log2 log10 tanh erf erfc complex"
KERNELS.specialize(*_CORRECTED.split())(lambda use, _: host_kernel(use))
# On complex numbers NumPy is inaccurate or departs from the standard in these; the core is not.
KERNELS.add_from(np, "sign reciprocal", dt.WIDE - dt.COMPLEX)
KERNELS.add(dict.fromkeys(["ceil", "trunc"], np.positive), dt.INTEGRAL)


@INTO.specialize("where", dtypes=dt.WIDE - dt.COMPLEX - dt.BOOLEAN)
@KERNELS.specialize("where", dtypes=dt.WIDE - dt.COMPLEX - dt.BOOLEAN)
def _select_bits(signature: Signature, context: object) -> Kernel | None:
    shape, dtype = signature.outputs[0].shape, signature.dtype
    if math.prod(shape) < 4096:
        return None
    bits = dt.integer_dtype(dtype.bits, signed=True).numpy

    def kernel(condition: Array, a: Array, b: Array, out: Array | None = None) -> Array:
        # np.where branches for each element, which takes up to five times as long as these passes.
        flips = a.view(bits) ^ b.view(bits)
        flips = np.multiply(flips, condition, flips if flips.shape == shape else None)
        result = flips.view(dtype.numpy) if out is None else out
        np.bitwise_xor(flips, b.view(bits), result.view(bits))
        return result

    return kernel


@INTO.specialize("clip", dtypes=dt.WIDE_REAL_FLOATING)
@KERNELS.specialize("clip", dtypes=dt.WIDE_REAL_FLOATING)
def _clip(signature: Signature, context: object) -> Kernel | None:
    if any(limit.shape for limit in signature.inputs[1:]):  # NumPy would change the sign of a zero.
        return None
    return lambda x, low, high, out=None: x.clip(low, high, out)


# Creation and conversion


def _is_plain_cast(signature: Signature) -> bool:
    source, target = signature.dtype, signature.outputs[0].dtype
    saturates = source in dt.REAL_FLOATING and target in dt.INTEGRAL
    return not saturates and dt.HALF.isdisjoint([source, target])


@KERNELS.specialize("astype")
def _astype(signature: Signature, context: object) -> Kernel:
    source, target = signature.dtype, signature.outputs[0].dtype
    if not _is_plain_cast(signature):
        return lambda x: cast_array(np.array(x, copy=source is target or None), target)
    return lambda x: x.astype(target.numpy)


@INTO.specialize("astype", "copy")
def _assignment(signature: Signature, context: object) -> Kernel | None:
    def kernel(x: Array, *, out: Array) -> Array:
        out[...] = x
        return out

    return kernel if _is_plain_cast(signature) else None


@KERNELS.register("full")
def _full(*, shape: tuple[int, ...], fill_value: Any, dtype: DType) -> Array:
    array = np.empty(shape, dtype.numpy)
    array.fill(fill_value)
    return array


KERNELS.add(
    {
        "iota": lambda size: np.arange(size, dtype=np.int64),
        "bitcast": lambda x, dtype: x.view(dtype.numpy),
        "copy": np.array,
        "positive": np.array,
        "stop_gradient": lambda x: x,
        "broadcast_to": np.broadcast_to,
        "concat": lambda *xs, axis: np.concatenate(xs, axis),
    }
)
KERNELS.specialize("permute_dims")(
    lambda use, _: operator.methodcaller("transpose", use.params["axes"])
)
KERNELS.specialize("reshape")(lambda use, _: operator.methodcaller("reshape", use.params["shape"]))


# Reductions

_BLOCK = 32
_SMALL_PRODUCT = 1 << 20
_REDUCERS = {
    "sum": np.add,
    "mean": np.add,
    "prod": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "any": np.logical_or,
    "all": np.logical_and,
}
_DOUBLE = {dt.float32: np.float64, dt.complex64: np.complex128}


def _sum_in_blocks(x: Array, axis: int) -> Any:
    """The sum along one axis, which is kept. At most a block's terms are added sequentially."""
    x = np.moveaxis(x, axis, 0)
    while len(x) > _BLOCK:
        rows = len(x) // _BLOCK
        blocks = x[: rows * _BLOCK].reshape(_BLOCK, rows, *x.shape[1:])
        x = np.concatenate([np.add.reduce(blocks), x[rows * _BLOCK :]])
    return np.moveaxis(np.add.reduce(x, keepdims=True), 0, axis)


def _by_product(signature: Signature) -> Kernel | None:
    """The sum along an axis of a real vector or matrix, for which BLAS is several times quicker."""
    shape, axis = signature.inputs[0].shape, signature.params["axis"]
    if len(shape) > 2 or len(axis) != 1 or min(shape) < 2 or signature.dtype in dt.COMPLEX:
        return None
    ones, kept = np.ones(shape[axis[0]], signature.dtype.numpy), signature.outputs[0].shape
    total = ones.dot if axis[0] == 0 else operator.methodcaller("dot", ones)
    return (lambda x: total(x).reshape(kept)) if len(kept) == len(shape) else total


@KERNELS.specialize(*_REDUCERS, dtypes=dt.WIDE)
def _reduction(signature: Signature, context: object) -> Kernel:
    name, dtype = signature.op.name, signature.dtype.numpy
    axis, keepdims = signature.params["axis"], signature.params["keepdims"]
    reduce: Any = _REDUCERS[name].reduce
    count = math.prod(signature.inputs[0].shape[i] for i in axis)

    def plain(x: Array) -> Any:
        return reduce(x, axis, dtype, None, keepdims)

    def careful(x: Array) -> Any:
        # NumPy adds pairwise only along contiguous memory. Elsewhere its error grows linearly.
        if x.flags.c_contiguous and axis[0] == x.ndim - len(axis):
            return plain(x)
        return functools.reduce(_sum_in_blocks, axis, x).reshape(signature.outputs[0].shape)

    total: Kernel = plain
    if name in ("sum", "mean") and signature.dtype in dt.FLOATING:
        total = careful if count > LONGEST_PLAIN_SUM else _by_product(signature) or plain
    return (lambda x: total(x) / count) if name == "mean" else total


@KERNELS.specialize("argmax", "argmin", dtypes=dt.WIDE)
def _position(signature: Signature, context: object) -> Kernel:
    find, axis = getattr(np, signature.op.name), signature.params["axis"]
    return lambda x: find(
        x, axis[0] if len(axis) == 1 else None, keepdims=signature.params["keepdims"]
    )


@KERNELS.specialize("cumulative_sum", "cumulative_prod", dtypes=dt.WIDE)
def _cumulative(signature: Signature, context: object) -> Kernel:
    accumulate = (np.add if signature.op.name == "cumulative_sum" else np.multiply).accumulate
    axis, dtype = signature.params["axis"], signature.dtype.numpy
    wide = _DOUBLE.get(signature.dtype, dtype)
    return lambda x: accumulate(x, axis, wide).astype(dtype, copy=False)


@KERNELS.specialize("matmul", dtypes=dt.WIDE)
def _matmul(signature: Signature, context: object) -> Kernel:
    (a, b), shape = (spec.shape for spec in signature.inputs), signature.outputs[0].shape
    if piece := product_piece(signature):
        return lambda a, b: _in_pieces(piece, a, b).reshape(shape)
    # `dot` is quicker to call. With a size of 1 it may scale by 0 instead, which would lose a NaN.
    if len(a) == len(b) == 2 and min(a + b) > 1 and math.prod(a) * b[1] <= _SMALL_PRODUCT:
        return np.ndarray.dot
    if len(a) <= 2 or len(b) > 2:
        return np.matmul
    # NumPy would multiply each matrix of the stack on its own, reading all of `b` every time.
    rows = math.prod(a[:-1]), a[-1]
    return lambda a, b: np.matmul(a.reshape(rows), b).reshape(shape)


def _in_pieces(piece: int, a: Array, b: Array) -> Any:
    """The elements of `a @ b`, as the sum of a stack of shorter products."""
    b = b[:, None] if b.ndim == 1 else b
    a = a.reshape(-1, a.shape[-1]) if a.ndim == 1 or b.ndim == 2 else a
    end = a.shape[-1] // piece * piece
    left = a[..., :end].reshape(*a.shape[:-1], -1, piece).swapaxes(-2, -3)
    right = b[..., :end, :].reshape(*b.shape[:-2], -1, piece, b.shape[-1])
    return _sum_in_blocks(left @ right, -3)[..., 0, :, :] + a[..., end:] @ b[..., end:, :]


def _true_first(mask: Array, *, count: int) -> Array:
    found = np.flatnonzero(mask)
    if count > len(found):
        found = np.concatenate([found, np.flatnonzero(~mask)])
    return found[:count]


KERNELS.add(
    {
        "argsort": lambda x, axis: np.argsort(x, axis, kind="stable"),
        "searchsorted": np.searchsorted,
        "true_first": _true_first,
    },
    dt.WIDE,
)
