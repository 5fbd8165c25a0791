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
    logs = shifted - jnp.log(float_sum(jnp.exp(shifted), axis=(logits.ndim - 1,), keepdims=True))
    return -jnp.where(_is_label(labels, logits.shape[-1]), logs, 0).sum(-1), logs


@KERNELS.register("cross_entropy_backward", dtypes=dt.WIDE_REAL_FLOATING)
def _cross_entropy_backward(g: Array, logs: Array, labels: Array) -> Any:
    scaled = rounded_product(jnp.exp(logs), g[..., None])
    return jnp.where(_is_label(labels, logs.shape[-1]), scaled - g[..., None], scaled)
