"""Activation functions. Integers are taken as float32, except by `relu`."""

from __future__ import annotations

import math

from abstract_api._array import namespace as xp
from abstract_api._array.elementwise import unary
from abstract_api._array.op import apply1, check_dtype, tensor_of
from abstract_api._array.tensor import Operand, Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.promotion import floating_dtype
from abstract_api.errors import ArgumentError

RELU = unary(
    "relu",
    dt.REAL,
    lambda g, y, x: xp.where(y <= 0, 0, g),
    decomposition=lambda x: xp.maximum(x, 0),
)


def relu(x: Operand, /) -> Tensor:
    """`maximum(x, 0)`, with a gradient of 0 at 0."""
    return apply1(RELU, x)


def _sigmoid(x: Tensor) -> Tensor:
    small = xp.exp(-abs(x))
    return xp.where(x < 0, small, 1) / (1 + small)


SIGMOID = unary(
    "sigmoid", dt.REAL_FLOATING, lambda g, y, x: g * y * (1 - y), decomposition=_sigmoid
)


def sigmoid(x: Operand, /) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return apply1(SIGMOID, x)


def _floating(x: Operand) -> Tensor:
    x = tensor_of(x)
    return xp.astype(x, check_dtype(floating_dtype(x.dtype), dt.REAL_FLOATING), copy=False)


def _gated(x: Tensor, gate: Tensor) -> Tensor:
    """`x * gate`, which is 0 at minus infinity."""
    return xp.where(x == -math.inf, 0, x) * gate


def _gelu_tanh(x: Tensor) -> Tensor:
    # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel. The gate is flat beyond the clip.
    u = xp.clip(x, -30, 30)
    return _gated(x, sigmoid(u * (1 + 0.044715 * u * u) * math.sqrt(8 / math.pi)))


GELU = unary(
    "gelu", dt.REAL_FLOATING, decomposition=lambda x: _gated(x, xp.erfc(x * -math.sqrt(0.5)) / 2)
)
GELU_TANH = unary("gelu_tanh", dt.REAL_FLOATING, decomposition=_gelu_tanh)


def gelu(x: Operand, /, approximate: bool = False) -> Tensor:
    """`x` times the normal distribution function of `x`, or its `approximate` form with tanh."""
    if not isinstance(approximate, bool):
        raise ArgumentError(f"gelu: `approximate` must be True or False, not {approximate!r}")
    return apply1(GELU_TANH if approximate else GELU, x)


SILU = unary("silu", dt.REAL_FLOATING, decomposition=lambda x: _gated(x, sigmoid(x)))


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
