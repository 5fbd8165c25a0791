"""Kernels for cross entropy, whose decomposition is a third of a small training step."""

from __future__ import annotations

import math
from typing import Any

import mlx.core as mx

from abstract_api.backend import LONGEST_PLAIN_SUM, Kernel, Signature
from abstract_mlx._elementwise import SINGLE
from abstract_mlx._table import COMPILER, KERNELS, in_double

_exp = in_double(mx.exp)


def _checked(labels: Any, classes: int) -> Any:
    return COMPILER.in_range([classes], [labels], from_end=False)[0][..., None]


def _forward(logits: Any, labels: Any) -> tuple[Any, Any]:
    shifted = logits - mx.max(logits, -1, keepdims=True)
    # The greatest power is 1. It is left out of the sum, where it would swamp the small ones.
    is_peak = shifted == 0
    others = mx.sum(mx.where(is_peak, 0, _exp(shifted)), -1, keepdims=True)
    logs = shifted - mx.log1p(others + (mx.sum(is_peak, -1, keepdims=True) - 1))
    return -mx.take_along_axis(logs, _checked(labels, logits.shape[-1]), -1).squeeze(-1), logs


def _backward(g: Any, logs: Any, labels: Any) -> Any:
    is_label = _checked(labels, logs.shape[-1]) == mx.arange(logs.shape[-1])
    # Where the label's probability is near 1, exp(log) - 1 would cancel.
    return mx.where(is_label, mx.expm1(logs), _exp(logs)) * g[..., None]


@KERNELS.specialize("cross_entropy", "cross_entropy_backward", dtypes=SINGLE)
def _cross_entropy(signature: Signature, context: object) -> Kernel | None:
    shape = signature.outputs[-1].shape
    if not math.prod(shape) or shape[-1] > LONGEST_PLAIN_SUM:
        return None
    if signature.op.name == "cross_entropy_backward":
        return _backward
    return _forward if len(signature.inputs) == 2 else None
