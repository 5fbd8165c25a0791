"""Stirling's series, and the two small terms in which densities keep their digits.

A Poisson, gamma or beta density is a quotient of huge factors. Written with `stirling_remainder`
and `deviance`, the huge parts have cancelled on paper.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from abstract_api._array import namespace as xp
from abstract_api._array.tensor import Tensor
from abstract_api.special._series import by_precision, polynomial

BERNOULLI = (
    1 / 6,
    -1 / 30,
    1 / 42,
    -1 / 30,
    5 / 66,
    -691 / 2730,
    7 / 6,
    -3617 / 510,
    43867 / 798,
    -174611 / 330,
)
"""The Bernoulli numbers B(2), B(4), ..."""
ASYMPTOTIC = 8
"""From here on, Stirling's series is accurate."""
HALF_LOG_TAU = math.log(math.tau) / 2


def stirling_series(x: Tensor) -> Tensor:
    """`stirling_remainder`, from `ASYMPTOTIC` on."""
    terms = [b / (2 * k * (2 * k - 1)) for k, b in enumerate(BERNOULLI, 1)]
    return polynomial(xp.square(1 / x), terms[: by_precision(x, 4, 10)]) / x


def stirling_remainder(x: Tensor, gammaln: Callable[[Tensor], Tensor]) -> Tensor:
    """`gammaln(x) - ((x - 1/2) log(x) - x + log(2 pi) / 2)`, for `x > 0`."""
    is_large = x >= ASYMPTOTIC
    small = xp.where(is_large, 1, x)
    direct = gammaln(small) - ((small - 0.5) * xp.log(small) - small + HALF_LOG_TAU)
    return xp.where(is_large, stirling_series(xp.where(is_large, x, ASYMPTOTIC)), direct)


def deviance(k: Tensor, mean: Tensor, excess: Tensor) -> Tensor:
    """`k log(k / mean) + mean - k`, for positive numbers. `excess` is an accurate `mean - k`."""
    is_near = abs(excess) < 0.4 * k
    d = xp.where(is_near, excess, 0)
    v = (d / k) / (2 + d / k)
    odd = [2 / (2 * n + 3) for n in range(by_precision(k, 6, 14))]
    ratio = mean / k
    is_normal = (ratio > xp.finfo(k.dtype).smallest_normal) & (ratio < math.inf)
    log = xp.where(is_normal, xp.log(xp.where(is_normal, ratio, 1)), xp.log(mean) - xp.log(k))
    return xp.where(is_near, d * v - k * v * v * v * polynomial(v * v, odd), excess - k * log)
