"""Inverting the normal distribution, to the precision of the dtype: float32 or float64."""

from __future__ import annotations

import math

from abstract_api._array import namespace as xp
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt

# Beyond this, erf is too near 1 to tell quantiles apart, and `tail_quantile` takes over.
TAIL = 2.0


def inverse_erf(y: Tensor) -> Tensor:
    """The x for which `erf(x) == y`, where -1 < y < 1."""
    # Winitzki's closed form is within 0.2%, and each step of Halley's method cubes the error.
    fixed = xp.stop_gradient(y)
    w = -xp.log1p(-fixed * fixed) / 0.147
    t = 2 / (math.pi * 0.147) - w * (0.147 / 2)
    side = xp.copysign(1.0, fixed)
    size, x = y * side, xp.sqrt(w / (xp.sqrt(t * t + w) + t))
    for _ in range(3 if y.dtype is dt.float64 else 2):
        excess = xp.where(size < 0.5, xp.erf(x) - size, (1 - size) - xp.erfc(x))
        x = x - excess / (2 / math.sqrt(math.pi) * xp.exp(-x * x) + x * excess)
    return x * side


def central_quantile(u: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
    """The quantile `u` of the normal distribution between bounds that reach within `TAIL` of 0."""
    a, b = xp.erf(lower / math.sqrt(2)), xp.erf(upper / math.sqrt(2))
    limit = 1 - float(xp.finfo(u.dtype).eps) / 2
    return math.sqrt(2) * inverse_erf(xp.clip(u * (b - a) + a, -limit, limit))


def tail_quantile(u: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
    """Likewise where `lower >= TAIL`, however far out, as it works on logs of probabilities."""
    at_lower = _mills_ratio(lower)

    def decay(distance: Tensor) -> tuple[Tensor, Tensor]:
        """-log P(X > lower + distance | X > lower), and the reciprocal of its slope."""
        ratio = _mills_ratio(lower + distance)
        return distance * (lower + distance / 2) - xp.log(ratio / at_lower), ratio

    # No mass is left after 40 times the ratio, and infinity would spoil the gradient.
    width = xp.minimum(upper - lower, 40 * at_lower)
    target = -xp.log1p(u * xp.expm1(-decay(width)[0]))
    distance = target * at_lower
    for _ in range(7 if u.dtype is dt.float64 else 5):
        found, ratio = decay(distance)
        distance = distance - (found - target) * ratio
    return lower + distance


def _mills_ratio(x: Tensor) -> Tensor:
    """P(X > x) over the density at x."""
    near, far = xp.minimum(x, 8.0), xp.maximum(x, 8.0)
    direct = xp.erfc(near / math.sqrt(2)) * xp.exp(near * near / 2) * math.sqrt(math.pi / 2)
    fraction = far
    for depth in range(16 if x.dtype is dt.float64 else 6, 0, -1):
        fraction = far + depth / fraction
    return xp.where(x < 8, direct, 1 / fraction)
