"""Samplers built on the gamma distribution. Their draws have derivatives by the parameters.

A parameter that is a tensor, and not above 0, gives NaN.
"""

from __future__ import annotations

import math
from typing import Any

from abstract_api._array import namespace as xp
from abstract_api._array.nn.activations import sigmoid
from abstract_api._array.nn.softmax import softmax
from abstract_api._array.shape.manipulation import ShapeLike
from abstract_api._array.tensor import Operand, Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.dtypes import DType
from abstract_api._transforms.autodiff.grad import jvp
from abstract_api._transforms.control.custom_jvp import custom_jvp
from abstract_api.errors import ShapeError
from abstract_api.random._arguments import (
    checked_dtype,
    checked_key,
    checked_shape,
    dtype_for,
    parameter_within,
)
from abstract_api.random._continuous import drawn_in, normal, unit
from abstract_api.random._keys import split
from abstract_api.random._rejection import until_accepted
from abstract_api.special._incomplete import gamma_density, gammainc
from abstract_api.special._stirling import deviance


def _at_least_one(key: Tensor, a: Tensor) -> Tensor:
    """Gamma draws for shapes of 1 or more, by Marsaglia and Tsang's method."""
    d = a - 1 / 3

    def propose(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
        x = normal(first, a.shape, a.dtype)
        t = x / (3 * xp.sqrt(d))
        excess = d * t * (3 + t * (3 + t))
        value = d * (1 + t) * (1 + t) * (1 + t)
        log_chance = x * x / 2 - deviance(d, value, excess)
        return value, (t > -1) & (xp.log(unit(second, a.shape, a.dtype)) < log_chance)

    return until_accepted(key, a, propose)


@custom_jvp
def _following_quantile(a: Tensor, x: Tensor) -> Tensor:
    """The draw `x`, which moves with `a` as the quantile that it is."""
    return x


@_following_quantile.defjvp
def _quantile_jvp(primals: tuple[Tensor, Tensor], tangents: tuple[Tensor, Tensor]) -> Any:
    a, x = primals[0], _following_quantile(*primals)
    by_shape = jvp(lambda a: gammainc(a, x), (a,), (xp.ones_like(a),))[1]
    return x, tangents[0] * (-by_shape / gamma_density(a, x))


def _parts(key: Tensor, a: Tensor) -> tuple[Tensor, Tensor]:
    """A draw, and the log of a factor. Their product has the shape `a`, and may underflow."""
    is_valid = (a > 0) & (a < math.inf)
    a = xp.where(is_valid, a, 1)
    # A draw of shape a + 1, times u ** (1 / a), is one of shape a.
    raised, (first, second) = xp.where(a < 1, a + 1, a), split(key)
    x = _following_quantile(raised, _at_least_one(first, xp.stop_gradient(raised)))
    log_factor = xp.where(a < 1, xp.log1p(-unit(second, a.shape, a.dtype)) / a, 0)
    return x, xp.where(is_valid, log_factor, math.nan)


def _log_draw(key: Tensor, a: Tensor) -> Tensor:
    x, log_factor = _parts(key, a)
    return xp.log(x) + log_factor


def _shapes(
    name: str, key: Tensor, shape: ShapeLike | None, dtype: DType | None, **given: Operand
) -> tuple[DType, list[Tensor]]:
    """The dtype of a draw, and its parameters broadcast to its shape."""
    dtype = checked_dtype(name, dtype_for(dtype, *given.values()), dt.REAL_FLOATING)
    found = {
        k: parameter_within(key, name, k, v, drawn_in(dtype), "above 0") for k, v in given.items()
    }
    sizes = checked_shape(name, shape, **{k: v.shape for k, v in found.items()})
    return dtype, [xp.broadcast_to(x, sizes) for x in found.values()]


def gamma(
    key: Tensor, a: Operand, shape: ShapeLike | None = None, dtype: DType | None = None
) -> Tensor:
    """Floats with a density proportional to `x ** (a - 1) * exp(-x)`."""
    dtype, (a,) = _shapes("gamma", key := checked_key("gamma", key), shape, dtype, a=a)
    x, log_factor = _parts(key, a)
    return xp.astype(x * xp.exp(log_factor), dtype, copy=False)


def loggamma(
    key: Tensor, a: Operand, shape: ShapeLike | None = None, dtype: DType | None = None
) -> Tensor:
    """The logarithms of `gamma` draws, which do not underflow for a tiny `a`."""
    dtype, (a,) = _shapes("loggamma", key := checked_key("loggamma", key), shape, dtype, a=a)
    return xp.astype(_log_draw(key, a), dtype, copy=False)


def beta(
    key: Tensor, a: Operand, b: Operand, shape: ShapeLike | None = None, dtype: DType | None = None
) -> Tensor:
    """Floats from 0 to 1, with a density proportional to `x ** (a - 1) * (1 - x) ** (b - 1)`."""
    dtype, both = _shapes("beta", key := checked_key("beta", key), shape, dtype, a=a, b=b)
    logs = _log_draw(key, xp.stack(both, axis=-1))
    return xp.astype(sigmoid(logs[..., 0] - logs[..., 1]), dtype, copy=False)


def dirichlet(
    key: Tensor, alpha: Operand, shape: ShapeLike | None = None, dtype: DType | None = None
) -> Tensor:
    """Vectors that sum to 1, as `(*shape, n)`, for the concentrations `alpha` (..., n)."""
    dtype, (alpha,) = _shapes(
        "dirichlet", key := checked_key("dirichlet", key), None, dtype, alpha=alpha
    )
    if not alpha.ndim:
        raise ShapeError("random.dirichlet: `alpha` needs an axis, with a number for each share")
    sizes = *checked_shape("dirichlet", shape, alpha=alpha.shape[:-1]), alpha.shape[-1]
    return xp.astype(softmax(_log_draw(key, xp.broadcast_to(alpha, sizes))), dtype, copy=False)
