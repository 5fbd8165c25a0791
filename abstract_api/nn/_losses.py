"""Losses. Each is computed in at least float32, and by default is the mean over its elements."""

from __future__ import annotations

import numbers
from typing import Literal

from abstract_api._array import namespace as xp
from abstract_api._array.define.arguments import (
    check_choice,
    checked_axis,
    checked_int,
    sizes_agree,
)
from abstract_api._array.define.op import tensor_of, tensors_of
from abstract_api._array.nn.activations import log_sigmoid
from abstract_api._array.nn.cross_entropy import CROSS_ENTROPY
from abstract_api._array.nn.softmax import log_softmax
from abstract_api._array.tensor import Operand, Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.default_float import as_floating, or_default
from abstract_api._core.dims import Size
from abstract_api._core.dtypes import DType
from abstract_api._core.promotion import promote
from abstract_api.errors import ArgumentError, DTypeError, ShapeError
from abstract_api.nn._arguments import checked_fraction, checked_size, look_up, within_range

_Reduction = Literal["mean", "sum", "none"]


def one_hot(labels: Operand, /, classes: Size, *, dtype: DType | None = None) -> Tensor:
    """A new last axis, with 1 at each label and 0 elsewhere. A label out of range raises."""
    labels = tensor_of(labels)
    every = xp.arange(checked_size("one_hot", "classes", classes), device=labels.device)
    labels = look_up("one_hot", "label", labels, classes, every.__getitem__)
    return xp.astype(labels[..., None] == every, or_default(dtype))


def cross_entropy(
    logits: Operand,
    labels: Operand,
    /,
    *,
    axis: int = -1,
    weight: Operand | None = None,
    label_smoothing: float = 0.0,
    ignore_index: int | None = None,
    reduction: _Reduction = "mean",
) -> Tensor:
    """The negative log-likelihood of `labels` under `softmax(logits, axis)`.

    Integer labels have the shape of `logits` without `axis`, and one out of range raises, unless it
    is `ignore_index`. Their mean is weighted by each class's `weight`, leaves out those ignored,
    and is 0 if all are. Float labels are probabilities, of the shape of `logits`.
    """
    name = "cross_entropy"
    logits, labels = _operands(name, logits, labels)
    axis = checked_axis(name, axis, logits.ndim)
    smoothing = checked_fraction(name, "label_smoothing", label_smoothing)
    soft, classes = labels.dtype in dt.FLOATING, logits.shape[axis]
    wanted = logits.shape if soft else logits.shape[:axis] + logits.shape[axis + 1 :]
    if not sizes_agree(logits, labels.shape, wanted):
        raise ShapeError(
            f"{name}: with classes on axis {axis} of {logits.spec}, "
            f"{'float' if soft else 'integer'} labels have the shape {wanted}, not {labels.shape}"
        )
    if weight is not None:
        weight = xp.asarray(weight, dtype=logits.dtype, device=logits.device)
        if not sizes_agree(logits, weight.shape, [classes]):
            raise ShapeError(f"{name}: `weight` has the shape ({classes},), not {weight.shape}")
    logits = xp.moveaxis(logits, axis, -1) if axis != logits.ndim - 1 else logits
    if not soft:
        return _of_classes(logits, labels, weight, smoothing, ignore_index, reduction)
    if ignore_index is not None:
        raise ArgumentError(f"{name}: `ignore_index` needs integer labels, not {labels.dtype}")
    shares = xp.moveaxis(_widened(name, labels), axis, -1)
    if smoothing:
        shares = (1 - smoothing) * shares + smoothing / _count(classes, shares)
    shares = shares if weight is None else shares * weight
    return _reduced(name, -xp.sum(_times_log(shares, log_softmax(logits)), axis=-1), reduction)


def _of_classes(
    logits: Tensor,
    labels: Tensor,
    weight: Tensor | None,
    smoothing: float,
    ignore_index: int | None,
    reduction: str,
) -> Tensor:
    """`cross_entropy` for integer labels, with the classes last."""
    name, classes = "cross_entropy", logits.shape[-1]
    counted = None
    if ignore_index is not None and labels.dtype in dt.INTEGRAL:
        counted = labels != checked_int(name, "ignore_index", ignore_index)
        labels = xp.where(counted, labels, 0)
    # An ignored row may hold anything, and without the mask its NaN would reach the gradient.
    mask = [] if counted is None else [counted]
    losses, logs = within_range(
        name, "label", labels, classes, lambda i: CROSS_ENTROPY.outputs(logits, i, *mask)
    )
    shares = None if weight is None else weight[xp.astype(labels, dt.int64)]
    losses = losses if shares is None else _times_log(shares, losses)
    if smoothing:
        evenly = -smoothing * xp.mean(logs if weight is None else _times_log(weight, logs), axis=-1)
        losses = evenly if smoothing == 1 else evenly + (1 - smoothing) * losses
    if counted is not None:
        losses = xp.where(counted, losses, 0)
    if reduction != "mean" or (counted is None and weight is None):
        return _reduced(name, losses, reduction)
    shares = xp.ones_like(losses) if shares is None else shares
    total = xp.sum(shares if counted is None else xp.where(counted, shares, 0))
    return xp.sum(losses) / xp.where(total == 0, 1, total)


