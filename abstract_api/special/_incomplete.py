"""The regularised incomplete gamma and beta functions.

Their series and continued fractions are summed from the far end, to a depth that follows from the
parameters. A test of convergence would stop too soon for the derivatives by those parameters,
which come from running the same loop in forward mode.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from abstract_api._array import namespace as xp
from abstract_api._array.define.elementwise import elementwise
from abstract_api._array.define.inference import promoting
from abstract_api._array.define.op import Op
from abstract_api._array.define.rules import or_zeros
from abstract_api._array.reduce.statistics import finite_peak
from abstract_api._array.tensor import Operand, Tensor
from abstract_api._core import dtypes as dt
from abstract_api._transforms.autodiff.forward import flat_jvp
from abstract_api._transforms.autodiff.maybe_zero import plain
from abstract_api._transforms.control.while_loop import while_loop
from abstract_api.errors import TracingError
from abstract_api.special._gamma import GAMMALN, gammaln_1p
from abstract_api.special._series import by_precision, polynomial
from abstract_api.special._stirling import ASYMPTOTIC, deviance, stirling_remainder, stirling_series

_UNIFORM = 1e5
"""From this `a` on, gammainc is Temme's expansion around the normal distribution."""
_TEMME = (
    (-1 / 3, 1 / 12, -2 / 135, 1 / 864, 1 / 2835, -139 / 777600, 1 / 25515, -571 / 261273600),
    (-1 / 540, -1 / 288, 1 / 378, -77 / 77760, 1 / 4860),
    (25 / 6048, -139 / 51840),
)
_LARGEST_BETA = 1e15


def _from_far_end(depth: Tensor, step: Callable[[Tensor, Any], Any], last: Any) -> Any:
    """`value = step(k, value)` for `k` from the greatest `depth` down to 1."""
    count = xp.astype(finite_peak(xp.flatten(xp.stop_gradient(depth)), 0)[0], dt.int64)

    def turn(state: tuple[Tensor, Any]) -> tuple[Tensor, Any]:
        return state[0] - 1, step(xp.astype(state[0], depth.dtype), state[1])

    try:
        turns = int(count)  # One read, where a condition would wait for the device at every turn.
    except TracingError:
        return while_loop(lambda state: state[0] > 0, turn, (count, last))[1]
    return functools.reduce(lambda state, _: turn(state), range(turns), (count, last))[1]


def _by_parameter(f: Callable[..., Tensor], position: int) -> Callable[..., Tensor]:
    """The derivative rule that differentiates the decomposition `f`."""

    def derivative(g: Tensor, y: Tensor, *inputs: Tensor) -> Tensor:
        tangents = [xp.ones_like(x) if i == position else None for i, x in enumerate(inputs)]
        slope = plain(flat_jvp(lambda *xs: [f(*xs)], inputs, tangents, g.device)[1])[0]
        return g * or_zeros(slope, y)

    return derivative


def _log_gamma_factor(a: Tensor, x: Tensor) -> Tensor:
    """`log(x ** a * exp(-x) / gamma(a))`."""
    is_small = a < ASYMPTOTIC
    large = xp.where(is_small, ASYMPTOTIC, a)
    saddle = xp.log(large / math.tau) / 2 - deviance(large, x, x - large) - stirling_series(large)
    return xp.where(is_small, a * xp.log(x) - x - GAMMALN(a), saddle)


