"""The kernels for functions of complex numbers.

XLA ignores the sign of a zero on a branch cut, gives NaN for many infinities, and loses some NaNs.
"""

from __future__ import annotations

from collections.abc import Callable
from math import inf, nan, pi
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from abstract_api.backend import Kernel, dtypes as dt
from abstract_jax._kernels import KERNELS
from abstract_jax._transcendental import cosh, log1p, sinh

_Cases = list[tuple[Any, complex]]


@KERNELS.register("complex")
def _complex(real: Array, imag: Array) -> Any:
    return lax.complex(*jnp.broadcast_arrays(real, imag))


def _times(size: Array, factor: Array) -> Any:
    """The product, in which a zero outweighs an infinity or a NaN."""
    product = size * factor
    return jnp.where(jnp.isnan(product) & ((size == 0) | (factor == 0)), 0, product)


def _unbounded(z: Array, size: Array, real: Array) -> Any:
    """`real`, but `size` where that is infinite because of `z`, at an angle that is not known."""
    return jnp.where(jnp.isinf(z.real) & jnp.isinf(size) & jnp.isnan(real), size, real)


def _exp(z: Array) -> Any:
    # exp(x) may overflow where its product with a cosine does not.
    size, root = jnp.exp(z.real), jnp.exp(z.real / 2)
    parts = [
        jnp.where(jnp.isinf(size), _times(root, _times(root, factor)), _times(size, factor))
        for factor in (jnp.cos(z.imag), jnp.sin(z.imag))
    ]
    return _complex(_unbounded(z, size, parts[0]), jnp.where(z.imag == 0, z.imag, parts[1]))


def _log(z: Array) -> Any:
    x, y = jnp.abs(z.real), jnp.abs(z.imag)
    large, small = jnp.maximum(x, y), jnp.minimum(x, y)
    near_one = log1p((large - 1) * (large + 1) + small * small) / 2
    elsewhere = jnp.log(large) + log1p(jnp.where(small == 0, 0, small / large) ** 2) / 2
    real = jnp.where((large > 0.7) & (large < 2), near_one, elsewhere)
    return _complex(jnp.where(jnp.isinf(z), inf, real), jnp.atan2(z.imag, z.real))


def _sinh(z: Array) -> Any:
    x, y = z.real, z.imag
    real = _unbounded(z, x, _times(sinh(x), jnp.cos(y)))
    return _complex(real, _times(cosh(x), jnp.sin(y)))


def _cosh(z: Array) -> Any:
    x, y = z.real, z.imag
    return _complex(_unbounded(z, jnp.abs(x), cosh(x) * jnp.cos(y)), _times(sinh(x), jnp.sin(y)))


def _tanh(z: Array) -> Any:
    x, y = z.real, z.imag
    s, c = sinh(x), jnp.cos(y)
    below = s * s + c * c
    is_far = (jnp.abs(x) > 20) & (jnp.isfinite(y) | jnp.isinf(x))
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


def _with_nans(function: Kernel, exceptions: Callable[[Array, Array], _Cases]) -> Kernel:
    """A function that gives NaN in both parts for a NaN in either, but for C99's `exceptions`."""

    def kernel(z: Array) -> Any:
        conditions, values = zip(*exceptions(z.real, z.imag), strict=True)
        choices = [jnp.full_like(z, value) for value in values]
        special = jnp.select(conditions, choices, complex(nan, nan))
        return jnp.where(jnp.isnan(z), special, function(z))

    return kernel


# These see no negative imaginary part, and the odd ones no negative real part.
_sqrt = _with_nans(
    jnp.sqrt,
    lambda x, y: [
        (y == inf, complex(inf, inf)),
        (x == inf, complex(inf, nan)),
        (x == -inf, complex(nan, inf)),
    ],
)
_acos = _with_nans(
    jnp.acos,
    lambda x, y: [(x == 0, complex(pi / 2, nan)), (jnp.isinf(x) | (y == inf), complex(nan, inf))],
)
_acosh = _with_nans(
    jnp.acosh,
    lambda x, y: [(x == 0, complex(nan, pi / 2)), (jnp.isinf(x) | (y == inf), complex(inf, nan))],
)
_asinh = _with_nans(
    jnp.asinh,
    lambda x, y: [(y == 0, complex(nan, 0)), ((x == inf) | (y == inf), complex(inf, nan))],
)
_atanh = _with_nans(
    jnp.atanh,
    lambda x, y: [((x == 0) | (x == inf), complex(0, nan)), (y == inf, complex(0, pi / 2))],
)

KERNELS.add(
    {
        "exp": _exp,
        "log": _log,
        "sqrt": _mirrored(_sqrt),
        "sinh": _sinh,
        "cosh": _cosh,
        "tanh": _tanh,
        "sin": _circular(_sinh),
        "cos": lambda z: _cosh(_turned(z)),
        "tan": _circular(_tanh),
        "asin": _circular(_odd(_asinh)),
        "acos": _mirrored(_acos, -1),
        "atan": _circular(_odd(_atanh)),
        "asinh": _odd(_asinh),
        "acosh": _mirrored(_acosh),
        "atanh": _odd(_atanh),
    },
    dt.COMPLEX,
)
