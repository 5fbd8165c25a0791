"""torch's fused kernels for attention, in which a NaN crosses the mask or is taken for masked.

On the CPU, a check gives such operands to the decomposition. A GPU would have to stall for that.
"""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor
from torch.nn import functional

from abstract_api.backend import Signature
from abstract_torch._device import TorchDevice
from abstract_torch._kernels.nn.gpu_attention import gpu_pair
from abstract_torch._kernels.nn.registration import Pair, paired, recorded, recorded_vjp

_MIN_KEYS_TO_CUT = 128
_MAX_KEYS_IN_FLOAT32 = 2048
"""The kernel for the CPU may add the values sequentially, so more are added in double precision."""


def _attention(
    q: Tensor, k: Tensor, v: Tensor, *mask: Tensor, causal: bool, scale: float | None
) -> Tensor:
    def in_four(x: Tensor) -> Tensor:
        # The fused kernels take only (batch, heads, length, size).
        if x.ndim == q.ndim == 4:
            return x
        x = x[(None,) * (max(q.ndim, 4) - x.ndim)]
        return x.expand(*q.shape[:-3], *x.shape[-3:]).flatten(0, -4) if q.ndim > 4 else x

    # They also mask by scaling -inf, which a scale that is not positive would spoil.
    if scale is not None and scale <= 0:
        q, scale = q * scale, 1.0
    bias = in_four(mask[0]).expand(-1, -1, q.shape[-2], k.shape[-2]) if mask else None
    result = functional.scaled_dot_product_attention(
        in_four(q), in_four(k), in_four(v), bias, is_causal=causal, scale=scale
    )
    return result if q.ndim == 4 else result.reshape(*q.shape[:-1], v.shape[-1])


@paired("finite_attention")
def _finite_pair(signature: Signature, context: TorchDevice) -> Pair | None:
    # The CPU comes here only with a hard case, such as a masked score that overflows.
    return None if context.on_host else gpu_pair(signature, context, is_finite=True)


def _without_masked_tail(q: Tensor, k: Tensor, v: Tensor, *masks: Tensor) -> tuple[Tensor, ...]:
    """Drop the trailing keys that no query sees, such as the empty part of a cache."""
    keys = k.shape[-2]
    if not (
        masks
        and keys >= _MIN_KEYS_TO_CUT
        and masks[0].shape[-1:] == (keys,)
        and 8 * masks[0].numel() <= k.numel()
    ):
        return q, k, v, *masks
    seen = (_widened(masks[0]).numpy() != -math.inf).reshape(-1, keys).any(0)
    end = keys - int(seen[::-1].argmax())
    return q, k.narrow(-2, 0, end), v.narrow(-2, 0, end), masks[0].narrow(-1, 0, end)


def _widened(x: Tensor) -> Tensor:
    return x.float() if x.itemsize == 2 else x


def _is_finite(*arrays: Tensor) -> bool:
    """Whether all elements are finite. A sum that overflows gives a false negative."""
    return math.isfinite(sum(_widened(x).sum().item() for x in arrays))


@paired("attention", halves_on_host=True)
def _attention_pair(signature: Signature, context: TorchDevice) -> Pair | None:
    if not context.on_host:
        return gpu_pair(signature, context, is_finite=False)
    params = signature.params

    def attend(*arrays: Tensor) -> Tensor:
        widen = Tensor.double if arrays[1].shape[-2] > _MAX_KEYS_IN_FLOAT32 else _widened
        return _attention(*map(widen, arrays), **params).to(arrays[0].dtype)

    # Whatever is not finite in the values shows in the result, and in `g` in the first gradient.
    def result(*arrays: Tensor) -> Tensor | None:
        arrays = _without_masked_tail(*arrays)
        y = attend(*arrays)
        return y if _is_finite(y, *arrays[:2]) else None

    def saving(*arrays: Tensor) -> Any:
        y, graph = recorded(attend, 3, arrays)
        return (y, graph) if _is_finite(y, *arrays[:2]) else None

    def backward(graph: Any, g: Tensor, *_: Tensor) -> Any:
        gradients = recorded_vjp(graph, g)
        return gradients if _is_finite(gradients[0]) else None

    return Pair(result, saving, backward)
