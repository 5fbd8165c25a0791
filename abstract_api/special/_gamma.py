"""The logarithm of the gamma function, and its derivatives."""

from __future__ import annotations

import functools
import math

import numpy as np

from abstract_api._array import namespace as xp
from abstract_api._array.define.elementwise import unary
from abstract_api._array.define.inference import promoting
from abstract_api._array.define.op import Op, define, tensor_of
from abstract_api._array.define.rules import broadcasting, per_input, summed
from abstract_api._array.tensor import Operand, Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.attributes import INT
from abstract_api._core.specs import TensorSpec
from abstract_api.errors import ArgumentError
from abstract_api.special._series import by_precision, in_wide_floats, polynomial
from abstract_api.special._stirling import ASYMPTOTIC, BERNOULLI, HALF_LOG_TAU, stirling_series

_EULER = 0.5772156649015329
_ROOT = 1.4616321325302124, 1.2438149938912659e-08
"""The positive zero of digamma, as a float32 and the rest."""
_SHIFT = 10
_HIGHEST_ORDER = 170


def _euler_maclaurin(s: int) -> list[float]:
    """The coefficients of `w ** -2j` in `w ** (s - 1) * sum((w + k) ** -s)`, from j = 1."""
    return [b * math.comb(s + 2 * j - 2, 2 * j - 1) / (2 * j) for j, b in enumerate(BERNOULLI, 1)]


@functools.cache
def _taylor_at_two() -> list[float]:
    """The coefficients of `gammaln(2 + z) / z`, which hold `zeta(s) - 1`."""

    def zeta_less_one(s: int, w: int = 20) -> float:
        tail = [c * w ** (-2 * j) for j, c in enumerate(_euler_maclaurin(s), 1)]
        whole = w ** (1 - s) * math.fsum([1 / (s - 1), 0.5 / w, *tail])
        return math.fsum([*(k**-s for k in range(2, w)), whole])

    return [1 - _EULER, *((-1) ** s * zeta_less_one(s) / s for s in range(2, 29))]


def _near_two(z: Tensor) -> Tensor:
    return z * polynomial(z, _taylor_at_two()[: by_precision(z, 12, 28)])


def gammaln_1p(a: Tensor) -> Tensor:
    """`gammaln(1 + a)`, with all its digits for a tiny positive `a`."""
    small = xp.where(a < 0.5, a, 0)
    return xp.where(a < 0.5, _near_two(small) - xp.log1p(small), GAMMALN(1 + a))


def _gammaln_of_positive(x: Tensor) -> Tensor:
    whole = xp.round(x)
    z, product = x - whole, xp.ones_like(x)
    for j in range(2, ASYMPTOTIC):
        product = product * xp.where(whole > j, z + j, 1)
    small = _near_two(z) + xp.where(whole < 2, -xp.log1p(z), xp.log(product))
    small = small - xp.where(whole == 0, xp.log(x), 0)
    large = (x - 0.5) * (xp.log(x) - 1) + (HALF_LOG_TAU - 0.5 + stirling_series(x))
    return xp.where(x < ASYMPTOTIC, small, large)


def _gammaln(x: Tensor) -> Tensor:
    size = abs(x)
    value = _gammaln_of_positive(size)
    sine = abs(xp.sin(math.pi * (x - xp.round(x)))) / math.pi
    reflected = xp.where(sine == 0, math.inf, -xp.log(sine) - (xp.log(size) + value))
    return xp.where(xp.isinf(x), math.inf, xp.where(x < 0, reflected, value))


GAMMALN = unary(
    "gammaln", dt.REAL_FLOATING, lambda g, y, x: g * POLYGAMMA(x, n=0), decomposition=_gammaln
)


def gammaln(x: Operand, /) -> Tensor:
    """`log(abs(gamma(x)))`."""
    return GAMMALN(x)


def _digamma_of_positive(x: Tensor) -> Tensor:
    """As the difference from its zero, so that every term has the factor `x - root`."""
    root, d = sum(_ROOT), (x - _ROOT[0]) - _ROOT[1]
    w, start = x + _SHIFT, root + _SHIFT
    terms = [b / (2 * j) for j, b in enumerate(BERNOULLI[: by_precision(x, 4, 9)], 1)]
    # This is the polynomial's slope from one reciprocal square to the other.
    u, v = xp.square(1 / w), start**-2
    slope = polynomial(
        u, [sum(c * v**i for i, c in enumerate(terms[j:])) for j in range(len(terms))]
    )
    total = xp.log1p(d / start) + d / w * (0.5 + slope * (1 / w + 1 / start)) / start
    for k in reversed(range(_SHIFT)):
        total = total + d / (x + k) / (root + k)
    return xp.where(x == math.inf, x, total)


