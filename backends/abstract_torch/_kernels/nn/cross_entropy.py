"""The torch kernels for cross-entropy."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from abstract_api.backend import Kernel, Signature, check_indices, dtypes as dt
from abstract_torch._device import TorchDevice
from abstract_torch._kernels.basic import INTO, KERNELS
from abstract_torch._kernels.index_checks import clamped_labels
from abstract_torch._kernels.nn.softmax import gpu_log_softmax, log_softmax
from abstract_torch._kernels.pointwise import Pointwise

_BLOCK = 1 << 18


def _logs(logits: Tensor, out: Tensor | None) -> Tensor:
    """A contiguous `log_softmax`, in blocks of rows so that its temporary stays in the cache."""
    out = logits.new_empty(logits.shape) if out is None else out
    if logits.numel() <= _BLOCK:
        return log_softmax(logits, -1, out)
    classes = logits.shape[-1]
    tables = (torch.split(x.reshape(-1, classes), max(_BLOCK // classes, 2)) for x in (logits, out))
    for rows, into in zip(*tables, strict=True):
        log_softmax(rows, -1, into)
    return out


def _forward(
    logits: Tensor, labels: Tensor, counted: Tensor | None = None, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    out = out if out is logits and logits.is_contiguous() else None
    logs, classes = _logs(logits, out), logits.shape[-1]
    if counted is not None:
        others = counted.logical_not().reshape(-1).nonzero()[:, 0]
        logs.view(-1, classes).index_fill_(0, others, -math.log(classes))
    try:
        return logs.gather(-1, labels.unsqueeze(-1)).squeeze_(-1).neg_(), logs
    except RuntimeError:
        check_indices([classes], [labels.numpy()], from_end=False)
        raise


def _backward(g: Tensor, logs: Tensor, labels: Tensor, out: Tensor | None = None) -> Tensor:
    index = labels.unsqueeze(-1)
    try:
        # Where the label's probability is near 1, exp(log) - 1 would cancel.
        at_labels = logs.gather(-1, index).expm1_()
    except RuntimeError:
        check_indices(logs.shape[-1:], [labels.numpy()], from_end=False)
        raise
    powers = logs.exp_() if out is logs else logs.exp()
    return powers.scatter_(-1, index, at_labels).mul_(g.unsqueeze(-1))


@Pointwise
def _scaled_powers(logs: Tensor, g: Tensor) -> Tensor:
    return logs.exp() * g


def _gpu_forward(context: TorchDevice, logits: Tensor, labels: Tensor, *counted: Tensor) -> Any:
    index = clamped_labels(labels, logits.shape[-1], context).unsqueeze(-1)
    logs = gpu_log_softmax(logits.where(counted[0][..., None], 0) if counted else logits, -1)
    return logs.gather(-1, index).squeeze_(-1).neg_(), logs


def _gpu_backward(context: TorchDevice, g: Tensor, logs: Tensor, labels: Tensor) -> Any:
    index, g = clamped_labels(labels, logs.shape[-1], context).unsqueeze(-1), g.unsqueeze(-1)
    return _scaled_powers(logs, g).scatter_(-1, index, logs.gather(-1, index).expm1_().mul_(g))


@INTO.specialize("cross_entropy", "cross_entropy_backward", dtypes=dt.WIDE_REAL_FLOATING)
def _on_host(signature: Signature, context: TorchDevice) -> Kernel | None:
    if not context.on_host or any(0 in spec.shape for spec in signature.inputs):
        return None
    return _forward if signature.op.multiple else _backward


@KERNELS.specialize("cross_entropy", "cross_entropy_backward", dtypes=dt.WIDE_REAL_FLOATING)
def _cross_entropy(signature: Signature, context: TorchDevice) -> Kernel | None:
    if context.on_host or any(0 in spec.shape for spec in signature.inputs):
        return _on_host(signature, context)
    return functools.partial(_gpu_forward if signature.op.multiple else _gpu_backward, context)
