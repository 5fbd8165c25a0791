"""The activation functions for a GPU, each in one launch, and with all their digits in the tails.

Beyond 1000 either way each is flat or a straight line, and an infinite input would give NaN.
"""

from __future__ import annotations

import math

from torch import Tensor

from abstract_torch._kernels.pointwise import Pointwise

_LINEAR = math.sqrt(8 / math.pi)
_CUBIC = 0.044715 * _LINEAR


def _normal_cdf(x: Tensor) -> Tensor:
    return (x * -math.sqrt(0.5)).erfc() * 0.5


def _logit(x: Tensor) -> Tensor:
    return x * (_LINEAR + _CUBIC * x * x)


def _sigmoid_slope(x: Tensor) -> Tensor:
    lower = (-x.abs()).sigmoid()
    return lower * (1 - lower)


@Pointwise
def gelu(x: Tensor) -> Tensor:
    return x.clamp(-1000, math.inf) * _normal_cdf(x)


@Pointwise
def gelu_tanh(x: Tensor) -> Tensor:
    return x.clamp(-1000, math.inf) * _logit(x).sigmoid()


@Pointwise
def silu(x: Tensor) -> Tensor:
    return x.clamp(-1000, math.inf) * x.sigmoid()


@Pointwise
def gelu_backward(g: Tensor, x: Tensor) -> Tensor:
    x = x.clamp(-1000, 1000)
    return g * (_normal_cdf(x) + x * (x * x * -0.5).exp() * (_LINEAR / 4))


@Pointwise
def gelu_tanh_backward(g: Tensor, x: Tensor) -> Tensor:
    x = x.clamp(-1000, 1000)
    logit = _logit(x)
    return g * (logit.sigmoid() + x * (_LINEAR + 3 * _CUBIC * x * x) * _sigmoid_slope(logit))


@Pointwise
def silu_backward(g: Tensor, x: Tensor) -> Tensor:
    x = x.clamp(-1000, 1000)
    return g * (x.sigmoid() + x * _sigmoid_slope(x))


@Pointwise
def sigmoid_backward(g: Tensor, x: Tensor) -> Tensor:
    return g * _sigmoid_slope(x)


@Pointwise
def tanh_backward(g: Tensor, x: Tensor) -> Tensor:
    return g * (4 * _sigmoid_slope(2 * x))
