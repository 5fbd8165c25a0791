"""Samplers of counts.

A small mean is drawn by walking up the distribution function. A large one is drawn by Hörmann's
transformed rejection (1993), as an offset from a whole number so that no digit of it is lost.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from abstract_api._array import namespace as xp
from abstract_api._array.index.gathering import zero_if
from abstract_api._array.shape.manipulation import ShapeLike
from abstract_api._array.tensor import Operand, Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.default_float import or_default
from abstract_api._core.dtypes import DType
from abstract_api._transforms.control.while_loop import repeat_while
from abstract_api.random._arguments import (
    checked_dtype,
    checked_key,
    checked_shape,
    dtype_for,
    parameter_within,
)
from abstract_api.random._continuous import drawn_in, unit
from abstract_api.random._keys import split
from abstract_api.random._rejection import until_accepted
from abstract_api.special._gamma import gammaln
from abstract_api.special._stirling import deviance, stirling_remainder

_LARGE_MEAN = 10


def _walk(key: Tensor, first: Tensor, ratio: Callable[[Tensor], Tensor]) -> Tensor:
    """A count, given the probability of 0 and `ratio(k)`, that of `k` over that of `k - 1`."""
    least = float(xp.finfo(first.dtype).eps) / 16  # Rounding may leave some of `u` unspent.

    def goes_on(state: tuple[Tensor, Tensor, Tensor]) -> Tensor:
        return (state[2] >= state[1]) & (state[1] > least)

    def step(state: tuple[Tensor, Tensor, Tensor]) -> Any:
        k, chance, u = state
        after, goes = chance * ratio(k + 1), goes_on(state)
        return xp.where(goes & (after > 0), k + 1, k), xp.where(goes, after, 0), u - chance

    start = xp.zeros_like(first), first, unit(key, first.shape, first.dtype)
    return repeat_while(lambda state: xp.any(goes_on(state)), step, start)[0]  # type: ignore[no-any-return]


def _log_poisson(k: Tensor, mean: Tensor, excess: Tensor) -> Tensor:
    """The log of the Poisson probability of `k`. `excess` is an accurate `mean - k`."""
    n = xp.maximum(k, 1)
    log = -deviance(n, mean, excess) - stirling_remainder(n, gammaln) - xp.log(math.tau * n) / 2
    return xp.where(k > 0, log, xp.where(k == 0, -mean, -math.inf))


def _offset(
    key: Tensor,
    a: Tensor,
    b: Tensor,
    centre: Tensor,
    log_bound: Tensor,
    log_chance: Callable[[Tensor], Tensor],
) -> Tensor:
    """Transformed rejection, with the hat that `a`, `b` and `log_bound` describe."""

    def propose(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
        u, v = unit(first, a.shape, a.dtype) - 0.5, unit(second, a.shape, a.dtype)
        margin = 0.5 - abs(u)
        k = xp.floor((2 * a / margin + b) * u + centre)
        return k, xp.log((1 - v) / (a / (margin * margin) + b)) + log_bound < log_chance(k)

    return until_accepted(key, a, propose)


def poisson(
    key: Tensor, lam: Operand, shape: ShapeLike | None = None, dtype: DType = dt.int64
) -> Tensor:
    """Counts of events whose mean is `lam`.

    A mean that is negative or NaN, or a count that `dtype` cannot hold, raises `IndexingError`.
    """
    key, dtype = checked_key("poisson", key), checked_dtype("poisson", dtype, dt.INTEGRAL)
    given = parameter_within(
        key, "poisson", "lam", lam, or_default(dtype_for(None, lam)), "0 or more"
    )
    mean = xp.broadcast_to(
        xp.stop_gradient(given), checked_shape("poisson", shape, lam=given.shape)
    )
    is_valid, (first, second) = (mean >= 0) & (mean < 2.0**62), split(key)
    is_large = is_valid & (mean >= _LARGE_MEAN)
    small, large = xp.where(is_valid & ~is_large, mean, 0), xp.where(is_large, mean, _LARGE_MEAN)
    few = _walk(first, xp.exp(-small), lambda k: small / k)

    whole, b = xp.floor(large), 0.931 + 2.53 * xp.sqrt(large)
    fraction, log_bound = large - whole, xp.log(1.1239 + 1.1328 / (b - 3.4))
    offset = _offset(
        second,
        0.02483 * b - 0.059,
        b,
        fraction + 0.43,
        log_bound,
        lambda k: _log_poisson(whole + k, large, fraction - k),
    )
    many = xp.astype(whole, dt.int64) + xp.astype(offset, dt.int64)
    counts = xp.where(is_large, many, xp.astype(few, dt.int64))
    fits = counts <= min(dt.integer_range(dtype)[1], 2**63 - 1)
    fault = f"random.poisson: `lam` must be 0 or more, and its counts must fit {dtype}"
    return xp.astype(counts + zero_if(is_valid & fits, fault), dtype)


def binomial(
    key: Tensor, n: Operand, p: Operand, shape: ShapeLike | None = None, dtype: DType | None = None
) -> Tensor:
    """How many of `n` trials succeed, each with probability `p`. As in JAX, they are floats.

    Where a tensor has a negative `n`, or a `p` that is not from 0 to 1, the result is NaN.
    """
    key, dtype = (
        checked_key("binomial", key),
        checked_dtype("binomial", dtype_for(dtype, n, p), dt.REAL_FLOATING),
    )
    trials = parameter_within(key, "binomial", "n", n, drawn_in(dtype), "0 or more")
    chance = parameter_within(key, "binomial", "p", p, drawn_in(dtype), "from 0 to 1")
    sizes = checked_shape("binomial", shape, n=trials.shape, p=chance.shape)
    trials, chance = (xp.broadcast_to(xp.stop_gradient(x), sizes) for x in (trials, chance))
    is_valid = (trials >= 0) & (trials < math.inf) & (chance >= 0) & (chance <= 1)
    # The rarer outcome is counted.
    count, q = (
        xp.where(is_valid, xp.floor(trials), 0),
        xp.where(is_valid, xp.minimum(chance, 1 - chance), 0),
    )
    is_large, (first, second) = count * q >= _LARGE_MEAN, split(key)
    small = xp.where(is_large, 0, q)
    few = _walk(
        first, xp.exp(count * xp.log1p(-small)), lambda k: (count - k + 1) / k * small / (1 - small)
    )
    many = _binomial_by_rejection(
        second, xp.where(is_large, count, 2 * _LARGE_MEAN), xp.where(is_large, q, 0.5)
    )
    rarer = xp.where(is_large, many, few)
    return xp.astype(
        xp.where(is_valid, xp.where(chance > 0.5, count - rarer, rarer), math.nan), dtype
    )


def _binomial_by_rejection(key: Tensor, n: Tensor, p: Tensor) -> Tensor:
    mean, deviation = n * p, xp.sqrt(n * p * (1 - p))
    whole, b = xp.floor(mean), 1.15 + 2.53 * deviation
    fraction = mean - whole

    def log_chance(k: Tensor) -> Tensor:
        """Up to a constant: successes and failures are Poisson counts with a fixed sum."""
        successes = _log_poisson(whole + k, mean, fraction - k)
        return successes + _log_poisson(n - whole - k, n - mean, k - fraction)

    log_bound = xp.log((2.83 + 5.1 / b) * deviation) + log_chance(xp.floor(fraction + p))
    return whole + _offset(
        key, 0.0248 * b - 0.0873 + 0.01 * p, b, fraction + 0.5, log_bound, log_chance
    )