def binary_cross_entropy_with_logits(
    logits: Operand,
    labels: Operand,
    /,
    *,
    pos_weight: Operand | None = None,
    reduction: _Reduction = "mean",
) -> Tensor:
    """The negative log-likelihood of `labels`, from 0 to 1, under `sigmoid(logits)`.

    `pos_weight` multiplies the term for a label of 1, and broadcasts to the logits.
    """
    name = "binary_cross_entropy_with_logits"
    logits, labels = _matching(name, logits, labels)
    positive = labels
    if pos_weight is not None:
        weight = xp.asarray(pos_weight, dtype=logits.dtype, device=logits.device)
        positive = labels * xp.broadcast_to(weight, logits.shape)
    terms = _times_log(positive, log_sigmoid(logits)), _times_log(1 - labels, log_sigmoid(-logits))
    return _reduced(name, -(terms[0] + terms[1]), reduction)


def mse_loss(prediction: Operand, target: Operand, /, *, reduction: _Reduction = "mean") -> Tensor:
    """The squared error."""
    error = xp.subtract(*_matching("mse_loss", prediction, target))
    return _reduced("mse_loss", error * error, reduction)


def l1_loss(prediction: Operand, target: Operand, /, *, reduction: _Reduction = "mean") -> Tensor:
    """The absolute error."""
    error = xp.subtract(*_matching("l1_loss", prediction, target))
    return _reduced("l1_loss", xp.abs(error), reduction)


def huber_loss(
    prediction: Operand, target: Operand, /, *, delta: float = 1.0, reduction: _Reduction = "mean"
) -> Tensor:
    """Half the squared error up to an error of `delta`, and a straight line from there."""
    if not isinstance(delta, numbers.Real) or not delta > 0:
        raise ArgumentError(f"huber_loss: `delta` must be a positive number, not {delta!r:.80}")
    error = xp.subtract(*_matching("huber_loss", prediction, target))
    inner = xp.clip(error, -delta, delta)
    return _reduced("huber_loss", inner * (error - inner / 2), reduction)


def kl_div(
    log_prediction: Operand,
    target: Operand,
    /,
    *,
    reduction: _Reduction | Literal["batchmean"] = "mean",
    log_target: bool = False,
) -> Tensor:
    """`target * (log(target) - log_prediction)`, where `target` is given as logs if `log_target`.

    As in torch, "mean" is over all elements. The divergence of each sample, averaged over the first
    axis, is "batchmean".
    """
    check_choice("kl_div", "reduction", reduction, ("mean", "batchmean", "sum", "none"))
    logs, target = _matching("kl_div", log_prediction, target)
    shares = xp.exp(target) if log_target else target
    own = target if log_target else xp.log(xp.where(shares == 0, 1, shares))
    losses = _times_log(shares, own) - _times_log(shares, logs)
    if reduction == "batchmean":
        return xp.sum(losses) / (losses.shape[0] if losses.ndim else 1)
    return _reduced("kl_div", losses, reduction)


def _widened(name: str, x: Tensor) -> Tensor:
    if x.dtype in dt.COMPLEX:
        raise DTypeError(f"{name}: takes real numbers, not {x.dtype}")
    return xp.astype(x, promote(as_floating(x.dtype), dt.float32), copy=False)


def _operands(name: str, first: Operand, second: Operand) -> tuple[Tensor, Tensor]:
    """Both as tensors on one device, and the first widened."""
    first, second = tensors_of((first, second))
    return _widened(name, first), second


def _matching(name: str, first: Operand, second: Operand) -> tuple[Tensor, Tensor]:
    """Both widened. Only a scalar broadcasts: (n, 1) against (n,) would silently be (n, n)."""
    x, y = _operands(name, first, second)
    if isinstance(second, int | float):
        return x, xp.asarray(second, dtype=x.dtype, device=x.device)
    if y.ndim and not sizes_agree(x, x.shape, y.shape):
        raise ShapeError(
            f"{name}: {x.spec} and {y.spec} must have the same shape. Reshape "
            "one, or use ab.broadcast_to."
        )
    return x, _widened(name, y if y.dtype in dt.FLOATING else xp.astype(y, x.dtype))


def _count(size: Size, like: Tensor) -> Tensor:
    return xp.asarray(size, dtype=like.dtype, device=like.device)


def _times_log(share: Tensor, log: Tensor) -> Tensor:
    """`share * log`, where 0 * -inf is 0."""
    return share * xp.where((share == 0) & xp.isinf(log), 0, log)


def _reduced(name: str, losses: Tensor, reduction: str) -> Tensor:
    if reduction == "none":
        return losses
    check_choice(name, "reduction", reduction, ("mean", "sum", "none"))
    return xp.mean(losses) if reduction == "mean" else xp.sum(losses)
