"""The kernels for the `linalg` and `fft` capabilities."""

from __future__ import annotations

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import lu_solve

from abstract_api.backend import Kernel, Signature, dtypes as dt
from abstract_jax._kernels import KERNELS


def _pivots(lu: Array) -> Any:
    return jnp.diagonal(lu, axis1=-2, axis2=-1)


def _solve(a: Array, b: Array) -> Any:
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (jnp.broadcast_to(x, batch + x.shape[-2:]) for x in (a, b))
    if not b.size:
        return b
    lu, swaps, _ = lax.linalg.lu(a)
    is_singular = (_pivots(lu) == 0).any(-1)[..., None, None]
    solution = jnp.vectorize(
        lambda *xs: lu_solve(xs[:2], xs[2]), signature="(n,n),(n),(n,k)->(n,k)"
    )
    return jnp.where(is_singular, b * np.nan, solution(lu, swaps, b))


def _solve_triangular(a: Array, b: Array, *, lower: bool, unit: bool) -> Any:
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (jnp.broadcast_to(x, batch + x.shape[-2:]) for x in (a, b))
    return lax.linalg.triangular_solve(a, b, left_side=True, lower=lower, unit_diagonal=unit)


def _lu(x: Array) -> Any:
    packed, _, order = lax.linalg.lu(x)
    return packed, order.astype(np.int64)


def _cholesky(x: Array) -> Any:
    lower = jnp.linalg.cholesky(x, symmetrize_input=False)
    return jnp.where(jnp.isnan(lower).any((-2, -1), keepdims=True), lower * np.nan, lower)


def _det(x: Array) -> Any:
    # JAX's own has formulas for small matrices, which cancel badly.
    lu, swaps, _ = lax.linalg.lu(x)
    product = jnp.where(swaps == jnp.arange(x.shape[-1]), _pivots(lu), -_pivots(lu)).prod(-1)
    # The running product of the pivots may leave the range, although the whole does not.
    sign, log = jnp.linalg.slogdet(x)
    return jnp.where(jnp.isfinite(product) & (product != 0), product, sign * jnp.exp(log))


KERNELS.add(
    {
        "solve": _solve,
        "cholesky": _cholesky,
        "solve_triangular": _solve_triangular,
        "lu": _lu,
        "det": _det,
        "slogdet": lambda x: tuple(jnp.linalg.slogdet(x)),
        "eigh": lambda x: tuple(jnp.linalg.eigh(x, symmetrize_input=False)),
        "eig": lambda x: tuple(jnp.linalg.eig(x)),
        "svd": lambda x, full: tuple(jnp.linalg.svd(x, full_matrices=full)),
        "svdvals": jnp.linalg.svdvals,
        "qr": lambda x, full: tuple(jnp.linalg.qr(x, "complete" if full else "reduced")),
    },
    dt.FLOATING - dt.HALF,
)


@KERNELS.specialize("fft", "ifft", "rfft", "irfft")
def _fourier(signature: Signature, context: object) -> Kernel:
    return functools.partial(getattr(jnp.fft, signature.op.name), **signature.params)
