"""Scaled dot-product attention. The ops take a mask as numbers to add to the scores."""

from __future__ import annotations

import math
from typing import Any

from abstract_api._array import namespace as xp
from abstract_api._array.cumulative import same_shape
from abstract_api._array.elementwise import sum_to
from abstract_api._array.op import common_dtype, define, promoting, promoting_each, tensors_of
from abstract_api._array.rules import Lanes, Step
from abstract_api._array.softmax import SOFTMAX_BACKWARD
from abstract_api._array.statistics import finite_peak
from abstract_api._array.tensor import Operand, Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.attributes import BOOL, FLOAT
from abstract_api._core.dims import larger, same
from abstract_api._core.promotion import floating_dtype
from abstract_api._core.shapes import Shape, check_broadcasts_to, unify
from abstract_api._core.specs import TensorSpec, spec_of
from abstract_api.errors import ArgumentError, DTypeError, ShapeError

_ATTRS = {"causal": BOOL.optional(False), "scale": FLOAT.optional()}


def _shape(q: TensorSpec, k: TensorSpec, v: TensorSpec, *mask: TensorSpec, **params: Any) -> Shape:
    fault = f"the query {q}, the key {k} and the value {v} do not fit together"
    if not 2 <= len(q.shape) == len(k.shape) == len(v.shape):
        raise ShapeError(fault)
    first = *q.shape[:-2], q.shape[-1], *k.shape[:-1]
    if None in map(unify, first, (*k.shape[:-2], k.shape[-1], *v.shape[:-1])):
        raise ShapeError(fault)
    if len(mask) > 1 or (params["causal"] and (mask or unify(q.shape[-2], k.shape[-2]) is None)):
        raise ArgumentError("takes one mask, or else `causal` with as many queries as keys")
    for spec in mask:
        check_broadcasts_to(spec.shape, (*q.shape[:-1], k.shape[-2]))
    return *q.shape[:-1], v.shape[-1]


def causal_mask(queries: Any, keys: Any, like: Tensor) -> Tensor:
    """Which keys each query sees, if the last query is level with the last key."""
    rows, columns = (xp.arange(size, device=like.device) for size in (queries, keys))
    return xp.less_equal(columns, xp.add(rows, keys - queries)[:, None])


def _scaled(x: Tensor, scale: float | None) -> Tensor:
    """`x`, whose last axis is that of the queries, times the scale."""
    if scale is not None:
        return x * scale
    size = larger(x.shape[-1], 1)
    if isinstance(size, int):
        return x * (1 / math.sqrt(size))
    return x / xp.sqrt(xp.asarray(size, dtype=x.dtype, device=x.device))


def _weights(q: Tensor, k: Tensor, *mask: Tensor, causal: bool, scale: float | None) -> Tensor:
    scores = _scaled(q, scale) @ k.mT
    if causal:
        scores = xp.where(causal_mask(q.shape[-2], k.shape[-2], q), scores, -math.inf)
    scores = scores + mask[0] if mask else scores
    powers = xp.exp(scores - finite_peak(scores, -1))
    total = xp.sum(powers, axis=-1, keepdims=True)
    return powers / xp.where(total == 0, 1, total)


def _backward(g: Tensor, q: Tensor, k: Tensor, v: Tensor, *mask: Tensor, **params: Any) -> Any:
    weights = _weights(q, k, *mask, **params)
    by_scores, scale = SOFTMAX_BACKWARD(g @ v.mT, weights), params["scale"]
    return _scaled(by_scores @ k, scale), _scaled(by_scores.mT @ q, scale), weights.mT @ g


def _backward_shapes(g: TensorSpec, *specs: TensorSpec, **params: Any) -> list[Shape]:
    same_shape(g, spec_of(_shape(*specs, **params), g.dtype))
    return [spec.shape for spec in specs[:3]]


def _batch(lanes: Lanes, operands: int) -> Any:
    ndim = len(lanes.signature.inputs[0].shape)
    mask = [lanes.padded(i, ndim) for i in range(operands, len(lanes.inputs))]
    return lanes.again(*map(lanes.spread, range(operands)), *mask)


ATTENTION_BACKWARD = define(
    "attention_backward",
    "g query key value *mask",
    attrs=_ATTRS,
    dtype=promoting_each(dt.REAL_FLOATING, 3),
    shape=_backward_shapes,
    multiple=True,
    batch=lambda lanes: _batch(lanes, 4),
    decomposition=_backward,
)


def _vjp(step: Step, g: Tensor) -> list[Tensor | None]:
    q, k, v, *mask = step.inputs
    found: list[Tensor | None] = list(ATTENTION_BACKWARD.outputs(g, *step.inputs, **step.params))
    if not mask or not step.wanted[3]:
        return found + [None] * len(mask)
    by_scores = SOFTMAX_BACKWARD(g @ v.mT, _weights(q, k, *mask, **step.params))
    return [*found, sum_to(by_scores, mask[0])]


ATTENTION = define(
    "attention",
    "query key value *mask",
    attrs=_ATTRS,
    dtype=promoting(dt.REAL_FLOATING),
    shape=_shape,
    vjp=_vjp,
    batch=lambda lanes: _batch(lanes, 3),
    decomposition=lambda q, k, v, *mask, **params: _weights(q, k, *mask, **params) @ v,
)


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
    is level with the last key. A query that sees nothing gives zeros.
    """
    *operands, given = tensors_of((query, key, value, query if mask is None else mask))
    if min(x.ndim for x in operands) < 2:
        specs = ", ".join(str(x._handle.spec) for x in operands)
        raise ShapeError(f"attention: takes shapes (..., length, size), not {specs}")
    batch = xp.broadcast_shapes(*(x.shape[:-2] for x in operands))
    q, k, v = (
        x
        if len(x.shape[:-2]) == len(batch) and all(map(same, x.shape, batch))
        else xp.broadcast_to(x, batch + x.shape[-2:])
        for x in operands
    )
    if mask is None and (not causal or same(q.shape[-2], k.shape[-2])):
        return ATTENTION(q, k, v, causal=causal, scale=scale)

    dtype = floating_dtype(common_dtype(operands))
    bias = xp.zeros((), dtype=dtype, device=q.device)
    if mask is not None and given.dtype is dt.bool:
        bias = xp.where(given, bias, -math.inf)
    elif mask is not None:
        if given.dtype not in dt.REAL_FLOATING:
            raise DTypeError(
                f"attention: a mask is bool or float, not {given.dtype}; try mask != 0"
            )
        bias = xp.astype(given, dtype, copy=False)
    if causal:
        bias = xp.where(causal_mask(q.shape[-2], k.shape[-2], q), bias, -math.inf)
    if mask is not None and given.dtype is not dt.bool and bias.ndim:
        # Softmax ignores this shift. Without it, a row of -1e9 would swamp a fused kernel's sums.
        bias = bias - finite_peak(bias, -1)
    return ATTENTION(q, k, v, bias, scale=scale)