def _by_normal(a: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """The lower and the upper function for a large `a`."""
    u = xp.clip((x - a) / a, -0.15, 0.15)  # Further out, they are 0 and 1.
    eta = u * xp.sqrt(polynomial(-u, [2 / (n + 2) for n in range(by_precision(a, 10, 20))]))
    c0, c1, c2 = (polynomial(eta, coefficients) for coefficients in _TEMME)
    z = eta * xp.sqrt(a / 2)
    rest = xp.exp(-z * z) / xp.sqrt(math.tau * a) * (c0 + (c1 + c2 / a) / a)
    return xp.erfc(-z) / 2 - rest, xp.erfc(z) / 2 + rest


def _by_recurrence(a: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """The lower and the upper function. The one that can be tiny is computed, not subtracted."""
    is_left = x < a + 1
    left, right = xp.where(is_left, x, 0), xp.where(is_left, a + 1, x)

    def step(k: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        return 1 + state[0] * left / (a + k), k * (k - a) / (right - a + (2 * k + 1) - state[1])

    depth = by_precision(a, 30, 110) + by_precision(a, 6, 9) * xp.sqrt(a)
    series, fraction = _from_far_end(depth, step, (xp.ones_like(left), xp.zeros_like(left)))
    factor = xp.exp(_log_gamma_factor(a, x))
    is_tiny = is_left & (a < 1)
    p, z = xp.where(is_tiny, a, 0.5), xp.where(is_tiny, x, 1)
    power = p * xp.log(z) - gammaln_1p(p)
    lower = xp.where(is_tiny, xp.exp(power - z), factor / a) * series
    upper = factor / (right - a + 1 - fraction)
    # For a tiny `a` the lower function is nearly 1 even on the left.
    terms = range(by_precision(a, 14, 24), 0, -1)
    alternating = functools.reduce(
        lambda total, n: (total + 1 / (p + n)) * z / -n, terms, xp.zeros_like(z)
    )
    near_zero = -xp.expm1(power) - xp.exp(power) * p * alternating
    return xp.where(is_left, lower, 1 - upper), xp.where(
        is_tiny, near_zero, xp.where(is_left, 1 - lower, upper)
    )


def _incomplete_gamma(a: Tensor, x: Tensor, *, upper: bool) -> Tensor:
    is_inside = (a > 0) & (a < math.inf) & (x > 0) & (x < math.inf)
    is_large, is_moderate = is_inside & (a >= _UNIFORM), is_inside & (a < _UNIFORM)
    large = _by_normal(xp.where(is_large, a, _UNIFORM), xp.where(is_large, x, _UNIFORM))
    moderate = _by_recurrence(xp.where(is_moderate, a, 1), xp.where(is_moderate, x, 1))
    limit = xp.astype(x < a if upper else x > a, a.dtype)
    limit = xp.where((a >= 0) & (x >= 0) & (a != x), limit, math.nan)
    return xp.where(is_large, large[upper], xp.where(is_moderate, moderate[upper], limit))


def gamma_density(a: Tensor, x: Tensor) -> Tensor:
    """The derivative of `gammainc` by `x`."""
    is_edge = (x == 0) | (x == math.inf)
    z = xp.where(is_edge, 1, x)
    at_edge = xp.where((x == 0) & (a < 1), math.inf, xp.astype((x == 0) & (a == 1), x.dtype))
    return xp.where(is_edge, at_edge, xp.exp(_log_gamma_factor(a, z) - xp.log(z)))


def _gamma_op(name: str, upper: bool) -> Op:
    f = functools.partial(_incomplete_gamma, upper=upper)
    return elementwise(
        name,
        "a x",
        promoting(dt.REAL_FLOATING),
        _by_parameter(f, 0),
        lambda g, y, a, x: (-g if upper else g) * gamma_density(a, x),
        decomposition=f,
    )


GAMMAINC, GAMMAINCC = _gamma_op("gammainc", False), _gamma_op("gammaincc", True)


def gammainc(a: Operand, x: Operand, /) -> Tensor:
    """The probability that a gamma variable of shape `a` is below `x`."""
    return GAMMAINC(a, x)


def gammaincc(a: Operand, x: Operand, /) -> Tensor:
    """`1 - gammainc(a, x)`, with all its digits where it is small."""
    return GAMMAINCC(a, x)


def _shortfall(a: Tensor, b: Tensor, x: Tensor) -> Tensor:
    return a * (1 - x) - b * x


def _log_beta_factor(a: Tensor, b: Tensor, x: Tensor) -> Tensor:
    """`log(x ** a * (1 - x) ** b / beta(a, b))`."""
    total, shortfall = a + b, _shortfall(a, b, x)
    of_a, of_b, of_total = (stirling_remainder(p, GAMMALN) for p in (a, b, total))
    deviances = deviance(a, total * x, -shortfall) + deviance(b, total * (1 - x), shortfall)
    return (xp.log(a / total) + xp.log(b / math.tau)) / 2 + (of_total - of_a - of_b) - deviances


def _betainc(a: Tensor, b: Tensor, x: Tensor) -> Tensor:
    """By the continued fraction of DiDonato and Morris, on the side where it converges."""
    is_valid = (a > 0) & (b > 0) & (x >= 0) & (x <= 1) & (xp.minimum(a, b) <= _LARGEST_BETA)
    is_inside, edge = is_valid & (x > 0) & (x < 1), xp.astype(x == 1, x.dtype)
    a, b, x = (xp.where(is_inside, value, 0.5) for value in (a, b, x))
    factor, shortfall = xp.exp(_log_beta_factor(a, b, x)), _shortfall(a, b, x)
    swaps = shortfall < 2 * x - 1
    p, q, z = xp.where(swaps, b, a), xp.where(swaps, a, b), xp.where(swaps, 1 - x, x)
    shortfall = xp.where(swaps, -shortfall, shortfall)

    def step(m: Tensor, tail: Tensor) -> Tensor:
        below = p + (2 * m - 1)
        shared = m * (q - m) * z / below
        top = (p + (m - 1)) / below * ((p + q + (m - 1)) * z) * shared
        return top / (m + shared + (p + m) / (below + 2) * (shortfall + 1 + m * (2 - z)) + tail)

    depth = by_precision(x, 30, 110) + by_precision(x, 5, 8) * xp.minimum(p, q) ** (1 / 3)
    found = factor / (p / (p + 1) * (shortfall + 1) + _from_far_end(depth, step, xp.zeros_like(z)))
    found = xp.where(swaps, 1 - found, found)
    # Rounding may have taken it outside [0, 1].
    found = found - xp.stop_gradient(found - xp.clip(found, 0, 1))
    return xp.where(is_inside, found, xp.where(is_valid, edge, math.nan))


def _betainc_by_x(g: Tensor, y: Tensor, a: Tensor, b: Tensor, x: Tensor) -> Tensor:
    is_edge = (x == 0) | (x == 1)
    z, near, far = xp.where(is_edge, 0.5, x), xp.where(x == 0, a, b), xp.where(x == 0, b, a)
    at_edge = xp.where(near < 1, math.inf, xp.where(near == 1, far, 0))
    return g * xp.where(
        is_edge, at_edge, xp.exp(_log_beta_factor(a, b, z) - xp.log(z) - xp.log1p(-z))
    )


BETAINC = elementwise(
    "betainc",
    "a b x",
    promoting(dt.REAL_FLOATING),
    _by_parameter(_betainc, 0),
    _by_parameter(_betainc, 1),
    _betainc_by_x,
    decomposition=_betainc,
)


def betainc(a: Operand, b: Operand, x: Operand, /) -> Tensor:
    """The probability that a beta variable is below `x`. It is NaN if `a` and `b` exceed 1e15."""
    return BETAINC(a, b, x)
