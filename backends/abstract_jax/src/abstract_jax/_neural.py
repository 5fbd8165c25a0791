"""The kernels for those composites of `nn` that XLA runs better than their decompositions."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax import Array

from abstract_api.backend import dtypes as dt
from abstract_jax._arithmetic import rounded_product
from abstract_jax._faults import current
from abstract_jax._kernels import KERNELS, float_sum


def _is_label(labels: Array, classes: int) -> Any:
    current.get().require_in_range(labels, classes, from_end=False)
    return labels[..., None] == jnp.arange(classes)


@KERNELS.register("cross_entropy", dtypes=dt.WIDE_REAL_FLOATING)
def _cross_entropy(logits: Array, labels: Array, *counted: Array) -> Any:
    if counted:
        logits = jnp.where(counted[0][..., None], logits, 0)
    shifted = logits - logits.max(-1, keepdims=True, initial=-jnp.inf)
    # The greatest power is 1. It is left out of the sum, where it would swamp the small ones.
    is_greatest, rows = shifted == 0, (logits.ndim - 1,)
    others = float_sum(jnp.where(is_greatest, 0, jnp.exp(shifted)), axis=rows, keepdims=True)
    ties = is_greatest.sum(-1, keepdims=True) - 1
    logs = shifted - jnp.log1p(others + ties.astype(others.dtype))
    return -jnp.where(_is_label(labels, logits.shape[-1]), logs, 0).sum(-1), logs


@KERNELS.register("cross_entropy_backward", dtypes=dt.WIDE_REAL_FLOATING)
def _cross_entropy_backward(g: Array, logs: Array, labels: Array) -> Any:
    # Where the label's probability is near 1, exp(log) - 1 would cancel.
    slopes = jnp.where(_is_label(labels, logs.shape[-1]), jnp.expm1(logs), jnp.exp(logs))
    return rounded_product(slopes, g[..., None])


@KERNELS.register("checked_index")
def _checked_index(index: Array, *, size: int) -> Any:
    current.get().require_in_range(index, size, from_end=False)
    return current.get().same_values(jnp.copy(index), index)
