"""The kernels for creation, shapes, reductions and products.

A kernel is only ever traced. What is missing for 16-bit floats, the core computes in float32.
"""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from abstract_api.backend import (
    LONGEST_PLAIN_SUM,
    DType,
    Kernel,
    KernelTable,
    Signature,
    dtypes as dt,
    product_piece,
)
from abstract_jax._faults import current

KERNELS = KernelTable()


def with_zeros_hidden(x: Any) -> Any:
    """`x`, behind a barrier if it is a constant zero. XLA would take -0.0 + 0 for -0.0."""
    if isinstance(x, jax.core.Tracer) or dt.as_dtype(x.dtype) not in dt.FLOATING:
        return x
    return x if np.asarray(x).any() else lax.optimization_barrier(x)


@KERNELS.register("full")
def _full(*, shape: tuple[int, ...], fill_value: Any, dtype: DType) -> Any:
    return lax.broadcast(with_zeros_hidden(np.array(fill_value, dtype.numpy)), shape)


@KERNELS.specialize("astype")
def _astype(signature: Signature, context: object) -> Kernel:
    source, target = signature.dtype, signature.outputs[0].dtype
    if source in dt.INTEGRAL - {dt.uint64} and target is dt.int64:
        return lambda x: current.get().same_values(jnp.astype(x, np.int64), x)
    if source is target or dt.HALF.isdisjoint([source, target]):
        return lambda x: jnp.astype(x, target.numpy)
    return lambda x: jnp.astype(jnp.astype(x, np.float32), target.numpy)


KERNELS.add(
    {
        "iota": lambda size: lax.iota(np.int64, size),
        "bitcast": lambda x, dtype: lax.bitcast_convert_type(x, dtype.numpy),
        "reshape": lambda x, shape: current.get().same_values(lax.reshape(x, shape), x),
        "permute_dims": lambda x, axes: lax.transpose(x, axes),
        "broadcast_to": jnp.broadcast_to,
        "concat": lambda *xs, axis: lax.concatenate(xs, axis),
        **dict.fromkeys(["copy", "positive", "stop_gradient"], lambda x: x),
    }
)


@KERNELS.specialize("sum", "prod", "max", "min", "any", "all", dtypes=dt.WIDE)
def _reduction(signature: Signature, context: object) -> Kernel:
    reduce, params = getattr(jnp, signature.op.name), signature.params
    dtype = signature.outputs[0].dtype.numpy
    return lambda x: reduce(x, params["axis"], keepdims=params["keepdims"]).astype(dtype)


_BLOCK = 32


@KERNELS.register("sum", dtypes=dt.FLOATING - dt.HALF)
def float_sum(x: Array, *, axis: tuple[int, ...], keepdims: bool, **_: Any) -> Any:
    """XLA may add all the terms in a row, and its error then grows with their number."""
    if math.prod(x.shape[i] for i in axis) <= LONGEST_PLAIN_SUM or not x.size:
        return jnp.sum(x, axis, keepdims=keepdims)
    for i in axis:
        while (size := x.shape[i]) > _BLOCK:
            x = jnp.pad(x, [(0, -size % _BLOCK if j == i else 0) for j in range(x.ndim)])
            x = x.reshape(*x.shape[:i], -1, _BLOCK, *x.shape[i + 1 :]).sum(i + 1)
        x = x.sum(i, keepdims=True)
    return x if keepdims else x.squeeze(axis)


@KERNELS.specialize("matmul", dtypes=dt.WIDE)
def _matmul(signature: Signature, context: object) -> Kernel:
    piece = product_piece(signature)
    if piece is None:
        return lambda a, b: jnp.matmul(a, b)

    def pieces(x: Array) -> Array:
        x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % piece)])
        return x.reshape(*x.shape[:-1], -1, piece)

    def kernel(a: Array, b: Array) -> Any:
        left, right = a if a.ndim > 1 else a[None], b if b.ndim > 1 else b[:, None]
        partial = jnp.einsum("...ipk,...jpk->...ijp", pieces(left), pieces(right.mT))
        total = float_sum(partial, axis=(partial.ndim - 1,), keepdims=False)
        return total.reshape(signature.outputs[0].shape)

    return kernel


@KERNELS.specialize("argmax", "argmin", dtypes=dt.WIDE)
def _position(signature: Signature, context: object) -> Kernel:
    find, axis = getattr(jnp, signature.op.name), signature.params["axis"]
    return lambda x: find(x, axis[0] if len(axis) == 1 else None).reshape(
        signature.outputs[0].shape
    )


KERNELS.add(
    {
        "cumulative_sum": lambda x, axis, **_: jnp.cumsum(x, axis, x.dtype),
        "cumulative_prod": lambda x, axis, **_: jnp.cumprod(x, axis, x.dtype),
        "argsort": lambda x, axis: jnp.argsort(x, axis, stable=True).astype(np.int64),
    },
    dt.WIDE,
)


@KERNELS.register("searchsorted", dtypes=dt.WIDE)
def _searchsorted(haystack: Array, needles: Array, *, side: str) -> Any:
    return jnp.searchsorted(haystack, needles, side).astype(np.int64)
