"""The torch kernels for cross-entropy. They serve the CPU, where a bad label raises at once."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from abstract_api.backend import Kernel, Signature, check_indices, dtypes as dt
from abstract_torch._kernels import INTO, KERNELS

if TYPE_CHECKING:
    from abstract_torch._context import TorchContext


def _forward(
    logits: Tensor, labels: Tensor, counted: Tensor | None = None, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    out = out if out is logits and logits.is_contiguous() else None
    logs, classes = torch.log_softmax(logits, -1, out=out), logits.shape[-1]
    if counted is not None:
        others = counted.logical_not().reshape(-1).nonzero()[:, 0]
        logs.view(-1, classes).index_fill_(0, others, -math.log(classes))
    try:
        return logs.gather(-1, labels.unsqueeze(-1)).squeeze_(-1).neg_(), logs
    except RuntimeError:
        check_indices([classes], [labels.numpy()], from_end=False)
        raise


def _backward(g: Tensor, logs: Tensor, labels: Tensor, out: Tensor | None = None) -> Tensor:
    g = g.unsqueeze(-1)
    try:
        powers = logs.exp_() if out is logs else logs.exp()
        return powers.mul_(g).scatter_add_(-1, labels.unsqueeze(-1), g.neg())
    except RuntimeError:
        check_indices(logs.shape[-1:], [labels.numpy()], from_end=False)
        raise


@INTO.specialize("cross_entropy", "cross_entropy_backward", dtypes=dt.WIDE_REAL_FLOATING)
@KERNELS.specialize("cross_entropy", "cross_entropy_backward", dtypes=dt.WIDE_REAL_FLOATING)
def _cross_entropy(signature: Signature, context: TorchContext) -> Kernel | None:
    if not context.on_host or any(0 in spec.shape for spec in signature.inputs):
        return None
    return _forward if signature.op.multiple else _backward
