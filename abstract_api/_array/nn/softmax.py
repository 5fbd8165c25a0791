"""Softmax and its logarithm. A row of -inf alone, or with +inf or NaN in it, gives NaN."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from abstract_api._array import namespace as xp
from abstract_api._array.define.inference import axis_params, promoting, same_shape
from abstract_api._array.define.op import Op, define
from abstract_api._array.define.rules import next_axis, per_input, summed
from abstract_api._array.reduce.statistics import finite_peak
from abstract_api._array.tensor import Operand, Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.attributes import INT

_DOMINANT = 0.75
"""A probability that no two elements of a row can exceed, however they are rounded."""


def _along_axis(name: str, inputs: str, decomposition: Callable[..., Tensor], **record: Any) -> Op:
    return define(
        name,
        inputs,
        attrs={"axis": INT.optional(-1)},
        dtype=promoting(dt.REAL_FLOATING),
        normalize=axis_params,
        shape=lambda *specs, axis: same_shape(specs[0], specs[-1]),
        batch=next_axis,
        decomposition=decomposition,
        **record,
    )


def _total(x: Tensor, axis: int) -> Tensor:
    return xp.sum(x, axis=axis, keepdims=True)


def _parts(x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """`x` less its maximum, and the exponential of that."""
    shifted = x - finite_peak(x, axis)
    return shifted, xp.exp(shifted)


def _softmax(x: Tensor, *, axis: int) -> Tensor:
    powers = _parts(x, axis)[1]
    total = _total(powers, axis)
    return powers / xp.where(total == math.inf, math.nan, total)


def _log_softmax(x: Tensor, *, axis: int) -> Tensor:
    shifted, powers = _parts(x, axis)
    # The greatest power is 1. It is left out of the sum, where it would swamp the small ones.
    ones = xp.floor(powers)
    return shifted - xp.log1p(_total(powers - ones, axis) + (_total(ones, axis) - 1))


def _balanced(slopes: Tensor, dominant: Tensor, axis: int) -> Tensor:
    """Slopes must sum to 0. A dominant element's is lost to cancellation, so take it from that."""
    others = xp.where(dominant, 0, slopes)
    return xp.where(dominant, -_total(others, axis), others)


SOFTMAX_BACKWARD = _along_axis(
    "softmax_backward", "g y", lambda g, y, axis: y * (g - _total(g * y, axis))
)


def _softmax_derivative(g: Tensor, y: Tensor, x: Tensor, *, axis: int) -> Tensor:
    """The Jacobian is symmetric, so this serves both modes."""
    return _balanced(SOFTMAX_BACKWARD(g, y, axis=axis), y > _DOMINANT, axis)


SOFTMAX = _along_axis(
    "softmax",
    "x",
    _softmax,
    vjp=per_input(_softmax_derivative),
    jvp=summed(_softmax_derivative),
    wide_rules=True,
)


def softmax(x: Operand, /, axis: int = -1) -> Tensor:
    """`exp(x) / sum(exp(x))` along `axis`, without overflow on the way."""
    return SOFTMAX(x, axis=axis)


LOG_SOFTMAX_BACKWARD = _along_axis(
    "log_softmax_backward", "g y", lambda g, y, axis: g - xp.exp(y) * _total(g, axis)
)


def log_softmax_vjp(g: Tensor, y: Tensor, axis: int) -> Tensor:
    """The cotangent of the input, from that of the result `y`."""
    return _balanced(LOG_SOFTMAX_BACKWARD(g, y, axis=axis), y > math.log(_DOMINANT), axis)


def log_softmax_jvp(t: Tensor, y: Tensor, axis: int) -> Tensor:
    """The tangent of the result `y`, from that of the input."""
    # The result ignores this shift, after which the tangent of a dominant element does not cancel.
    t = t - _total(xp.where(y > math.log(_DOMINANT), t, 0), axis)
    return t - _total(t * xp.exp(y), axis)


LOG_SOFTMAX = _along_axis(
    "log_softmax",
    "x",
    _log_softmax,
    vjp=per_input(lambda g, y, x, axis: log_softmax_vjp(g, y, axis)),
    jvp=summed(lambda t, y, x, axis: log_softmax_jvp(t, y, axis)),
    wide_rules=True,
)


def log_softmax(x: Operand, /, axis: int = -1) -> Tensor:
    """`x - logsumexp(x)` along `axis`."""
    return LOG_SOFTMAX(x, axis=axis)
