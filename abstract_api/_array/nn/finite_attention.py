"""Attention of finite operands. The ops take a mask as numbers to add to the scores."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from abstract_api._array import namespace as xp
from abstract_api._array.define.inference import promoting, promoting_each, same_shape
from abstract_api._array.define.op import Op, define
from abstract_api._array.define.rules import Lanes
from abstract_api._array.nn.attention_masks import causal_mask
from abstract_api._array.nn.softmax import SOFTMAX_BACKWARD
from abstract_api._array.reduce.statistics import finite_peak
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.attributes import BOOL, FLOAT
from abstract_api._core.dims import larger
from abstract_api._core.shapes import Shape, check_broadcasts_to, unify
from abstract_api._core.specs import TensorSpec, spec_of
from abstract_api.errors import ArgumentError, ShapeError

_ATTRS = {"causal": BOOL.optional(False), "scale": FLOAT.optional()}


def attention_shape(
    q: TensorSpec, k: TensorSpec, v: TensorSpec, *mask: TensorSpec, **params: Any
) -> Shape:
    """The shape of the result. Raises unless the operands fit together."""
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


def scaled(x: Tensor, scale: float | None) -> Tensor:
    """`x`, whose last axis is that of the queries, times the scale."""
    if scale is not None:
        return x * scale
    size = larger(x.shape[-1], 1)
    if isinstance(size, int):
        return x * (1 / math.sqrt(size))
    return x / xp.sqrt(xp.asarray(size, dtype=x.dtype, device=x.device))


def _backward_shapes(g: TensorSpec, *specs: TensorSpec, **params: Any) -> list[Shape]:
    same_shape(g, spec_of(attention_shape(*specs, **params), g.dtype))
    return [spec.shape for spec in specs[:3]]


def _batch(lanes: Lanes, operands: int) -> Any:
    ndim = len(lanes.signature.inputs[0].shape)
    mask = [lanes.padded(i, ndim) for i in range(operands, len(lanes.inputs))]
    return lanes.again(*map(lanes.spread, range(operands)), *mask)


def define_forward(name: str, inputs: str = "query key value *mask", **record: Any) -> Op:
    """Define an op like attention. All its inputs but the mask have the same batch axes."""
    record.setdefault("shape", attention_shape)
    return define(
        name,
        inputs,
        attrs=_ATTRS,
        dtype=promoting(dt.REAL_FLOATING),
        batch=lambda lanes: _batch(lanes, inputs.count(" ")),
        **record,
    )


def define_backward(name: str, **record: Any) -> Op:
    """Define an op that gives the gradients of the queries, the keys and the values."""
    return define(
        name,
        "g query key value *mask",
        attrs=_ATTRS,
        dtype=promoting_each(dt.REAL_FLOATING, 3),
        shape=_backward_shapes,
        multiple=True,
        batch=lambda lanes: _batch(lanes, 4),
        **record,
    )


def hidden(x: Tensor, fill: float, mask: Sequence[Tensor], causal: bool) -> Tensor:
    """Products of queries and keys, with `fill` for those that are masked, which may overflow."""
    if causal:
        return xp.where(causal_mask(x.shape[-2], x.shape[-1], x), x, fill)
    return xp.where(mask[0] == -math.inf, fill, x) if mask else x


def weights_of(q: Tensor, k: Tensor, *mask: Tensor, causal: bool, scale: float | None) -> Tensor:
    """The softmax of the scores, or zeros for a query that sees nothing."""
    scores = hidden(scaled(q, scale) @ k.mT, -math.inf, mask, causal)
    scores = scores + mask[0] if mask else scores
    powers = xp.exp(scores - finite_peak(scores, -1))
    total = xp.sum(powers, axis=-1, keepdims=True)
    return powers / xp.where(total == 0, 1, total)


def dropped(x: Tensor, kept: Tensor | None) -> Tensor:
    """`x` times the factors of dropout, if there are any."""
    return x if kept is None else x * kept


def gradients_of(
    g: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *mask: Tensor,
    kept: Tensor | None = None,
    **params: Any,
) -> list[Tensor]:
    """The gradients of the queries, the keys, the values and the scores."""
    weights = weights_of(q, k, *mask, **params)
    by_weights = dropped(hidden(g @ v.mT, 0, mask, params["causal"]), kept)
    by_scores = SOFTMAX_BACKWARD(by_weights, weights)
    by_q, by_k = (scaled(x, params["scale"]) for x in (by_scores @ k, by_scores.mT @ q))
    return [by_q, by_k, dropped(weights, kept).mT @ g, by_scores]


FINITE_ATTENTION_BACKWARD = define_backward(
    "finite_attention_backward", decomposition=lambda *xs, **params: gradients_of(*xs, **params)[:3]
)
FINITE_ATTENTION = define_forward(
    "finite_attention",
    decomposition=lambda q, k, v, *mask, **params: weights_of(q, k, *mask, **params) @ v,
)
"""`attention` of finite queries, keys and values, which is all that most fused kernels can do."""
