"""`MultiHeadAttention`."""

from __future__ import annotations

import functools
import math
from typing import Any, overload

from abstract_api import random
from abstract_api._array import namespace as xp
from abstract_api._array.define.arguments import sizes_agree
from abstract_api._array.define.op import tensor_of
from abstract_api._array.nn.attention import attend
from abstract_api._array.tensor import Operand, Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.dims import same
from abstract_api._core.dtypes import DType
from abstract_api._core.promotion import promote
from abstract_api.errors import ArgumentError, DTypeError, ShapeError
from abstract_api.nn._arguments import (
    checked_fraction,
    checked_size,
    parameter_dtype,
    with_features,
)
from abstract_api.nn._layers.dropout import dropout
from abstract_api.nn._layers.key_value_cache import KeyValueCache
from abstract_api.nn._layers.linear import Linear, affine
from abstract_api.nn._modules.module import Module
from abstract_api.nn.init import xavier_uniform

_NAME = "MultiHeadAttention"


class MultiHeadAttention(Module):
    """Attention with `heads` heads over (..., length, width), with torch's parameters.

    The three projections are stacked in `in_proj_weight`, unless keys or values have a width of
    their own. `dropout` is the rate at which attention weights are dropped.
    """

    in_proj_weight: Tensor | None
    q_proj_weight: Tensor | None
    k_proj_weight: Tensor | None
    v_proj_weight: Tensor | None
    in_proj_bias: Tensor | None
    out_proj: Linear
    heads: int
    dropout: float

    def __init__(
        self,
        width: int,
        heads: int,
        *,
        key_width: int | None = None,
        value_width: int | None = None,
        dropout: float = 0.0,
        bias: bool = True,
        dtype: DType | None = None,
        key: Tensor,
    ) -> None:
        width = checked_size(_NAME, "width", width)
        self.heads = checked_size(_NAME, "heads", heads)
        if width % heads:
            raise ArgumentError(f"{_NAME}: {heads} heads must divide the width, {width}")
        self.dropout = checked_fraction(_NAME, "dropout", dropout)
        key_width = width if key_width is None else checked_size(_NAME, "key_width", key_width)
        value_width = (
            key_width if value_width is None else checked_size(_NAME, "value_width", value_width)
        )
        keys, dtype = random.split(key, 4), parameter_dtype(_NAME, dtype)

        def weights(i: int, *shape: int) -> Tensor:
            return xp.astype(xavier_uniform(keys[i], shape, promote(dtype, dt.float32)), dtype)

        if width == key_width == value_width:
            self.in_proj_weight = weights(0, 3 * width, width)
            self.q_proj_weight = self.k_proj_weight = self.v_proj_weight = None
        else:
            self.in_proj_weight = None
            self.q_proj_weight = weights(0, width, width)
            self.k_proj_weight = weights(1, width, key_width)
            self.v_proj_weight = weights(2, width, value_width)
        self.in_proj_bias = xp.zeros(3 * width, dtype=dtype) if bias else None
        out_proj = Linear(width, width, bias=False, dtype=dtype, key=keys[3])
        self.out_proj = out_proj.replace(bias=xp.zeros(width, dtype=dtype) if bias else None)

    @overload
    def __call__(
        self,
        x: Operand,
        context: Operand | None = None,
        values: Operand | None = None,
        *,
        mask: Operand | None = None,
        causal: bool = False,
        cache: None = None,
        key: Tensor | None = None,
    ) -> Tensor: ...

    @overload
    def __call__(
        self,
        x: Operand,
        context: Operand | None = None,
        values: Operand | None = None,
        *,
        mask: Operand | None = None,
        causal: bool = False,
        cache: KeyValueCache,
        key: Tensor | None = None,
    ) -> tuple[Tensor, KeyValueCache]: ...

    def __call__(
        self,
        x: Operand,
        context: Operand | None = None,
        values: Operand | None = None,
        *,
        mask: Operand | None = None,
        causal: bool = False,
        cache: KeyValueCache | None = None,
        key: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, KeyValueCache]:
        """Let `x` attend to `context`, by default itself. `values` are by default the context.

        `mask` and `causal` are as for `nn.attention`; a mask is (queries, keys), or has all the
        axes of (..., heads, queries, keys). With a `cache`, the new keys and values are appended,
        all in it are attended to, and the result is `(y, cache)`. Dropout needs a `key`.
        """
        padded = mask is not None
        q, k, v = (self._split(y) for y in self._projected(x, context, values, padded))
        masks = [] if mask is None else [_checked_mask(tensor_of(mask, q), q)]
        if cache is not None:
            cache = cache.append(k, v)
            capacity, covered = cache.keys.shape[-2], masks[0].shape[-1:] if masks else ()
            if not all(same(n, 1) or sizes_agree(q, [n], [capacity]) for n in covered):
                raise ShapeError(
                    f"{_NAME}: with a cache, a mask covers all its {capacity} positions, unlike a "
                    f"{masks[0].spec}"
                )
            masks.append(cache.mask(q.shape[-2] if causal else 1))
            k, v, causal = cache.keys, cache.values, False
        drop = functools.partial(dropout, rate=self.dropout, key=key)
        is_dropping = key is not None and self.dropout
        y = attend(q, k, v, _combined(masks), causal=causal, dropout=drop if is_dropping else None)
        y = xp.moveaxis(y, -3, -2)
        y = xp.reshape(y, (*y.shape[:-2], self.heads * y.shape[-1]))
        # A user's own layer may have taken the place of the projection.
        if padded and type(out := self.out_proj) is Linear:
            y = affine(y, out.weight, out.bias, padded=True)
        else:
            y = self.out_proj(y)
        return y if cache is None else (y, cache)

    def _projected(
        self, x: Operand, context: Operand | None, values: Operand | None, padded: bool
    ) -> list[Any]:
        stacked, bias = self.in_proj_weight, self.in_proj_bias
        if stacked is not None and context is None and values is None:
            x = with_features(_NAME, x, stacked, ndim=2)
            return list(xp.split(affine(x, stacked, bias, padded=padded), 3, axis=-1))
        context = x if context is None else context
        inputs = x, context, context if values is None else values
        apart: Any = self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        weights = apart if stacked is None else xp.split(stacked, 3)
        biases: Any = [None] * 3 if bias is None else xp.split(bias, 3)
        return [
            affine(with_features(_NAME, y, weight, ndim=2), weight, part, padded=padded)
            for y, weight, part in zip(inputs, weights, biases, strict=True)
        ]

    def _split(self, x: Tensor) -> Tensor:
        """From (..., length, width) to (..., heads, length, size)."""
        shape = *x.shape[:-1], self.heads, x.shape[-1] // self.heads
        return xp.moveaxis(xp.reshape(x, shape), -2, -3)


def _checked_mask(mask: Tensor, queries: Tensor) -> Tensor:
    if mask.dtype is not dt.bool and mask.dtype not in dt.REAL_FLOATING:
        raise DTypeError(f"{_NAME}: a mask is bool or float, not {mask.dtype}; try mask != 0")
    # A mask for each sample would silently be taken as one for each head.
    if mask.ndim > 2 and mask.ndim != queries.ndim:
        raise ShapeError(
            f"{_NAME}: a mask is (queries, keys), or has all {queries.ndim} axes of (..., heads, "
            f"queries, keys), unlike a {mask.spec}. Try mask[:, None]."
        )
    return mask


def _combined(masks: list[Tensor]) -> Tensor | None:
    """One mask for up to two, of which the second is bool."""
    if len(masks) < 2:
        return masks[0] if masks else None
    given, visible = masks
    return given & visible if given.dtype is dt.bool else xp.where(visible, given, -math.inf)
