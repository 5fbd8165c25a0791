"""The torch kernels for softmax and its logarithm."""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor

from abstract_api.backend import LONGEST_PLAIN_SUM, Kernel, Signature, dtypes as dt
from abstract_torch._device import TorchDevice
from abstract_torch._kernels.nn.registration import fused
from abstract_torch._kernels.pointwise import Pointwise

_MIN_LANES = 4
_MAX_FOR_FEW_CALLS = 8192
"""Up to this size, use argmax: it saves calls, but takes longer for each element."""


def _is_long(signature: Signature, context: TorchDevice) -> bool:
    """Whether torch would lose digits. On the CPU each lane of a vector adds sequentially."""
    shape, axis = signature.inputs[0].shape, signature.params["axis"]
    lanes = _MIN_LANES if axis == len(shape) - 1 else 1
    return bool(context.on_host and shape[axis] > lanes * LONGEST_PLAIN_SUM)


@fused("softmax")
def _softmax(signature: Signature, context: TorchDevice) -> Kernel:
    axis = signature.params["axis"]

    def renormalized(x: Tensor) -> Tensor:
        y = torch.softmax(x, axis)
        return y.div_(y.sum(axis, True))

    return renormalized if _is_long(signature, context) else lambda x: torch.softmax(x, axis)


def log_softmax(x: Tensor, axis: int, out: Tensor | None = None) -> Tensor:
    """torch's own adds the small powers to the greatest, which is 1 and swamps them."""
    if x.numel() <= _MAX_FOR_FEW_CALLS:
        peak, top = x.max(axis, True)
        logs = torch.sub(x, peak, out=out)
        return logs.sub_(logs.exp().scatter_(axis, top, -1, reduce="add").sum(axis, True).log1p_())
    logs = torch.sub(x, x.amax(axis, True), out=out)
    powers = logs.exp()
    total = powers.sum(axis, True)
    # The total less the fractional parts counts the exponentials that are exactly 1.
    fractions = powers.frac_().sum(axis, True)
    return logs.sub_(total.sub_(fractions).round_().sub_(1).add_(fractions).log1p_())


@Pointwise
def _powers(x: Tensor, peak: Tensor) -> Tensor:
    return (x - peak).exp()


@Pointwise
def _logs(x: Tensor, peak: Tensor, others: Tensor) -> Tensor:
    return torch.where(peak.isfinite(), x - peak - others.log1p(), math.nan)


def gpu_log_softmax(x: Tensor, axis: int) -> Tensor:
    """The same in fewer passes."""
    peak, top = x.max(axis, True)
    return _logs(x, peak, _powers(x, peak).scatter_(axis, top, 0).sum(axis, True))  # type: ignore[no-any-return]


@fused("log_softmax")
def _log_softmax(signature: Signature, context: TorchDevice) -> Kernel | None:
    kernel = log_softmax if context.on_host else gpu_log_softmax
    return None if signature.dtype in dt.HALF else functools.partial(kernel, **signature.params)


@fused("softmax_backward", "log_softmax_backward")
def _backward(signature: Signature, context: TorchDevice) -> Kernel | None:
    backward, axis = getattr(torch.ops.aten, f"_{signature.op.name}_data"), signature.params["axis"]
    return None if _is_long(signature, context) else lambda g, y: backward(g, y, axis, y.dtype)
