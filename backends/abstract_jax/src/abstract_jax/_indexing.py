"""The kernels for slicing, gathering and scattering."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from abstract_api.backend import dtypes as dt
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


@KERNELS.register("scatter_max", dtypes=dt.WIDE)
def _scatter_max(x: Array, updates: Array, *indices: Array) -> Any:
    _check(x, indices)
    return jnp.asarray(x).at[indices].max(updates, mode="drop") if x.size else x
