"""Drawing tokens from a language model's logits."""

from __future__ import annotations

import math
import numbers

from abstract_api import random
from abstract_api._array import namespace as xp
from abstract_api._array.conversion import widened
from abstract_api._array.define.op import (
    floats_of,
    fresh,
    tensor_of,
)
from abstract_api._array.nn.softmax import softmax
from abstract_api._array.tensor import Operand, Tensor
from abstract_api.errors import (
    ArgumentError,
    ShapeError,
)
from abstract_api.nn._arguments import (
    checked_fraction,
    checked_size,
)


def filter_logits(
    logits: Operand, /, *, top_k: int | None = None, top_p: Operand | None = None
) -> Tensor:
    """`logits` with -inf for the unlikely tokens along the last axis.

    First the `top_k` likeliest are kept, and of those the fewest whose probability reaches `top_p`.
    A token that ties with a kept one is kept too.
    """
    (x,) = floats_of(logits)
    if not x.ndim:
        raise ShapeError("filter_logits: the logits need an axis of tokens")
    if top_k is None and top_p is None:
        return fresh(x)
    count = x.shape[-1] if top_k is None else checked_size("filter_logits", "top_k", top_k)
    best = xp.sort(xp.stop_gradient(x), descending=True)[..., :count]
    if top_p is not None:
        if not isinstance(top_p, Tensor):
            checked_fraction("filter_logits", "top_p", top_p)
        # Summed from the small end, a top_p of 1 keeps every token.
        tail = xp.flip(
            xp.cumulative_sum(xp.flip(softmax(widened(best)), axis=-1), axis=-1), axis=-1
        )
        best = xp.where(tail > xp.subtract(1, tensor_of(top_p, tail)), best, best[..., :1])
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

    A temperature of 0 takes the likeliest.
    """
    if not isinstance(temperature, Tensor) and not (
        isinstance(temperature, numbers.Real) and float(temperature) >= 0
    ):
        raise ArgumentError(f"sample_logits: `temperature` must be 0 or more, not {temperature!r}")
    x = widened(floats_of(tensor_of(logits, key))[0])
    if not isinstance(temperature, Tensor) and not temperature:
        return xp.argmax(x, axis=-1)
    heat, peak = (
        xp.asarray(temperature, dtype=x.dtype, device=x.device),
        xp.max(x, axis=-1, keepdims=True),
    )
    scaled = xp.where(x == peak, 0, (x - peak) / xp.maximum(heat, 0))
    return random.categorical(key, filter_logits(scaled, top_k=top_k, top_p=top_p))
