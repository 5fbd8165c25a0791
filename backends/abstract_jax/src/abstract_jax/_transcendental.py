"""The kernels for exponentials and trigonometry, with XLA's inaccurate ones replaced."""

from __future__ import annotations

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from abstract_api.backend import dtypes as dt
from abstract_jax._arithmetic import rounded_product
from abstract_jax._kernels import KERNELS

KERNELS.add_from(
    jnp, "exp expm1 log log2 log10 sqrt sin cos tan acos atan atan2 tanh pow", dt.WIDE_REAL_FLOATING
)
KERNELS.add({"erf": lax.erf, "hypot": jnp.hypot}, dt.WIDE_REAL_FLOATING)

# Beyond these, x * x is lost beside 1, or 1 beside x * x.
_SMALL, _LARGE = 2.0**-28, 2.0**28


@KERNELS.register("log1p", dtypes=dt.WIDE_REAL_FLOATING)
def log1p(x: Array) -> Any:
    # The second term makes up for what the sum has rounded away.
    total = 1 + x
    log = jnp.log(total)
    corrected = jnp.where(jnp.isinf(log), log, log + (x - (total - 1)) / total)
    return jnp.where(total == 1, x, corrected)


@KERNELS.register("asin", dtypes=dt.WIDE_REAL_FLOATING)
def _asin(x: Array) -> Any:
    return jnp.where(jnp.abs(x) < _SMALL, x, jnp.asin(x))


def _half_exp(x: Array) -> Any:
    """exp(x) / 2, which is finite a little further than exp(x)."""
    root = jnp.exp(x / 2)
    return root / 2 * root


@KERNELS.register("sinh", dtypes=dt.WIDE_REAL_FLOATING)
def sinh(x: Array) -> Any:
    size = jnp.abs(x)
    grown = jnp.expm1(size)
    result = jnp.where(jnp.isinf(grown), _half_exp(size), (grown + grown / (grown + 1)) / 2)
    return jnp.where(size < _SMALL, x, jnp.copysign(result, x))


@KERNELS.register("cosh", dtypes=dt.WIDE_REAL_FLOATING)
def cosh(x: Array) -> Any:
    grown = jnp.exp(jnp.abs(x))
    return jnp.where(jnp.isinf(grown), _half_exp(jnp.abs(x)), (grown + 1 / grown) / 2)


@KERNELS.register("asinh", dtypes=dt.WIDE_REAL_FLOATING)
def _asinh(x: Array) -> Any:
    size = jnp.abs(x)
    near = log1p(size + x * x / (1 + jnp.sqrt(1 + x * x)))
    return jnp.copysign(jnp.where(size > _LARGE, jnp.log(size) + math.log(2), near), x)


@KERNELS.register("acosh", dtypes=dt.WIDE_REAL_FLOATING)
def _acosh(x: Array) -> Any:
    near = log1p(x - 1 + jnp.sqrt((x - 1) * (x + 1)))
    return jnp.where(x < 1, np.nan, jnp.where(x > _LARGE, jnp.log(x) + math.log(2), near))


@KERNELS.register("atanh", dtypes=dt.WIDE_REAL_FLOATING)
def _atanh(x: Array) -> Any:
    size = jnp.abs(x)
    result = jnp.where(size > 1, np.nan, log1p(2 * size / (1 - size)) / 2)
    return jnp.where(size < _SMALL, x, jnp.copysign(result, x))


@KERNELS.register("erfc", dtypes=dt.WIDE_REAL_FLOATING)
def _erfc(x: Array) -> Any:
    # XLA rounds x * x before it takes the exponential. The square of `head` is exact.
    tail = jnp.clip(x, 1, 30)
    head = jnp.floor(tail * 64) / 64
    lost = (head * head - rounded_product(tail, tail)) + (tail - head) * (tail + head)
    return lax.erfc(x) * jnp.where(x > 1, 1 - lost, 1)
