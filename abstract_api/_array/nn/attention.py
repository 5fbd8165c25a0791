"""Scaled dot-product attention, in which a NaN or an infinity does not cross the mask."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from abstract_api._array import namespace as xp
from abstract_api._array.conversion import widened
from abstract_api._array.define.elementwise import sum_to
from abstract_api._array.define.inference import same_shape
from abstract_api._array.define.op import common_dtype, tensors_of
from abstract_api._array.define.rules import ForwardStep, or_zeros
from abstract_api._array.nn.attention_masks import Visibility, causal_mask, finite_part
from abstract_api._array.nn.finite_attention import (
    FINITE_ATTENTION,
    FINITE_ATTENTION_BACKWARD,
    attention_shape,
    define_backward,
    define_forward,
    dropped,
    gradients_of,
    hidden,
    scaled,
    weights_of,
)
from abstract_api._array.nn.softmax import SOFTMAX_BACKWARD
from abstract_api._array.reduce.statistics import finite_peak
from abstract_api._array.tensor import Operand, Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.default_float import as_floating
from abstract_api._core.dims import same
from abstract_api._core.dtypes import DType
from abstract_api._core.promotion import promote
from abstract_api._core.shapes import Shape
from abstract_api._core.specs import TensorSpec, spec_of
from abstract_api.errors import DTypeError, ShapeError


def _attention(q: Tensor, k: Tensor, v: Tensor, *mask: Tensor, **params: Any) -> Tensor:
    y = FINITE_ATTENTION(*map(finite_part, (q, k, v)), *mask, **params)
    return Visibility(q, k, mask, params["causal"]).marked(y, v)


def _backward(g: Tensor, q: Tensor, k: Tensor, v: Tensor, *mask: Tensor, **params: Any) -> Any:
    found = FINITE_ATTENTION_BACKWARD.outputs(*map(finite_part, (g, q, k, v)), *mask, **params)
    return Visibility(q, k, mask, params["causal"]).marked_gradients(g, v, found)


def _unfused_vjp(
    g: Tensor, inputs: Sequence[Tensor], kept: Tensor | None, params: Mapping[str, Any]
) -> list[Tensor]:
    """The cotangents of the queries, the keys, the values and the mask."""
    q, k, v, *mask = map(widened, inputs)
    found = gradients_of(*map(finite_part, (widened(g), q, k, v)), *mask, kept=kept, **params)
    found = Visibility(q, k, mask, params["causal"]).marked_gradients(g, v, found)
    pairs = zip(found, inputs, strict=False)
    return [xp.astype(sum_to(slope, x), x.dtype, copy=False) for slope, x in pairs]


def _vjp(step: ForwardStep, g: Tensor) -> Sequence[Tensor | None]:
    if any(step.wanted[3:]):
        return _unfused_vjp(g, step.inputs, None, step.params)
    return [*ATTENTION_BACKWARD.outputs(g, *step.inputs, **step.params), None][: len(step.inputs)]


def _tangent(
    tangents: Sequence[Tensor | None],
    inputs: Sequence[Tensor],
    kept: Tensor | None,
    params: Mapping[str, Any],
) -> Tensor:
    """The jvp. Transposing the vjp would take a NaN in a tangent across the mask."""
    given = [widened(or_zeros(t, x)) for t, x in zip(tangents, inputs, strict=True)]
    (q, k, v, *mask), (tq, tk, tv, *of_mask) = map(widened, inputs), given
    tainted = Visibility(q, k, mask, params["causal"]).tainted_queries([q, tq], [k, v, tk, tv])
    q, k, v, tq, tk, tv = map(finite_part, (q, k, v, tq, tk, tv))
    weights, scale = weights_of(q, k, *mask, **params), params["scale"]
    of_scores = sum(of_mask, scaled(tq, scale) @ k.mT + scaled(q, scale) @ tk.mT)
    of_weights = SOFTMAX_BACKWARD(hidden(of_scores, 0, mask, params["causal"]), weights)
    found = dropped(of_weights, kept) @ v + dropped(weights, kept) @ tv
    return xp.astype(xp.where(tainted, math.nan, found), inputs[0].dtype, copy=False)


# Their decompositions only mask, so need no float32: the finite op's kernel gets 16-bit floats.
ATTENTION_BACKWARD = define_backward("attention_backward", decomposition=_backward, widens=False)
ATTENTION = define_forward(
    "attention",
    vjp=_vjp,
    jvp=lambda step, *tangents: [_tangent(tangents, step.inputs, None, step.params)],
    decomposition=_attention,
    widens=False,
)


# With dropout


def _dropout_shape(
    q: TensorSpec, k: TensorSpec, v: TensorSpec, kept: TensorSpec, *mask: TensorSpec, **params: Any
) -> Shape:
    shape = attention_shape(q, k, v, *mask, **params)
    same_shape(kept, spec_of((*q.shape[:-1], k.shape[-2]), kept.dtype))
    return shape


def _with_dropout(
    q: Tensor, k: Tensor, v: Tensor, kept: Tensor, *mask: Tensor, **params: Any
) -> Tensor:
    y = (weights_of(finite_part(q), finite_part(k), *mask, **params) * kept) @ finite_part(v)
    return Visibility(q, k, mask, params["causal"]).marked(y, v)


def _dropout_vjp(step: ForwardStep, g: Tensor) -> list[Tensor | None]:
    q, k, v, kept, *mask = step.inputs
    found = _unfused_vjp(g, [q, k, v, *mask], kept, step.params)
    return [*found[:3], None, *found[3:]]


def _dropout_jvp(step: ForwardStep, *tangents: Tensor | None) -> list[Tensor]:
    q, k, v, kept, *mask = step.inputs
    return [_tangent(tangents[:3] + tangents[4:], [q, k, v, *mask], kept, step.params)]


DROPOUT_ATTENTION = define_forward(
    "dropout_attention",
    "query key value kept *mask",
    shape=_dropout_shape,
    vjp=_dropout_vjp,
    jvp=_dropout_jvp,
    decomposition=_with_dropout,
)
"""`attention` whose weights are multiplied by `kept`, which derivatives take as a constant."""


def attention(
    query: Operand,
    key: Operand,
    value: Operand,
    /,
    *,
    mask: Operand | None = None,
    causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """`softmax(scale * query @ key.mT) @ value`, for shapes `(..., length, size)` that broadcast.

    `scale` is `1 / sqrt(size)` by default. A bool `mask` is true where a query may look, and a
    float one is added to the scores. With `causal`, a query sees no later key, and the last query
    is level with the last key. A query that sees nothing gives zeros. A key or a value that is
    hidden, by False, -inf or `causal`, has no effect even if it is NaN.

    The axis before the length is the heads. Keys and values may have fewer than the queries: each
    then serves a run of neighbouring query heads, and is not repeated in memory.
    """
    return attend(query, key, value, mask, causal=causal, scale=scale)


def attend(
    query: Operand,
    key: Operand,
    value: Operand,
    mask: Operand | None,
    *,
    causal: bool,
    scale: float | None = None,
    dropout: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """`attention`, where `dropout` turns ones into the factors of the weights."""
    *operands, given = tensors_of((query, key, value, query if mask is None else mask))
    if min(x.ndim for x in operands) < 2:
        specs = ", ".join(str(x.spec) for x in operands)
        raise ShapeError(f"attention: takes shapes (..., length, size), not {specs}")
    if (run := _heads_per_key(*operands)) > 1 and dropout is None:
        return _grouped(run, operands, None if mask is None else given, causal, scale)
    batch = xp.broadcast_shapes(*(x.shape[:-2] for x in operands))
    q, k, v = (
        x
        if len(x.shape[:-2]) == len(batch) and all(map(same, x.shape, batch))
        else xp.broadcast_to(x, batch + x.shape[-2:])
        for x in operands
    )
    dtype, bias = as_floating(common_dtype(operands)), []
    if mask is not None or (causal and not same(q.shape[-2], k.shape[-2])):
        bias, causal = [_bias(None if mask is None else given, q, k, dtype, causal)], False
    if dropout is None:
        y = ATTENTION(q, k, v, *bias, causal=causal, scale=scale)
    else:
        shape = *q.shape[:-1], k.shape[-2]
        kept = dropout(xp.ones(shape, dtype=promote(dtype, dt.float32), device=q.device))
        y = DROPOUT_ATTENTION(q, k, v, kept, *bias, causal=causal, scale=scale)
    return y if y.dtype is dtype else xp.astype(y, dtype)


def _heads_per_key(q: Tensor, k: Tensor, v: Tensor) -> int:
    """How many query heads share each key head. It is 1 where broadcasting is all that it takes."""
    ours, theirs, of_values = (x.shape[-3] if x.ndim > 2 else None for x in (q, k, v))
    if (
        type(ours) is not int
        or type(theirs) is not int
        or theirs != of_values
        or not 0 < theirs < ours
    ):
        return 1
    if ours % theirs:
        raise ShapeError(
            f"attention: the heads of the keys {k.spec} must divide those of the queries {q.spec}"
        )
    return ours // theirs


def _grouped(
    run: int, operands: Sequence[Tensor], mask: Tensor | None, causal: bool, scale: float | None
) -> Tensor:
    """The queries of a run of heads become more rows for their one key head."""
    q, k, v = operands
    heads, length = q.shape[-3:-1]

    def folded(x: Tensor) -> Tensor:
        return xp.reshape(x, (*x.shape[:-3], x.shape[-3] // run, run * length, x.shape[-1]))

    if causal and not same(length, 1):
        mask = _bias(mask, q, k, as_floating(common_dtype([q, k, v])), causal)
    if mask is not None:
        mask = mask[(None,) * (3 - mask.ndim)]
        own, rows, columns = mask.shape[-3:]
        if not (same(own, 1) and same(rows, 1)):
            wanted = *mask.shape[:-3], run if same(own, 1) else heads, length, columns
            mask = folded(xp.broadcast_to(mask, wanted))
    y = attend(folded(q), k, v, mask, causal=False, scale=scale)
    return xp.reshape(y, (*y.shape[:-3], heads, length, y.shape[-1]))


def _bias(mask: Tensor | None, q: Tensor, k: Tensor, dtype: DType, causal: bool) -> Tensor:
    """What is added to the scores. It has their dtype, or float32 if 16 bits would round it."""
    bias = xp.zeros((), dtype=dtype, device=q.device)
    if mask is not None and mask.dtype is dt.bool:
        bias = xp.where(mask, bias, -math.inf)
    elif mask is not None:
        if mask.dtype not in dt.REAL_FLOATING:
            raise DTypeError(f"attention: a mask is bool or float, not {mask.dtype}; try mask != 0")
        bias = mask
    if causal:
        bias = xp.where(causal_mask(q.shape[-2], k.shape[-2], q), bias, -math.inf)
    if mask is None or mask.dtype is dt.bool:
        return bias
    if bias.ndim:
        # Softmax ignores this shift. Without it, a row of -1e9 would swamp a fused kernel's sums.
        # Beyond 32 the subtraction is exact for the elements that matter. Other rows need no shift.
        peak = finite_peak(bias, -1)
        bias = bias - xp.where(xp.abs(peak) > 32, peak, 0)
    return xp.astype(bias, dtype if bias.dtype is dtype else promote(dtype, dt.float32), copy=False)
