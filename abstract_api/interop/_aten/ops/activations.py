"""Activations, dropout and losses."""

from __future__ import annotations

import math
from typing import Any

from abstract_api import nn, random
from abstract_api._array import namespace as xp
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.dtypes import DType
from abstract_api._transforms.control.custom_jvp import custom_jvp
from abstract_api.interop._aten.ops.elementwise import scaled
from abstract_api.interop._aten.ops.operands import axes_of, cast, floating, scalar_as_vector
from abstract_api.interop._aten.ops.table import NextKey, aten

aten("silu")(nn.silu)
aten("log_sigmoid")(nn.log_sigmoid)
aten("leaky_relu")(nn.leaky_relu)


@aten("relu")
def relu(x: Tensor) -> Tensor:
    return nn.relu(x) if x.dtype in dt.FLOATING else xp.maximum(x, 0)


@aten("sigmoid")
def sigmoid(x: Tensor) -> Tensor:
    return nn.sigmoid(x if x.dtype in dt.FLOATING else floating(x))


@aten("gelu")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return nn.gelu(x, approximate == "tanh")


@aten("elu")
def elu(x: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    if input_scale == 1:
        return scaled(nn.elu(x, alpha), scale)  # type: ignore[no-any-return]
    return scale * xp.where(x > 0, x, alpha * xp.expm1(input_scale * xp.minimum(x, 0)))


@aten("celu")
def celu(x: Tensor, alpha: float) -> Tensor:
    return elu(x, alpha, 1, 1 / alpha)


@aten("softplus")
def softplus(x: Tensor, beta: float, threshold: float) -> Tensor:
    y = scaled(x, beta)
    return xp.where(y > threshold, x, scaled(nn.softplus(y), 1 / beta))


@aten("hardtanh")
def hardtanh(x: Tensor, low: Any, high: Any) -> Tensor:
    # At a limit its gradient is 0, and that of `clip` is not.
    low, high = cast(low, x.dtype), cast(high, x.dtype)
    return xp.where(x <= low, low, xp.where(x >= high, high, x))


@aten("hardsigmoid")
def hardsigmoid(x: Tensor) -> Tensor:
    return hardtanh(floating(x) + 3, 0, 6) / 6


@aten("hardswish")
def hardswish(x: Tensor) -> Tensor:
    return x * hardsigmoid(x)


@aten("softmax.int")
@scalar_as_vector
def softmax(x: Tensor, dim: int, dtype: DType | None) -> Tensor:
    return nn.softmax(cast(x, dtype), dim)


@aten("log_softmax.int")
@scalar_as_vector
def log_softmax(x: Tensor, dim: int, dtype: DType | None) -> Tensor:
    return nn.log_softmax(cast(x, dtype), dim)


@aten("_softmax")
def widening_softmax(x: Tensor, dim: int, half_to_float: bool) -> Any:
    return softmax(floating(x) if half_to_float else x, dim, None)


@aten("_safe_softmax")
def safe_softmax(x: Tensor, dim: int, dtype: DType | None) -> Tensor:
    is_hidden = xp.all(x == -math.inf, axis=axes_of(x, dim), keepdims=True)
    return xp.where(is_hidden, 0, softmax(xp.where(is_hidden, 0, x), dim, dtype))


@aten("_log_softmax")
def widening_log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Any:
    return log_softmax(floating(x) if half_to_float else x, dim, None)


@aten("native_dropout", random=True)
def native_dropout(
    x: Tensor, rate: float, train: bool | None, *, next_key: NextKey
) -> tuple[Tensor, Tensor]:
    if train is False or rate == 0:
        return x, xp.ones(x.shape, dtype=dt.bool)
    kept = random.bernoulli(next_key(), 1 - rate, x.shape)
    return xp.where(kept, x * (1 / (1 - rate) if rate < 1 else 0), 0), kept


@aten("rrelu_with_noise_functional", random=True)
def rrelu(
    x: Tensor, noise: Tensor, low: float, high: float, train: bool, _: None, *, next_key: NextKey
) -> tuple[Tensor, Tensor]:
    if not train:
        return nn.leaky_relu(x, (low + high) / 2), noise
    slopes = xp.where(x <= 0, random.uniform(next_key(), x.shape, x.dtype, low, high), 1)
    return x * slopes, slopes


def _bounded_logs(p: Tensor) -> tuple[Tensor, Tensor]:
    """The logarithms of `p` and of `1 - p`, which torch keeps from going below -100."""
    yes = xp.where(p == 0, -100, xp.log(xp.where(p == 0, 1, p)))
    no = xp.where(p == 1, -100, xp.log1p(-xp.where(p == 1, 0, p)))
    return xp.maximum(yes, -100), no


@custom_jvp
def _binary_loss(p: Tensor, target: Tensor) -> Tensor:
    yes, no = _bounded_logs(p)
    return (target - 1) * no - target * yes


@_binary_loss.defjvp
def _binary_loss_jvp(primals: Any, tangents: Any) -> tuple[Tensor, Tensor]:
    """The slope is finite where a sigmoid has saturated to 0 or 1, as it is in torch."""
    (p, target), (yes, no) = primals, _bounded_logs(primals[0])
    slope = (p - target) / xp.maximum(p * (1 - p), 1e-12)
    return _binary_loss(p, target), slope * tangents[0] + (no - yes) * tangents[1]


@aten("binary_cross_entropy")
def binary_cross_entropy(
    p: Tensor, target: Tensor, weight: Tensor | None, reduction: int
) -> Tensor:
    loss = _binary_loss(floating(p), floating(target))
    loss = loss if weight is None else loss * weight
    return loss if reduction == 0 else xp.mean(loss) if reduction == 1 else xp.sum(loss)


@aten("cross_entropy_loss")
def cross_entropy(
    logits: Tensor,
    labels: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
    label_smoothing: float,
) -> Tensor:
    are_classes = labels.dtype not in dt.FLOATING
    if are_classes and logits.ndim == 1:
        labels = xp.reshape(labels, ())
    loss = nn.cross_entropy(
        logits,
        labels,
        axis=min(1, logits.ndim - 1),
        weight=weight,
        label_smoothing=label_smoothing,
        ignore_index=ignore_index if are_classes else None,
        reduction=("none", "mean", "sum")[reduction],
    )
    if are_classes and reduction == 1:  # Our mean of no labels is 0.
        return xp.where(xp.any(labels != ignore_index), loss, math.nan)
    return loss
