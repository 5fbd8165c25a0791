"""The kernels for arithmetic, comparisons and bits."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from abstract_api.backend import dtypes as dt
from abstract_jax._kernels import KERNELS

KERNELS.add({"where": jnp.where})
KERNELS.add_from(
    jnp,
    "add subtract negative multiply divide conj real imag maximum minimum "
    "equal not_equal less less_equal greater greater_equal isnan isinf isfinite "
    "bitwise_and bitwise_or bitwise_xor bitwise_invert bitwise_left_shift bitwise_right_shift "
    "logical_and logical_or logical_xor logical_not",
    dt.WIDE,
)
# The core builds these from their parts for complex numbers.
KERNELS.add_from(jnp, "abs floor ceil round", dt.WIDE - dt.COMPLEX)


@KERNELS.register("multiply", dtypes=dt.WIDE_REAL_FLOATING)
def rounded_product(a: Array, b: Array) -> Any:
    # LLVM would fuse the product with a sum that follows, and a * b - a * b would not be 0.
    product = a * b
    return jnp.where(product != product, np.nan, product)


@KERNELS.register("remainder", dtypes=dt.WIDE_REAL_FLOATING)
def _remainder(a: Array, b: Array) -> Any:
    rest = jnp.fmod(a, b)
    return jnp.where(
        rest == 0, jnp.copysign(rest, b), jnp.where((rest < 0) != (b < 0), rest + b, rest)
    )


@KERNELS.register("floor_divide", dtypes=dt.WIDE_REAL_FLOATING)
def _floor_divide(a: Array, b: Array) -> Any:
    quotient, rest = a / b, jnp.fmod(a, b)
    whole = jnp.round((a - rest) / b) - ((rest != 0) & ((rest < 0) != (b < 0)))
    is_special = jnp.isinf(b) | ~jnp.isfinite(quotient)
    return jnp.where(is_special, quotient, jnp.copysign(whole, quotient))


KERNELS.add(
    {
        "floor_divide": lambda a, b: jnp.where(b == 0, 0, jnp.floor_divide(a, b)),
        "remainder": jnp.remainder,
    },
    dt.INTEGRAL,
)


@KERNELS.register("pow", dtypes=dt.INTEGRAL)
def _integer_power(a: Array, b: Array) -> Any:
    # JAX looks at only six bits of the exponent.
    def step(_: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        result, square, bits = state
        return jnp.where(bits & 1, result * square, result), square * square, bits >> 1

    a, b = jnp.broadcast_arrays(a, b)
    result, _, _ = lax.fori_loop(0, 8 * a.dtype.itemsize, step, (jnp.ones_like(a), a, b))
    return jnp.where((b < 0) & (jnp.abs(a) != 1), 0, result)
