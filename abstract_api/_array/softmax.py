"""Softmax and its logarithm. A row of -inf alone, or with +inf or NaN in it, gives NaN."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from abstract_api._array import namespace as xp
from abstract_api._array.cumulative import axis_params, same_shape
from abstract_api._array.op import Op, define, promoting
from abstract_api._array.rules import next_axis, per_input, summed
from abstract_api._array.statistics import finite_peak
from abstract_api._array.tensor import Operand, Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.attributes import INT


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


def _parts(x: Tensor, axis: int) -> tuple[Tensor, Tensor, Tensor]:
    """`x` less its maximum, the exponential of that, and the sum of those."""
    shifted = x - finite_peak(x, axis)
    powers = xp.exp(shifted)
    total = _total(powers, axis)
    return shifted, powers, xp.where(total == math.inf, math.nan, total)


def _softmax(x: Tensor, *, axis: int) -> Tensor:
    _, powers, total = _parts(x, axis)
    return powers / total


def _log_softmax(x: Tensor, *, axis: int) -> Tensor:
    shifted, _, total = _parts(x, axis)
    return shifted - xp.log(total)


SOFTMAX_BACKWARD = _along_axis(
    "softmax_backward", "g y", lambda g, y, axis: y * (g - _total(g * y, axis))
)


def _softmax_derivative(g: Tensor, y: Tensor, x: Tensor, *, axis: int) -> Tensor:
    """The Jacobian is symmetric, so this serves both modes."""
    return SOFTMAX_BACKWARD(g, y, axis=axis)


SOFTMAX = _along_axis(
    "softmax", "x", _softmax, vjp=per_input(_softmax_derivative), jvp=summed(_softmax_derivative)
)


def softmax(x: Operand, /, axis: int = -1) -> Tensor:
    """`exp(x) / sum(exp(x))` along `axis`, without overflow on the way."""
    return SOFTMAX(x, axis=axis)


LOG_SOFTMAX_BACKWARD = _along_axis(
    "log_softmax_backward", "g y", lambda g, y, axis: g - xp.exp(y) * _total(g, axis)
)
LOG_SOFTMAX = _along_axis(
    "log_softmax",
    "x",
    _log_softmax,
    vjp=per_input(lambda g, y, x, axis: LOG_SOFTMAX_BACKWARD(g, y, axis=axis)),
    jvp=summed(lambda t, y, x, axis: t - _total(t * xp.exp(y), axis)),
)


def log_softmax(x: Operand, /, axis: int = -1) -> Tensor:
    """`x - logsumexp(x)` along `axis`."""
    return LOG_SOFTMAX(x, axis=axis)
