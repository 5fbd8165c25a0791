"""Activation functions. Integers are taken as float32, except by `relu`."""

from __future__ import annotations

import math
from collections.abc import Callable

from abstract_api._array import namespace as xp
from abstract_api._array.define.elementwise import elementwise, unary
from abstract_api._array.define.inference import check_dtype, promoting
from abstract_api._array.define.op import Op, apply1, apply2, tensor_of
from abstract_api._array.math.transcendental import bell
from abstract_api._array.tensor import Operand, Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.default_float import as_floating
from abstract_api.errors import ArgumentError

RELU_BACKWARD: Op = elementwise(
    "relu_backward",
    "g y",
    promoting(dt.REAL_FLOATING),
    lambda h, result, g, y: apply2(RELU_BACKWARD, h, y),
    None,
    decomposition=lambda g, y: xp.where(y <= 0, 0, g),
    wide_rules=False,
)
RELU = unary(
    "relu",
    dt.REAL,
    lambda g, y, x: apply2(RELU_BACKWARD, g, y),
    decomposition=lambda x: xp.maximum(x, 0),
    wide_rules=False,
)


def relu(x: Operand, /) -> Tensor:
    """`maximum(x, 0)`, with a gradient of 0 at 0."""
    return apply1(RELU, x)


def _sigmoid(x: Tensor) -> Tensor:
    small = xp.exp(-abs(x))
    # The maximum picks 1 or `small` without a branch for each element.
    return xp.maximum(small, xp.astype(x >= 0, x.dtype)) / (1 + small)


SIGMOID_BACKWARD = bell("sigmoid_backward", 1)
SIGMOID = unary(
    "sigmoid",
    dt.REAL_FLOATING,
    lambda g, y, x: apply2(SIGMOID_BACKWARD, g, x),
    decomposition=_sigmoid,
)


def sigmoid(x: Operand, /) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return apply1(SIGMOID, x)


def _floating(x: Operand) -> Tensor:
    x = tensor_of(x)
    return xp.astype(x, check_dtype(as_floating(x.dtype), dt.REAL_FLOATING), copy=False)


def _gated(
    name: str, reach: float, forward: Callable[[Tensor], Tensor], slope: Callable[[Tensor], Tensor]
) -> Op:
    """Define an op that is `x` times a gate, which further than `reach` from 0 is just 0 or 1.

    Stopping at the reach keeps an infinity from meeting a zero.
    """
    backward = elementwise(
        f"{name}_backward",
        "g x",
        promoting(dt.REAL_FLOATING),
        decomposition=lambda g, x: g * slope(xp.minimum(xp.maximum(x, -reach), reach)),
    )
    return unary(
        name,
        dt.REAL_FLOATING,
        lambda g, y, x: backward(g, x),
        decomposition=lambda x: forward(xp.maximum(x, -reach)),
    )


def _normal_distribution(x: Tensor) -> Tensor:
    return xp.erfc(x * -math.sqrt(0.5)) * 0.5


GELU = _gated(
    "gelu",
    40,
    lambda x: x * _normal_distribution(x),
    lambda x: _normal_distribution(x) + x * xp.exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi)),
)

# (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel. These are the coefficients of 2u.
_LINEAR = math.sqrt(8 / math.pi)
_CUBIC = 0.044715 * _LINEAR


def _gelu_tanh_slope(x: Tensor) -> Tensor:
    square = x * x
    u = x * (square * _CUBIC + _LINEAR)
    return sigmoid(u) + SIGMOID_BACKWARD(x * (square * (3 * _CUBIC) + _LINEAR), u)


GELU_TANH = _gated(
    "gelu_tanh", 30, lambda x: x / (1 + xp.exp(x * (x * x * -_CUBIC - _LINEAR))), _gelu_tanh_slope
)


def gelu(x: Operand, /, approximate: bool = False) -> Tensor:
    """`x` times the normal distribution function of `x`, or its `approximate` form with tanh."""
    if not isinstance(approximate, bool):
        raise ArgumentError(f"gelu: `approximate` must be True or False, not {approximate!r}")
    return apply1(GELU_TANH if approximate else GELU, x)


SILU = _gated(
    "silu", 1000, lambda x: x / (1 + xp.exp(-x)), lambda x: sigmoid(x) + SIGMOID_BACKWARD(x, x)
)


def silu(x: Operand, /) -> Tensor:
    """`x * sigmoid(x)`."""
    return apply1(SILU, x)


def leaky_relu(x: Operand, /, slope: float = 0.01) -> Tensor:
    """`x` where it is positive, and `slope * x` elsewhere."""
    x = _floating(x)
    return xp.where(x > 0, x, x * slope)


def elu(x: Operand, /, alpha: float = 1.0) -> Tensor:
    """`x` where it is positive, and `alpha * expm1(x)` elsewhere."""
    x = _floating(x)
    return xp.where(x > 0, x, xp.expm1(xp.where(x > 0, 0, x)) * alpha)


def softplus(x: Operand, /) -> Tensor:
    """`log(1 + exp(x))`, without overflow on the way."""
    return xp.logaddexp(_floating(x), 0)


def log_sigmoid(x: Operand, /) -> Tensor:
    """`log(sigmoid(x))`, without underflow on the way."""
    return -softplus(-_floating(x))
