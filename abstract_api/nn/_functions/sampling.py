"""Drawing tokens from a language model's logits."""

from __future__ import annotations

import math
import numbers

from abstract_api import random
from abstract_api._array import namespace as xp
from abstract_api._array.conversion import widened
from abstract_api._array.define.op import floats_of, fresh, tensor_of
from abstract_api._array.index.gathering import zero_if
from abstract_api._array.nn.softmax import softmax
from abstract_api._array.tensor import Operand, Tensor
from abstract_api._core.dims import same
from abstract_api.errors import ArgumentError, ShapeError
from abstract_api.nn._arguments import checked_fraction, checked_size


def _by_row(subject: str, value: Operand, logits: Tensor) -> Tensor:
    """A number, or a tensor with one for each row of the logits, as a column."""
    x = xp.asarray(value, dtype=logits.dtype, device=logits.device)
    column = x if x.ndim == logits.ndim else x[..., None]
    wanted = [*logits.shape[:-1], 1][-column.ndim :]
    if column.ndim > logits.ndim or not all(
        same(n, 1) or same(n, m) for n, m in zip(column.shape, wanted, strict=False)
    ):
        raise ShapeError(
            f"{subject} is a number, or one for each row of the {logits.spec}; not a {x.spec}"
        )
    return column


def _check(name: str, logits: Tensor, top_k: int | None, top_p: Operand | None) -> None:
    if not logits.ndim:
        raise ShapeError(f"{name}: the logits need an axis of tokens")
    if top_k is not None:
        checked_size(name, "top_k", top_k)
    if top_p is not None and not isinstance(top_p, Tensor):
        checked_fraction(name, "top_p", top_p)


def filter_logits(
    logits: Operand, /, *, top_k: int | None = None, top_p: Operand | None = None
) -> Tensor:
    """`logits` with -inf for the unlikely tokens along the last axis.

    First the `top_k` likeliest are kept, and of those the fewest whose probability reaches `top_p`.
    A token that ties with a kept one is kept too. A tensor `top_p` may have a value for each row.
    """
    (x,) = floats_of(logits)
    _check("filter_logits", x, top_k, top_p)
    if top_k is None and top_p is None:
        return fresh(x)
    best = xp.sort(xp.stop_gradient(x), descending=True)[..., :top_k]
    if top_p is not None:
        # Summed from the small end, a top_p of 1 keeps every token.
        tail = xp.flip(
            xp.cumulative_sum(xp.flip(softmax(widened(best)), axis=-1), axis=-1), axis=-1
        )
        best = xp.where(
            tail > 1 - _by_row("filter_logits: `top_p`", top_p, tail), best, best[..., :1]
        )
    return xp.where(x < xp.min(best, axis=-1, keepdims=True), -math.inf, x)


def sample_logits(
    key: Tensor,
    logits: Operand,
    /,
    *,
    temperature: Operand = 1.0,
    top_k: int | None = None,
    top_p: Operand | None = None,
) -> Tensor:
    """A token for each row, drawn from `filter_logits(logits / temperature, ...)`.

    A temperature of 0 takes the likeliest, and a tensor may have one for each row. A row with a
    NaN, or with nothing but -inf, raises `IndexingError`.
    """
    if not isinstance(temperature, Tensor) and not (
        isinstance(temperature, numbers.Real) and float(temperature) >= 0
    ):
        raise ArgumentError(f"sample_logits: `temperature` must be 0 or more, not {temperature!r}")
    x = widened(floats_of(tensor_of(logits, key))[0])
    _check("sample_logits", x, top_k, top_p)
    peak = xp.max(x, axis=-1, keepdims=True)
    zero = zero_if(peak > -math.inf, "sample_logits: a row of logits has a NaN, or is all -inf")
    if not isinstance(temperature, Tensor) and not temperature:
        return xp.argmax(x, axis=-1) + zero
    heat = xp.maximum(_by_row("sample_logits: `temperature`", temperature, x), 0)
    scaled = xp.where(x == peak, 0, xp.where(x == -math.inf, x, (x - peak) / heat))
    return random.categorical(key, filter_logits(scaled, top_k=top_k, top_p=top_p)) + zero