def _hurwitz(x: Tensor, n: int) -> Tensor:
    """`n! * sum((x + k) ** -(n + 1))`. Taking `n!` into the powers keeps it from overflowing."""
    s, w = n + 1, x + (_SHIFT + n)
    scale = 1 if n < 2 else math.exp(math.lgamma(s) / s)
    series = polynomial(xp.square(1 / w), [1 / n, *_euler_maclaurin(s)[: by_precision(x, 5, 10)]])
    total = (scale / w) ** n * scale * (series + 0.5 / w)
    for k in reversed(range(_SHIFT + n)):
        total = total + (scale / (x + k)) ** s
    return total


def _cotangent_derivative(x: Tensor, n: int) -> Tensor:
    """The n-th derivative of `pi * cot(pi * x)`, which is a polynomial in that."""
    r = x - xp.round(x)
    far = xp.sign(r) * xp.tan(math.pi * (0.5 - abs(r)))
    c = xp.where(abs(r) > 0.25, far, 1 / xp.tan(math.pi * r))
    derivative = np.polynomial.Polynomial([0, math.pi])
    with np.errstate(all="ignore"):
        for _ in range(n):
            derivative = derivative.deriv() * np.polynomial.Polynomial([-math.pi, 0, -math.pi])
    return polynomial(c, np.real(derivative.coef).tolist())


def _polygamma(x: Tensor, *, n: int) -> Tensor:
    positive = xp.where(x < 0, 1 - x, abs(x))
    value = _hurwitz(positive, n) * (-1) ** (n + 1) if n else _digamma_of_positive(positive)
    value = xp.where(x < 0, value * (-1) ** n - _cotangent_derivative(x, n), value)
    # At a pole, an odd order is +inf from both sides. For an even one, only 0 has a side.
    is_pole = (x <= 0) & (x == xp.round(x))
    at_zero = -xp.copysign(math.inf, x)
    at_pole = (
        xp.where(xp.isinf(x), math.nan, xp.full_like(x, math.inf))
        if n % 2
        else xp.where(x == 0, at_zero, math.nan)
    )
    return xp.where(is_pole, at_pole, value)


def _checked_order(x: TensorSpec, *, n: int) -> dict[str, int]:
    if not 0 <= n <= _HIGHEST_ORDER:
        raise ArgumentError(f"`n` must be from 0 to {_HIGHEST_ORDER}, not {n}")
    return {"n": n}


def _next_order(g: Tensor, y: Tensor, x: Tensor, *, n: int) -> Tensor:
    return g * POLYGAMMA(x, n=n + 1)


POLYGAMMA: Op = define(
    "polygamma",
    "x",
    attrs={"n": INT},
    dtype=promoting(dt.REAL_FLOATING),
    normalize=_checked_order,
    shape=lambda x, n: x.shape,
    vjp=per_input(_next_order),
    jvp=summed(_next_order),
    batch=broadcasting(),
    elementwise=True,
    wide_rules=True,
    decomposition=_polygamma,
)


def digamma(x: Operand, /) -> Tensor:
    """The derivative of `gammaln`."""
    return POLYGAMMA(x, n=0)


def polygamma(n: Operand, x: Operand, /) -> Tensor:
    """The `n`-th derivative of `digamma`. `n` is up to 170, and cannot be traced."""
    if isinstance(n, int | np.integer):
        return POLYGAMMA(x, n=n)
    orders, x = np.asarray(n), tensor_of(x, n)
    result = POLYGAMMA(xp.broadcast_to(x, xp.broadcast_shapes(x.shape, orders.shape)), n=0)
    for order in np.unique(orders).tolist():
        result = xp.where(
            orders == order, POLYGAMMA(xp.where(orders == order, x, 1), n=order), result
        )
    return result


def _betaln(a: Tensor, b: Tensor) -> Tensor:
    small, big = xp.where(a < b, a, b), xp.where(a < b, b, a)
    is_large = (big >= ASYMPTOTIC) & (a + b >= ASYMPTOTIC)
    is_infinite = (big == math.inf) & (small > 0)
    # `gammaln(big) - gammaln(big + small)` would cancel.
    p, q = xp.where(is_large, small, 1), xp.where(is_large, big, ASYMPTOTIC)
    remainders = stirling_series(q) - stirling_series(p + q)
    difference = remainders + (p - (q - 0.5) * xp.log1p(p / q)) - p * xp.log(p + q)
    found = GAMMALN(small) + xp.where(is_large, difference, GAMMALN(big) - GAMMALN(a + b))
    return xp.where(is_infinite, -math.inf, found)


def betaln(a: Operand, b: Operand, /) -> Tensor:
    """`gammaln(a) + gammaln(b) - gammaln(a + b)`, without its cancellation."""
    return in_wide_floats("betaln", _betaln, a, b)
