"""torch's fused kernels for the norms, which lose a large offset and overflow on large values."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from abstract_api.backend import LONGEST_PLAIN_SUM, Kernel, Signature, dtypes as dt
from abstract_torch._device import TorchDevice
from abstract_torch._kernels.nn.norm_conditioning import RANGE, guarded, on_gpu
from abstract_torch._kernels.nn.registration import Pair, paired, recorded, recorded_vjp

aten = torch.ops.aten

_MAX_OFFSET = 8
"""In standard deviations. A mean that is further from 0 loses more than a few bits."""
# The kernels for the CPU add sequentially: across rows plainly, and along one in a vector's lanes.
_MAX_ROWS = 4 * LONGEST_PLAIN_SUM
_LONGEST_ROW = 64 * LONGEST_PLAIN_SUM


def _is_ordinary(mean: Tensor | None, factor: Tensor) -> bool:
    """Whether these means and reciprocal deviations are of values that the kernels get right."""
    factors = factor.numpy()
    return bool(
        factors.min() > 2.0**-RANGE
        and (mean is None or (abs(mean.numpy()) <= _MAX_OFFSET / factors).all())
    )


def _pair(forward: Kernel, backward: Kernel, *, checked: bool) -> Pair:
    """`forward` gives the result and then the statistics, which `backward` takes first."""

    def saving(*arrays: Tensor) -> Any:
        y, *statistics = forward(*arrays)
        return (y, statistics) if not checked or _is_ordinary(*statistics) else None

    return Pair(lambda *arrays: (saving(*arrays) or [None])[0], saving, backward)


def _has_ordinary_eps(signature: Signature) -> bool:
    """Whether it outweighs the squares that underflow, and not those that were scaled down."""
    return bool(2.0 ** (-2 * RANGE) <= signature.params["eps"] <= 1)


@paired("layer_norm")
def _layer_norm(signature: Signature, context: TorchDevice) -> Pair | None:
    shape, eps = signature.inputs[0].shape, signature.params["eps"]
    if not _has_ordinary_eps(signature) or (context.on_host and shape[-1] > _LONGEST_ROW):
        return None
    has_many_rows = context.on_host and math.prod(shape[:-1]) > _MAX_ROWS
    kernel, wanted = aten.native_layer_norm_backward.default, (True, not has_many_rows, False)

    def forward(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
        return torch.native_layer_norm(x, weight.shape, weight, bias, eps)

    def backward(statistics: Any, g: Tensor, x: Tensor, weight: Tensor) -> Any:
        by_x, by_weight, _ = kernel(g, x, weight.shape, *statistics, weight, None, wanted)
        if has_many_rows:
            mean, factor = statistics
            by_weight = (x - mean).mul_(factor).mul_(g).sum_to_size(weight.shape)
        return by_x, by_weight

    return guarded(_pair(forward, backward, checked=context.on_host), (-1,), signature, context)


@paired("batch_norm")
def _batch_norm(signature: Signature, context: TorchDevice) -> Pair | None:
    shape, eps = signature.inputs[0].shape, signature.params["eps"]
    if not _has_ordinary_eps(signature) or signature.dtype in dt.HALF:
        return None
    # The kernel for the CPU adds up the rows of a contiguous tensor in double precision.
    row = math.prod(shape[2:])
    has_many_rows = context.on_host and shape[0] * row > _MAX_ROWS
    if has_many_rows and not 1 < row <= _LONGEST_ROW:
        return None
    kernel, wanted = aten.native_batch_norm_backward.default, (True, True, False)

    def laid_out(x: Tensor) -> Tensor:
        # With an axis of size 1, torch mistakes one layout for another.
        return x.contiguous().view(-1).view(shape) if has_many_rows or 1 in shape else x

    def forward(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
        return torch.native_batch_norm(laid_out(x), weight, bias, None, None, True, 0.0, eps)

    def backward(statistics: Any, g: Tensor, x: Tensor, weight: Tensor) -> Any:
        # torch ignores the weight's stride.
        given = laid_out(g), laid_out(x), weight.contiguous()
        return kernel(*given, None, None, *statistics, True, eps, wanted)[:2]

    pair = _pair(forward, backward, checked=context.on_host)
    return guarded(pair, (0, *range(2, len(shape))), signature, context)


@paired("rms_norm")
def _rms_norm(signature: Signature, context: TorchDevice) -> Pair | None:
    shape, eps = signature.inputs[0].shape, signature.params["eps"]
    if not _has_ordinary_eps(signature):
        return None
    if not context.on_host:

        def result(x: Tensor, weight: Tensor) -> Tensor:
            return functional.rms_norm(x, list(weight.shape), weight, eps)

        pair = Pair(result, lambda *arrays: recorded(result, 2, arrays), recorded_vjp)
        return on_gpu(pair, (-1,), signature, context, False)

    # For the CPU torch has no fused kernel, and these steps give the statistics.
    def forward(x: Tensor, weight: Tensor) -> Any:
        factor = x.square().mean(-1, True).add_(eps).rsqrt_()
        return (x * factor).mul_(weight), None, factor

    def backward(statistics: Any, g: Tensor, x: Tensor, weight: Tensor) -> Any:
        y, h = x * statistics[1], g * weight
        by_x = h.addcmul(y, (h * y).mean(-1, True), value=-1).mul_(statistics[1])
        return by_x, y.mul_(g).sum_to_size(shape[-1:])

    return _pair(forward, backward, checked=True)
