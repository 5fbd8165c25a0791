"""Samplers of bools, integers and orders."""

from __future__ import annotations

from typing import Any

import numpy as np

from abstract_api._array import namespace as xp
from abstract_api._array.define.arguments import checked_axis, checked_count, sizes_agree
from abstract_api._array.index.gathering import zero_if
from abstract_api._array.shape.manipulation import ShapeLike
from abstract_api._array.tensor import Operand, Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.default_float import default_float
from abstract_api._core.dims import Dim, Size, bounds, larger, same, smaller
from abstract_api._core.dtypes import DType
from abstract_api._core.shapes import Shape, element_count
from abstract_api.errors import ArgumentError, DTypeError, RangeError, ShapeError
from abstract_api.random._arguments import (
    beside,
    checked_dtype,
    checked_key,
    checked_shape,
    is_number,
)
from abstract_api.random._continuous import drawn_in, gumbel, unit
from abstract_api.random._keys import bits, split

# Sorting by 32 random bits leaves ties in order. Above each of these sizes, which are the cube
# roots of 1, 2**32 and 2**64, one more sort is needed to make that unlikely.
_SORT_AGAIN_ABOVE = 1, 1625, 2_642_245


def bernoulli(key: Tensor, p: Any = 0.5, shape: ShapeLike | None = None) -> Tensor:
    """Bools that are True with probability `p`."""
    key = checked_key("bernoulli", key)
    if is_number(p) and not 0 <= p <= 1:
        raise ArgumentError(f"random.bernoulli: `p` must be from 0 to 1, not {p}")
    chance = beside(key, "bernoulli", "p", p, default_float() if is_number(p) else None)
    sizes = checked_shape("bernoulli", shape, p=chance.shape)
    return unit(key, sizes, drawn_in(chance.dtype)) < chance


def categorical(
    key: Tensor, logits: Operand, axis: int = -1, shape: ShapeLike | None = None
) -> Tensor:
    """Indices along `axis`, drawn with the probabilities `softmax(logits, axis)`.

    `shape` is by default that of the other axes, which must broadcast to it. A logit of -inf is
    never drawn, unless all are.
    """
    key = checked_key("categorical", key)
    scores = beside(key, "categorical", "logits", logits, None)
    axis = checked_axis("random.categorical", axis, scores.ndim)
    count, batch = scores.shape[axis], scores.shape[:axis] + scores.shape[axis + 1 :]
    if same(count, 0):
        raise ShapeError(f"random.categorical: axis {axis} of {scores.spec} is empty")
    sizes = checked_shape("categorical", shape, logits=batch)
    place = axis + len(sizes) - len(batch)
    noise = gumbel(key, (*sizes[:place], count, *sizes[place:]), drawn_in(scores.dtype))
    # Large logits would round the noise away.
    scores = xp.astype(scores, noise.dtype)
    top = xp.max(scores, axis=axis, keepdims=True)
    return xp.argmax(noise + (scores - xp.where(xp.isfinite(top), top, 0)), axis=place)


def randint(
    key: Tensor, shape: ShapeLike, minval: Operand, maxval: Operand, dtype: DType = dt.int64
) -> Tensor:
    """Integers from `minval` up to but not including `maxval`, all equally likely.

    Tensor bounds are clipped to the dtype, and raise `IndexingError` if they leave no integer.
    """
    key, dtype = checked_key("randint", key), checked_dtype("randint", dtype, dt.INTEGRAL)
    low, too_high = _bound(key, "minval", minval, dtype)
    high, beyond = _bound(key, "maxval", maxval, dtype)
    numbers = [int(bound) for bound in (minval, maxval) if isinstance(bound, int | np.integer)]
    if len(numbers) == 2 and numbers[0] >= numbers[1]:
        raise ArgumentError(f"random.randint: needs minval < maxval, not {minval} and {maxval}")
    sizes = checked_shape("randint", shape, minval=low.shape, maxval=high.shape)

    start = xp.astype(low, dt.uint64)
    span = xp.astype(high, dt.uint64) - start + xp.astype(beyond, dt.uint64)
    if len(numbers) < 2:
        fault = (
            f"random.randint: there is no {dtype} from `minval` to below `maxval` to draw. "
            "Make sure that minval < maxval in every element, as with ab.maximum."
        )
        start = start + xp.astype(zero_if(~too_high & ((high > low) | beyond), fault), dt.uint64)
    # Twice the bits of the result make the bias of reducing them negligible.
    word = dt.uint64 if dtype.bits == 64 else dt.uint32
    upper, lower = (xp.astype(bits(part, sizes, word), dt.uint64) for part in split(key))
    offset = _below(upper, lower, span) if word is dt.uint64 else (upper << 32 | lower) % span
    return xp.astype(start + offset, dtype)


