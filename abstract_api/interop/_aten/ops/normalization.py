"""Layer, RMS, group and batch norms."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from abstract_api import nn
from abstract_api._array import namespace as xp
from abstract_api._array.conversion import widened
from abstract_api._array.tensor import Tensor
from abstract_api.interop._aten.ops.table import aten

_Optional = Tensor | None


def _statistics(x: Tensor, axes: Any, eps: float, keepdims: bool) -> tuple[Tensor, Tensor]:
    """The mean, and the reciprocal of the standard deviation."""
    x = widened(x)
    variance = xp.var(x, axis=axes, keepdims=keepdims)
    return xp.mean(x, axis=axes, keepdims=keepdims), xp.rsqrt(variance + eps)


def _input_gradient(g: Tensor, normal: Tensor, rstd: Tensor, axes: Any) -> Tensor:
    """The gradient of `normal = (x - mean) * rstd`, where both statistics are over `axes`."""
    mean, slope = (xp.mean(y, axis=axes, keepdims=True) for y in (g, g * normal))
    return (g - mean - normal * slope) * rstd


@aten("layer_norm")
def layer_norm(
    x: Tensor, shape: Sequence[int], weight: _Optional, bias: _Optional, eps: float, *_: bool
) -> Tensor:
    return nn.layer_norm(x, weight, bias, eps=eps, ndim=len(shape))


@aten("native_layer_norm")
def native_layer_norm(
    x: Tensor, shape: Sequence[int], weight: _Optional, bias: _Optional, eps: float
) -> tuple[Tensor, ...]:
    axes = tuple(range(-len(shape), 0))
    statistics = _statistics(xp.stop_gradient(x), axes, eps, True)  # As in torch, for this norm.
    return layer_norm(x, shape, weight, bias, eps), *statistics


@aten("native_layer_norm_backward")
def layer_norm_backward(
    g: Tensor, x: Tensor, shape: Any, mean: Tensor, rstd: Tensor, weight: _Optional, *_: Any
) -> tuple[Tensor, ...]:
    outer, inner = tuple(range(x.ndim - len(shape))), tuple(range(-len(shape), 0))
    normal = (x - mean) * rstd
    dx = _input_gradient(g if weight is None else g * weight, normal, rstd, inner)
    return dx, xp.sum(g * normal, axis=outer), xp.sum(g, axis=outer)


@aten("rms_norm")
def rms_norm(x: Tensor, shape: Sequence[int], weight: _Optional, eps: float | None) -> Tensor:
    eps = xp.finfo(widened(x).dtype).eps if eps is None else eps
    return nn.rms_norm(x, weight, eps=eps, ndim=len(shape))


@aten("group_norm")
def group_norm(
    x: Tensor, groups: int, weight: _Optional, bias: _Optional, eps: float, *_: bool
) -> Tensor:
    return nn.group_norm(x, groups, weight, bias, eps)


@aten("native_group_norm")
def native_group_norm(
    x: Tensor,
    weight: _Optional,
    bias: _Optional,
    batch: int,
    channels: int,
    area: int,
    groups: int,
    eps: float,
) -> tuple[Tensor, ...]:
    grouped = xp.reshape(x, (batch, groups, channels // groups * area))
    return group_norm(x, groups, weight, bias, eps), *_statistics(grouped, 2, eps, False)


@aten("native_group_norm_backward")
def group_norm_backward(
    g: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, weight: _Optional, *sizes: Any
) -> tuple[Tensor, ...]:
    batch, channels, area, groups, _ = sizes
    shape = batch, groups, channels // groups, area
    g, rstd = xp.reshape(g, shape), rstd[..., None, None]
    normal = (xp.reshape(x, shape) - mean[..., None, None]) * rstd
    weighted = g if weight is None else g * xp.reshape(weight, (*shape[1:3], 1))
    dx = xp.reshape(_input_gradient(weighted, normal, rstd, (2, 3)), x.shape)
    return dx, *(xp.reshape(xp.sum(y, axis=(0, 3)), (channels,)) for y in (g * normal, g))


@aten("_native_batch_norm_legit_no_training")
def stored_batch_norm(
    x: Tensor,
    weight: _Optional,
    bias: _Optional,
    mean: Tensor,
    variance: Tensor,
    momentum: float,
    eps: float,
) -> tuple[Tensor, ...]:
    scale = xp.rsqrt(widened(variance) + eps)
    scale = scale if weight is None else scale * weight
    shift = -mean * scale if bias is None else bias - mean * scale
    shape = -1, *[1] * (x.ndim - 2)
    unsaved = xp.zeros(0, dtype=x.dtype)
    return x * xp.reshape(scale, shape) + xp.reshape(shift, shape), unsaved, unsaved


@aten("_native_batch_norm_legit.no_stats")
def batch_norm(
    x: Tensor, weight: _Optional, bias: _Optional, training: bool, momentum: float, eps: float
) -> tuple[Tensor, ...]:
    axes = 0, *range(2, x.ndim)
    return nn.batch_norm(x, weight, bias, eps=eps), *_statistics(x, axes, eps, False)


@aten("_native_batch_norm_legit_functional")
def tracking_batch_norm(
    x: Tensor,
    weight: _Optional,
    bias: _Optional,
    mean: Tensor,
    variance: Tensor,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, ...]:
    """Its last two results are the running statistics after the call."""
    if not training:
        return *stored_batch_norm(x, weight, bias, mean, variance, momentum, eps), mean, variance
    seen, axes = xp.stop_gradient(widened(x)), (0, *range(2, x.ndim))
    return (
        *batch_norm(x, weight, bias, training, momentum, eps),
        (1 - momentum) * mean + momentum * xp.mean(seen, axis=axes),
        (1 - momentum) * variance + momentum * xp.var(seen, axis=axes, correction=1),
    )


@aten("_native_batch_norm_legit")
def updating_batch_norm(x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    *results, mean, variance = tracking_batch_norm(x, *arguments)
    if arguments[4]:
        arguments[2][...], arguments[3][...] = mean, variance
    return tuple(results)
