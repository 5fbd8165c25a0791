"""The kernels for slicing, gathering and scattering."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from abstract_api.backend import LONGEST_PLAIN_SUM, dtypes as dt
from abstract_jax._faults import current
from abstract_jax._kernels import KERNELS

KERNELS.add({"slice": lambda x, key: jnp.asarray(x)[key]})


@KERNELS.register("update_slice")
def _update_slice(x: Array, updates: Array, *, key: tuple[Any, ...]) -> Any:
    entries = [entry for entry in key if entry is not None]
    taken = [
        range(size)[entry] if isinstance(entry, slice) else range(entry, entry + 1)
        for size, entry in zip(x.shape, entries, strict=True)
    ]
    if not all(taken):
        return x
    if any(axis.step != 1 for axis in taken):
        return jnp.asarray(x).at[key].set(updates)
    # JAX would scatter, and XLA without its simplifier crashes on a scatter into a scalar.
    selected = jax.eval_shape(lambda: jnp.asarray(x)[key]).shape
    block = jnp.broadcast_to(updates, selected).reshape([len(axis) for axis in taken])
    return lax.dynamic_update_slice(x, block, [axis.start for axis in taken]) if taken else block


def _check(x: Array, indices: Sequence[Array]) -> None:
    """XLA clamps or drops an index that is out of range, so it is reported as a fault."""
    for size, index in zip(x.shape, indices, strict=False):
        current.get().require_in_range(index, size)


@KERNELS.register("gather")
def _gather(x: Array, *indices: Array) -> Any:
    _check(x, indices)
    if not x.size:
        selected = np.broadcast_shapes(*(index.shape for index in indices))
        return jnp.zeros(selected + x.shape[len(indices) :], x.dtype)
    return jnp.asarray(x).at[indices].get(mode="clip")


@KERNELS.register("scatter")
def _scatter(x: Array, updates: Array, *indices: Array) -> Any:
    _check(x, indices)
    if not x.size or not updates.size:
        return x
    shape = updates.shape[: updates.ndim - x.ndim + len(indices)]
    if math.prod(shape) > 1:
        # XLA may write in any order, so all but the last write to a place are sent out of range.
        order = jnp.arange(math.prod(shape)).reshape(shape)
        last = jnp.zeros(x.shape[: len(indices)], order.dtype).at[indices].max(order, mode="drop")
        indices = jnp.where(last[indices] == order, indices[0], x.shape[0]), *indices[1:]
    return jnp.asarray(x).at[indices].set(updates, mode="drop")


@KERNELS.register("scatter_add", dtypes=dt.WIDE)
def _scatter_add(x: Array, updates: Array, *indices: Array) -> Any:
    _check(x, indices)
    return jnp.asarray(x).at[indices].add(updates, mode="drop") if x.size else x


@KERNELS.register("scatter_add", dtypes=dt.HALF | {dt.float32, dt.complex64})
def _scatter_add_in_double(x: Array, updates: Array, *indices: Array) -> Any:
    """XLA adds the terms of one place in a row, so many are added in double and rounded once."""
    sizes, row = x.shape[: len(indices)], x.shape[len(indices) :]
    count = math.prod(updates.shape[: updates.ndim - len(row)])
    is_half = dt.as_dtype(x.dtype) in dt.HALF
    if not (x.size and count) or (count <= LONGEST_PLAIN_SUM and not is_half):
        return _scatter_add(x, updates, *indices)
    x, double = jnp.asarray(x), jnp.promote_types(x.dtype, np.float64)
    terms = updates.astype(double)
    if math.prod(sizes) <= count:
        return _scatter_add(x.astype(double), terms, *indices).astype(x.dtype)
    # Only the selected rows are widened. The terms of each meet at its first place in sorted order.
    _check(x, indices)
    indices = tuple(index.ravel() for index in jnp.broadcast_arrays(*indices))
    rows = jnp.ravel_multi_index(indices, sizes, mode="wrap")
    first = jnp.searchsorted(jnp.sort(rows), rows)
    old = x.at[indices].get(mode="clip").astype(double)
    totals = old.at[first].set(old).at[first].add(terms.reshape(count, *row))
    return x.at[indices].set(totals[first].astype(x.dtype), mode="drop")


@KERNELS.register("scatter_max", dtypes=dt.WIDE)
def _scatter_max(x: Array, updates: Array, *indices: Array) -> Any:
    _check(x, indices)
    return jnp.asarray(x).at[indices].max(updates, mode="drop") if x.size else x
