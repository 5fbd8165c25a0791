"""Activation functions, softmax and its relatives, and the losses."""

from __future__ import annotations

from collections.abc import Callable

from abstract_api import nn
from abstract_api._array import namespace as xp
from abstract_api._array.conversion import widened
from abstract_api._array.define.arguments import checked_axis
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.dims import same
from abstract_api.interop._onnx.ops.table import Tensors, chosen, op, register

register("Relu", nn.relu)
register("Sigmoid", nn.sigmoid)
register("Softplus", nn.softplus)


@op
def LeakyRelu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return nn.leaky_relu(x, alpha)


@op
def PRelu(x: Tensor, slope: Tensor) -> Tensor:
    return xp.where(x < 0, x * slope, x)


@op
def Elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return nn.elu(x, alpha)


@op
def Celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    y = widened(x)
    y = xp.where(y > 0, y, alpha * xp.expm1(xp.clip(y, max=0) / alpha))
    return xp.astype(y, x.dtype, copy=False)


@op
def Selu(
    x: Tensor, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805
) -> Tensor:
    return gamma * nn.elu(x, alpha)


@op
def Gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return nn.gelu(x, chosen("approximate", approximate, {"none": False, "tanh": True}))


@op
def Swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return nn.silu(x) if alpha == 1 else x * nn.sigmoid(alpha * x)


@op
def SwiGLU(gate: Tensor, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return Swish(gate, alpha=alpha) * x


@op
def GeGLU(gate: Tensor, x: Tensor, *, approximate: str = "none") -> Tensor:
    return Gelu(gate, approximate=approximate) * x


@op
def HardSigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return xp.clip(alpha * x + beta, 0, 1)


@op
def HardSwish(x: Tensor) -> Tensor:
    return x * HardSigmoid(x, alpha=1 / 6)


@op
def Mish(x: Tensor) -> Tensor:
    return x * xp.tanh(nn.softplus(x))


@op
def Softsign(x: Tensor) -> Tensor:
    return x / (1 + xp.abs(x))


@op
def ThresholdedRelu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return xp.where(x > alpha, x, 0)


@op
def Shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    y = xp.where(x < -lambd, x + bias, xp.where(x > lambd, x - bias, 0))
    return xp.astype(y, x.dtype, copy=False)


def _along(f: Callable[[Tensor, int], Tensor], x: Tensor, axis: int | None, opset: int) -> Tensor:
    """`f` along an axis or, before opset 13, along that axis and all later ones together."""
    default = -1 if opset >= 13 else 1
    axis = checked_axis("softmax", default if axis is None else axis, x.ndim)
    if opset >= 13 or axis == x.ndim - 1:
        return f(x, axis)
    return xp.reshape(f(xp.flatten(x, axis), axis), x.shape)


@op
def Softmax(x: Tensor, *, axis: int | None = None, opset: int) -> Tensor:
    return _along(nn.softmax, x, axis, opset)


@op
def LogSoftmax(x: Tensor, *, axis: int | None = None, opset: int) -> Tensor:
    return _along(nn.log_softmax, x, axis, opset)


@op
def Hardmax(x: Tensor, *, axis: int | None = None, opset: int) -> Tensor:
    def first_greatest(x: Tensor, axis: int) -> Tensor:
        if same(x.shape[axis], 0):
            return x
        best = nn.one_hot(xp.argmax(x, axis=axis), x.shape[axis], dtype=x.dtype)
        return xp.moveaxis(best, -1, axis)

    return _along(first_greatest, x, axis, opset)


@op
def NegativeLogLikelihoodLoss(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Tensor:
    counted = (
        xp.ones_like(target, dtype=dt.bool) if ignore_index is None else target != ignore_index
    )
    labels = xp.where(counted, target, 0)
    weights = xp.astype(counted, x.dtype) * (1 if weight is None else weight[labels])
    picked = xp.take_along_axis(x, labels[:, None], axis=1)[:, 0]
    losses = xp.where(counted, -picked, 0) * weights
    if chosen("reduction", reduction, {"none": True, "sum": False, "mean": False}):
        return losses
    return xp.sum(losses) / xp.sum(weights) if reduction == "mean" else xp.sum(losses)


@op
def SoftmaxCrossEntropyLoss(
    scores: Tensor,
    labels: Tensor,
    weights: Tensor | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Tensors:
    logs = nn.log_softmax(scores, 1)
    loss = NegativeLogLikelihoodLoss(
        logs, labels, weights, ignore_index=ignore_index, reduction=reduction
    )
    return loss, logs
