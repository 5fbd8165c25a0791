"""The loss of connectionist temporal classification."""

from __future__ import annotations

import contextlib
import math
from typing import Literal

from abstract_api._array import namespace as xp
from abstract_api._array.conversion import widened
from abstract_api._array.define.arguments import check_choice, checked_int, sizes_agree
from abstract_api._array.define.op import floats_of, tensors_of
from abstract_api._array.index.gathering import zero_if
from abstract_api._array.tensor import Operand, Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.dims import bounds, same
from abstract_api._transforms.control.scan import scan
from abstract_api.errors import ArgumentError, DTypeError, ShapeError, TracingError


def ctc_loss(
    log_probs: Operand,
    targets: Operand,
    input_lengths: Operand,
    target_lengths: Operand,
    blank: int = 0,
    reduction: Literal["mean", "sum", "none"] = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """The negative log of the probability of all the ways to align each target with the frames.

    As in torch, `log_probs` is (frames, batch, classes), and `targets` is (batch, longest) with any
    padding, or all the targets in a row. "mean" divides each loss by its target's length first. A
    target that cannot be aligned costs infinity, or 0 with `zero_infinity`, and has no gradient.
    """
    logs, labels, frames, lengths = tensors_of((log_probs, targets, input_lengths, target_lengths))
    check_choice("ctc_loss", "reduction", reduction, ("mean", "sum", "none"))
    if logs.ndim == 2:
        one = (
            logs[:, None],
            xp.reshape(labels, (1, labels.size)),
            frames.flatten(),
            lengths.flatten(),
        )
        return xp.reshape(ctc_loss(*one, blank, reduction, zero_infinity), ())
    logs = widened(floats_of(logs)[0])
    labels, frames, lengths = _checked(logs, labels, frames, lengths, blank)
    losses = -_log_likelihood(logs, labels, frames, lengths, blank)
    losses = xp.where(losses == math.inf, 0 if zero_infinity else math.inf, losses)
    if reduction == "mean":
        return xp.mean(losses / xp.maximum(lengths, 1))
    return losses if reduction == "none" else xp.sum(losses)


def _checked(
    logs: Tensor, labels: Tensor, frames: Tensor, lengths: Tensor, blank: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The integer arguments, with the targets as rows that are padded with blanks."""
    given = labels, frames, lengths
    batches = [frames.shape, lengths.shape, *[labels.shape[:1]] * (labels.ndim != 1)]
    if (
        logs.ndim != 3
        or labels.ndim > 2
        or not all(sizes_agree(logs, n, logs.shape[1:2]) for n in batches)
    ):
        specs = ", ".join(str(x.spec) for x in (logs, *given))
        raise ShapeError(
            f"ctc_loss: takes (frames, batch, classes), (batch, longest) and two (batch,), "
            f"not {specs}"
        )
    if any(x.dtype not in dt.INTEGRAL and not same(x.size, 0) for x in given):
        raise DTypeError("ctc_loss: the targets and the lengths must be integers")
    labels, frames, lengths = (xp.astype(x, dt.int64) for x in given)
    classes, longest = logs.shape[2], labels.shape[-1]
    if not 0 <= checked_int("ctc_loss", "blank", blank) <= bounds(classes)[1] - 1:
        raise ArgumentError(f"ctc_loss: blank={blank} is not among {classes} classes")
    ends = xp.cumulative_sum(lengths) if labels.ndim == 1 else lengths
    fits = (frames >= 0) & (frames <= logs.shape[0]) & (lengths >= 0) & (ends <= longest)
    lengths = lengths + zero_if(fits, "ctc_loss: a length is negative, or beyond its tensor")
    with contextlib.suppress(TracingError):
        longest = max(lengths.tolist(), default=0)
    places = xp.arange(longest, device=logs.device)
    is_used = places < lengths[:, None]
    if labels.ndim == 1:
        labels = labels[xp.where(is_used, (ends - lengths)[:, None] + places, 0)]
    labels = xp.reshape(labels[:, :longest], is_used.shape)
    is_class = (labels >= 0) & (labels < classes) & (labels != blank)
    zero = zero_if(is_class | ~is_used, "ctc_loss: a target is the blank, or is not a class")
    return xp.where(is_used, labels, blank) + zero, frames, lengths


def _log_likelihood(
    logs: Tensor, labels: Tensor, frames: Tensor, lengths: Tensor, blank: int
) -> Tensor:
    """The forward algorithm. The states are the labels, with a blank around and between them."""
    batch, longest = labels.shape
    states = xp.full((batch, 2 * longest + 1), blank, device=logs.device).at[:, 1::2].set(labels)

    def shifted(x: Tensor, by: int, fill: float) -> Tensor:
        return xp.reshape(xp.pad(x, ((0, 0), (by, 0)), constant_values=fill)[:, :-by], x.shape)

    may_skip = states != shifted(states, 2, blank)
    is_running = (xp.arange(logs.shape[0], device=logs.device)[:, None] < frames)[..., None]
    emitted = xp.where(is_running, xp.take_along_axis(logs, states[None]), 0)

    def step(alpha: Tensor, now: tuple[Tensor, Tensor]) -> tuple[Tensor, None]:
        skipped = xp.where(may_skip, shifted(alpha, 2, -math.inf), -math.inf)
        arrived = xp.logsumexp(xp.stack([alpha, shifted(alpha, 1, -math.inf), skipped]), axis=0)
        return xp.where(now[1], arrived + now[0], alpha), None

    start = xp.full_like(states, -math.inf, dtype=logs.dtype).at[:, 0].set(0)
    alpha = scan(step, start, (emitted, is_running))[0]
    left = 2 * lengths[:, None] - xp.arange(states.shape[1], device=logs.device)
    return xp.logsumexp(xp.where((left == 0) | (left == 1), alpha, -math.inf), axis=1)
