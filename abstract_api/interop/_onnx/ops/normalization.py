"""Normalisations."""

from __future__ import annotations

from collections.abc import Callable

from abstract_api import linalg, nn
from abstract_api._array import namespace as xp
from abstract_api._array.conversion import widened
from abstract_api._array.define.arguments import checked_axis
from abstract_api._array.tensor import Tensor
from abstract_api._core.dims import same
from abstract_api.errors import UnsupportedError
from abstract_api.interop._onnx.element_types import dtype_of
from abstract_api.interop._onnx.ops.convolution import by_channel
from abstract_api.interop._onnx.ops.table import Ints, Tensors, op


def normalized(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, ndim: int, epsilon: float, centred: bool
) -> Tensor:
    """A layer norm or an RMS norm of the last `ndim` axes. The weight and the bias broadcast."""

    def fits(v: Tensor | None) -> bool:
        return v is None or (v.ndim == ndim and all(map(same, v.shape, x.shape[-ndim:])))

    if fits(weight) and fits(bias):
        if centred:
            return nn.layer_norm(x, weight, bias, eps=epsilon, ndim=ndim)
        return nn.rms_norm(x, weight, eps=epsilon, ndim=ndim)
    if fits(weight):
        return normalized(x, weight, None, ndim, epsilon, centred) + bias  # type: ignore[operator]
    y = normalized(x, None, None, ndim, epsilon, centred) * weight  # type: ignore[operator]
    return y if bias is None else y + bias


@op
def LayerNormalization(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    output_count: int,
) -> Tensors:
    axes = tuple(range(checked_axis("LayerNormalization", axis, x.ndim), x.ndim))
    y = normalized(x, weight, bias, len(axes), epsilon, centred=True)
    if output_count == 1:
        return (y,)
    mean, variance = (f(widened(x), axis=axes, keepdims=True) for f in (xp.mean, xp.var))
    return y, *(xp.astype(v, dtype_of(stash_type)) for v in (mean, xp.rsqrt(variance + epsilon)))


@op
def RMSNormalization(
    x: Tensor, weight: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    ndim = x.ndim - checked_axis("RMSNormalization", axis, x.ndim)
    y = normalized(x, weight, None, ndim, epsilon, centred=False)
    return xp.astype(y, weight.dtype, copy=False)


@op
def BatchNormalization(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
    opset: int,
    output_count: int,
) -> Tensors:
    if not spatial or (opset < 14 and output_count > 1):
        raise UnsupportedError(
            "before opset 14, BatchNormalization is imported only for inference, with spatial=1"
        )
    if not training_mode:
        scale = widened(weight) * xp.rsqrt(widened(variance) + epsilon)
        y = (widened(x) - by_channel(mean, x)) * by_channel(scale, x) + by_channel(bias, x)
        return (xp.astype(y, x.dtype, copy=False),)

    def updated(running: Tensor, statistic: Callable[..., Tensor]) -> Tensor:
        now = statistic(widened(x), axis=(0, *range(2, x.ndim)))
        return xp.astype(running * momentum + now * (1 - momentum), running.dtype, copy=False)

    y = xp.astype(nn.batch_norm(x, weight, bias, eps=epsilon), x.dtype, copy=False)
    return y, updated(mean, xp.mean), updated(variance, xp.var)


@op
def InstanceNormalization(
    x: Tensor, weight: Tensor, bias: Tensor, *, epsilon: float = 1e-5
) -> Tensor:
    return nn.group_norm(x, int(weight.shape[0]), weight, bias, epsilon)


@op
def GroupNormalization(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    opset: int,
) -> Tensor:
    if opset < 21:  # There is a weight for each group, and not yet for each channel.
        weight, bias = (xp.repeat(v, int(x.shape[1]) // int(v.shape[0])) for v in (weight, bias))
    return nn.group_norm(x, num_groups, weight, bias, epsilon)


@op
def MeanVarianceNormalization(
    x: Tensor, *, axes: Ints = (0, 2, 3), epsilon: float = 1e-9
) -> Tensor:
    wide, axis = widened(x), tuple(axes) or None
    spread = xp.std(wide, axis=axis, keepdims=True) + epsilon
    return xp.astype((wide - xp.mean(wide, axis=axis, keepdims=True)) / spread, x.dtype, copy=False)


@op
def LpNormalization(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    norms = linalg.vector_norm(widened(x), axis=axis, keepdims=True, ord=p)
    return xp.astype(x / xp.where(norms == 0, 1, norms), x.dtype, copy=False)


@op
def LRN(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    squares = xp.flatten(xp.square(widened(x))[..., None], 2)[:, None]
    squares = xp.pad(squares, [(0, 0), (0, 0), ((size - 1) // 2, size // 2), (0, 0)])
    means = xp.reshape(nn.avg_pool(squares, (size, 1), 1), x.shape)
    return xp.astype(x / (bias + alpha * means) ** beta, x.dtype, copy=False)
