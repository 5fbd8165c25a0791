"""The ops behind `nn.cross_entropy` with integer labels. The classes are on the last axis.

A label that is negative or beyond the classes raises.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from abstract_api._array import namespace as xp
from abstract_api._array.define.inference import check_dtype, promoting, same_shape
from abstract_api._array.define.op import define
from abstract_api._array.define.rules import ForwardStep, all_spread
from abstract_api._array.index.gathering import CHECKED_INDEX, GATHER
from abstract_api._array.nn.softmax import log_softmax, log_softmax_jvp, log_softmax_vjp
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.dtypes import DType
from abstract_api._core.op_record import Effect
from abstract_api._core.shapes import Shape, element_count
from abstract_api._core.specs import TensorSpec, spec_of
from abstract_api.errors import ArgumentError, ShapeError


def _floats_then_int64(*dtypes: DType) -> tuple[Sequence[DType], DType]:
    floats, result = promoting(dt.REAL_FLOATING)(*dtypes[:-1])
    check_dtype(dtypes[-1], frozenset([dt.int64]))
    return [*floats, dt.int64], result


def _forward_dtypes(logits: DType, labels: DType, *counted: DType) -> tuple[Any, list[DType]]:
    operands, result = _floats_then_int64(logits, labels)
    if len(counted) > 1:
        raise ArgumentError(f"takes at most one mask of the rows that count, not {len(counted)}")
    return [*operands, *(check_dtype(mask, dt.BOOLEAN) for mask in counted)], [result, result]


def _shapes(logits: TensorSpec, labels: TensorSpec, *counted: TensorSpec) -> list[Shape]:
    if not logits.shape:
        raise ShapeError(f"a {logits} has no axis of classes")
    for mask in counted:
        same_shape(mask, labels)
    return [same_shape(labels, spec_of(logits.shape[:-1], labels.dtype)), logits.shape]


def _backward_shape(g: TensorSpec, logs: TensorSpec, labels: TensorSpec) -> Shape:
    same_shape(g, labels)
    return _shapes(logs, labels)[1]


def _picked(x: Tensor, labels: Tensor) -> Tensor:
    """The labelled element of each row."""
    rows, classes = element_count(labels.shape), x.shape[-1]
    # Indexing alone would count a negative label from the end.
    labels = xp.reshape(CHECKED_INDEX(labels, size=classes), (rows,))
    found = GATHER(xp.reshape(x, (rows, classes)), xp.arange(rows, device=x.device), labels)
    return xp.reshape(found, x.shape[:-1])


def _counted_rows(x: Tensor, counted: Sequence[Tensor]) -> Tensor:
    return xp.where(counted[0][..., None], x, 0) if counted else x


def _forward(logits: Tensor, labels: Tensor, *counted: Tensor) -> tuple[Tensor, Tensor]:
    logs = log_softmax(_counted_rows(logits, counted))
    return -_picked(logs, labels), logs


def _backward(g: Tensor, logs: Tensor, labels: Tensor) -> Tensor:
    # Where the label's probability is near 1, exp(log) - 1 would cancel.
    at_label = xp.expm1(_picked(logs, labels))[..., None]
    is_label = labels[..., None] == xp.arange(logs.shape[-1], device=logs.device)
    return xp.where(is_label, at_label, xp.exp(logs)) * g[..., None]


CROSS_ENTROPY_BACKWARD = define(
    "cross_entropy_backward",
    "g logs labels",
    dtype=_floats_then_int64,
    shape=_backward_shape,
    effect=Effect.MAY_RAISE,
    batch=all_spread,
    decomposition=_backward,
)


def _vjp(step: ForwardStep, g: Tensor | None, by_logs: Tensor | None) -> list[Tensor | None]:
    (_, labels, *counted), logs = step.inputs, step.outputs[1]
    found = None
    if g is not None:
        found = CROSS_ENTROPY_BACKWARD(xp.where(counted[0], g, 0) if counted else g, logs, labels)
    if by_logs is not None:
        more = log_softmax_vjp(_counted_rows(by_logs, counted), logs, -1)
        found = more if found is None else found + more
    return [found, None, *[None] * len(counted)]


def _jvp(step: ForwardStep, t: Tensor, *_: None) -> list[Tensor]:
    t = _counted_rows(t, step.inputs[2:])
    of_logs = log_softmax_jvp(t, step.outputs[1], -1)
    return [-_picked(of_logs, step.inputs[1]), of_logs]


CROSS_ENTROPY = define(
    "cross_entropy",
    "logits labels *counted",
    dtype=_forward_dtypes,
    shape=_shapes,
    multiple=True,
    effect=Effect.MAY_RAISE,
    vjp=_vjp,
    jvp=_jvp,
    batch=all_spread,
    decomposition=_forward,
)
"""Gives the loss for each label, and the `log_softmax` of the logits.

Where the optional mask `counted` is false, a row of logits is taken as zeros.
"""