def _bound(key: Tensor, argument: str, value: Any, dtype: DType) -> tuple[Tensor, Tensor]:
    """A bound of `randint` clipped to `dtype`, and whether it was above the dtype's range."""
    least, greatest = dt.integer_range(dtype)
    if isinstance(value, int | np.integer):
        number = int(value)
        if not least <= number <= greatest + (argument == "maxval"):
            raise RangeError(f"random.randint: {argument}={number} is out of range for {dtype}")
        clipped = xp.asarray(min(number, greatest), dtype=dtype, device=key.device)
        return clipped, xp.asarray(number > greatest, device=key.device)
    bound = beside(key, "randint", argument, value, None)
    if bound.dtype not in dt.INTEGRAL:
        raise DTypeError(f"random.randint: `{argument}` must be integers, not {bound.dtype}")
    own = dt.integer_range(bound.dtype)
    least, greatest = max(least, own[0]), min(greatest, own[1])
    return xp.astype(xp.clip(bound, least, greatest), dtype), bound > greatest


def _below(upper: Tensor, lower: Tensor, span: Tensor) -> Tensor:
    """A 128-bit number in two words, reduced to below `span`, of which 0 stands for 2**64."""
    shift = (2**64 - 1) % span + 1
    remainder = (upper % span * shift + lower % span) % span
    # `remainder` overflows for a span over 2**32. Then take the top word of number * span.
    middle = upper * span
    carry = xp.astype(middle + _high_product(lower, span) < middle, dt.uint64)
    scaled = _high_product(upper, span) + carry
    return xp.where(span == 0, lower, xp.where(span <= 2**32, remainder, scaled))


def _high_product(a: Tensor, b: Tensor) -> Tensor:
    """The top 64 bits of the product of two uint64s."""
    half = 2**32 - 1
    a0, a1, b0, b1 = a & half, a >> 32, b & half, b >> 32
    cross = a1 * b0 + (a0 * b0 >> 32)
    return a1 * b1 + (cross >> 32) + (a0 * b1 + (cross & half) >> 32)


def permutation(key: Tensor, x: Operand, axis: int = 0) -> Tensor:
    """`x` with its slices along `axis` in a random order. An int `x` stands for `arange(x)`."""
    key = checked_key("permutation", key)
    if is_number(x) or isinstance(x, Dim):
        checked_axis("random.permutation", axis, 1)
        return _order(key, checked_count("random.permutation", "x", x))
    items = beside(key, "permutation", "x", x, None)
    axis = checked_axis("random.permutation", axis, items.ndim)
    return xp.take(items, _order(key, items.shape[axis]), axis=axis)


def _order(key: Tensor, size: Size) -> Tensor:
    order = xp.arange(size, device=key.device)
    for limit in _SORT_AGAIN_ABOVE:
        if bounds(size)[1] <= limit:
            break
        key, part = split(key)
        shuffled = xp.take(order, xp.argsort(bits(part, (size,))))
        if isinstance(size, Dim):
            shuffled = xp.where(xp.asarray(size, device=key.device) > limit, shuffled, order)
        order = shuffled
    return order


def choice(
    key: Tensor,
    a: Operand,
    shape: ShapeLike = (),
    replace: bool = True,
    p: Operand | None = None,
    axis: int = 0,
) -> Tensor:
    """Slices of `a` along `axis`, or integers below it, drawn evenly or with the weights `p`.

    Weights that are negative, or too few above 0 to draw from, raise `IndexingError`.
    """
    key, sizes = checked_key("choice", key), checked_shape("choice", shape)
    items = (
        None
        if is_number(a) or isinstance(a, Dim) or getattr(a, "shape", None) == ()
        else beside(key, "choice", "a", a, None)
    )
    if items is None:
        count = checked_count("random.choice", "a", a)
    else:
        count = items.shape[checked_axis("random.choice", axis, items.ndim)]
    draws = element_count(sizes)
    if bounds(count - (smaller(draws, 1) if replace else draws))[1] < 0:
        raise ArgumentError(f"random.choice: cannot draw {draws} of {count}, with {replace=}")
    if p is not None:
        picks = _weighted(key, beside(key, "choice", "p", p, None), count, sizes, replace)
    elif replace:
        picks = randint(key, sizes, 0, larger(count, 1))
    else:
        picks = xp.reshape(_order(key, count)[:draws], sizes)
    return picks if items is None else xp.take(items, picks, axis=axis)


def _weighted(key: Tensor, p: Tensor, count: Size, sizes: Shape, replace: bool) -> Tensor:
    if not sizes_agree(p, p.shape, [count]):
        raise ShapeError(f"random.choice: `p` needs the shape ({count},), not {p.shape}")
    p, draws = xp.astype(xp.stop_gradient(p), drawn_in(p.dtype)), element_count(sizes)
    is_enough = xp.count_nonzero(p) >= (1 if replace else draws)
    fault = "random.choice: `p` must be finite and not negative, with enough above 0 to draw from"
    zero = zero_if((p >= 0) & xp.isfinite(p) & is_enough, fault)
    if not replace:
        best = xp.top_k(gumbel(key, p.shape, p.dtype) + xp.log(p), draws).indices
        return xp.reshape(best, sizes) + zero
    totals = xp.cumulative_sum(p)
    return xp.searchsorted(totals, totals[-1] * (1 - unit(key, sizes, p.dtype))) + zero
