"""Attention of finite operands on CUDA, by torch's memory-efficient kernel.

Left to itself torch picks cuDNN's, which can give NaN gradients, or flash attention, whose
gradients vary from run to run. This one repeats if its keys are not split, and gives zeros for a
query that sees nothing.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from abstract_api.backend import Signature, dtypes as dt
from abstract_torch._kernels.nn.registration import Pair

aten = torch.ops.aten
_ALIGNMENT = 8
"""Of each row, in elements."""
_MAX_BLOCKS = 65535
"""Along either of the axes of the grid that the batch and the heads take."""


def _aligned(x: Tensor) -> Tensor:
    """`x` with zeros after each row, if that is needed to make all its rows aligned."""
    offsets = x.shape[-1], x.storage_offset(), *x.stride()[:-1]
    if x.stride(-1) == 1 and not any(offset % _ALIGNMENT for offset in offsets):
        return x
    # `contiguous` would leave any stride for an axis of size 1.
    padded = functional.pad(x, (0, -x.shape[-1] % _ALIGNMENT))
    return padded.new_empty(padded.shape).copy_(padded)


def _bias(mask: Tensor, q: Tensor, k: Tensor) -> Tensor:
    """It is aligned first, and only then repeated, which takes no memory."""
    keys = k.shape[1]
    rows = _aligned(mask.expand(-1, -1, -1, keys))[..., :keys]
    return rows.expand(q.shape[0], q.shape[2], q.shape[1], keys)


def efficient_pair(signature: Signature, scale: float) -> Pair | None:
    """For operands of shape (batch, length, heads, size), and a mask with four axes."""
    shape = signature.inputs[0].shape
    heads, batch = math.prod(shape[-3:-2]), math.prod(shape[:-3])
    if signature.dtype is dt.float64 or max(heads, batch) > _MAX_BLOCKS:
        return None
    kind = int(signature.params["causal"])

    def attend(for_backward: bool, q: Tensor, k: Tensor, v: Tensor, *mask: Tensor) -> Any:
        operands = *map(_aligned, (q, k, v)), _bias(mask[0], q, k) if mask else None
        y, *kept = aten._efficient_attention_forward(
            *operands, None, None, None, None, 0.0, kind, for_backward, scale=scale
        )
        return y[..., : v.shape[-1]], (operands, y, *kept[:3])

    def backward(saved: Any, g: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Tensor) -> Any:
        operands, y, log_sums, seed, offset = saved
        lengths = None, None, q.shape[1], k.shape[1]
        found = aten._efficient_attention_backward(
            *(_aligned(g), *operands, y, *lengths, log_sums, 0.0, seed, offset, kind, False),
            scale=scale,
            num_splits_key=1,
        )
        return [y[..., : x.shape[-1]] for y, x in zip(found, (q, k, v), strict=False)]

    return Pair(lambda *xs: attend(False, *xs)[0], lambda *xs: attend(True, *xs), backward)
