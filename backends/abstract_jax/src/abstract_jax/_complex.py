"""The kernels for functions of complex numbers.

XLA ignores the sign of a zero on a branch cut, and gives NaN for many infinities.
"""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from abstract_api.backend import Kernel, dtypes as dt
from abstract_jax._kernels import KERNELS
from abstract_jax._transcendental import cosh, log1p, sinh


@KERNELS.register("complex")
def _complex(real: Array, imag: Array) -> Any:
    return lax.complex(*jnp.broadcast_arrays(real, imag))


def _times(size: Array, factor: Array) -> Any:
    """The product, in which a zero outweighs an infinity or a NaN."""
    product = size * factor
    return jnp.where(jnp.isnan(product) & ((size == 0) | (factor == 0)), 0, product)


def _exp(z: Array) -> Any:
    # exp(x) may overflow where its product with a cosine does not.
    size, root = jnp.exp(z.real), jnp.exp(z.real / 2)
    parts = [
        jnp.where(jnp.isinf(size), _times(root, _times(root, factor)), _times(size, factor))
        for factor in (jnp.cos(z.imag), jnp.sin(z.imag))
    ]
    return _complex(parts[0], jnp.where(z.imag == 0, z.imag, parts[1]))


def _log(z: Array) -> Any:
    x, y = jnp.abs(z.real), jnp.abs(z.imag)
    large, small = jnp.maximum(x, y), jnp.minimum(x, y)
    near_one = log1p((large - 1) * (large + 1) + small * small) / 2
    elsewhere = jnp.log(large) + log1p(jnp.where(small == 0, 0, small / large) ** 2) / 2
    real = jnp.where((large > 0.7) & (large < 2), near_one, elsewhere)
    return _complex(jnp.where(jnp.isinf(z), np.inf, real), jnp.atan2(z.imag, z.real))


def _sinh(z: Array) -> Any:
    x, y = z.real, z.imag
    return _complex(_times(sinh(x), jnp.cos(y)), _times(cosh(x), jnp.sin(y)))


def _cosh(z: Array) -> Any:
    x, y = z.real, z.imag
    return _complex(cosh(x) * jnp.cos(y), _times(sinh(x), jnp.sin(y)))


def _tanh(z: Array) -> Any:
    x, y = z.real, z.imag
    s, c = sinh(x), jnp.cos(y)
    below = s * s + c * c
    is_far = jnp.abs(x) > 20
    fading = _times(jnp.exp(-2 * jnp.abs(x)), 4 * jnp.sin(y) * c)
    real = jnp.where(is_far, jnp.sign(x), jnp.where(x == 0, x, s * cosh(x) / below))
    imag = jnp.where(is_far, fading, jnp.where(y == 0, y, jnp.sin(y) * c / below))
    return _complex(real, jnp.where(jnp.isinf(x), jnp.copysign(imag, y), imag))


def _turned(z: Array) -> Any:
    """i * z, exactly."""
    return _complex(-z.imag, z.real)


def _circular(hyperbolic: Kernel) -> Kernel:
    return lambda z: -_turned(hyperbolic(_turned(z)))


def _odd(function: Kernel) -> Kernel:
    """A function that keeps each quadrant, computed in the first."""

    def kernel(z: Array) -> Any:
        w = function(_complex(jnp.abs(z.real), jnp.abs(z.imag)))
        return _complex(jnp.copysign(w.real, z.real), jnp.copysign(w.imag, z.imag))

    return kernel


def _mirrored(function: Kernel, sign: int = 1) -> Kernel:
    """A function whose imaginary part has the sign of its input's, or the opposite one."""

    def kernel(z: Array) -> Any:
        w = function(_complex(z.real, jnp.abs(z.imag)))
        return _complex(w.real, jnp.copysign(w.imag, sign * z.imag))

    return kernel


KERNELS.add(
    {
        "exp": _exp,
        "log": _log,
        "sqrt": _mirrored(jnp.sqrt),
        "sinh": _sinh,
        "cosh": _cosh,
        "tanh": _tanh,
        "sin": _circular(_sinh),
        "cos": lambda z: _cosh(_turned(z)),
        "tan": _circular(_tanh),
        "asin": _odd(jnp.asin),
        "acos": _mirrored(jnp.acos, -1),
        "atan": _odd(jnp.atan),
        "asinh": _odd(jnp.asinh),
        "acosh": _mirrored(jnp.acosh),
        "atanh": _odd(jnp.atanh),
    },
    dt.COMPLEX,
)
