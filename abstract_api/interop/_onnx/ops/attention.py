"""Attention and rotary embeddings."""

from __future__ import annotations

import math
from typing import Any

from abstract_api import nn
from abstract_api._array import namespace as xp
from abstract_api._array.conversion import widened
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.dims import same
from abstract_api.interop._onnx.element_types import CODES
from abstract_api.interop._onnx.ops.table import Tensors, chosen, op


def split_heads(x: Tensor, heads: int) -> Tensor:
    """(batch, length, heads * size) as (batch, heads, length, size)."""
    return xp.swapaxes(xp.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), 1, 2)


def merge_heads(x: Tensor) -> Tensor:
    return xp.flatten(xp.swapaxes(x, 1, 2), 2)


def masked_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None
) -> Tensor:
    """`nn.attention`, where a float mask is added to the scores with the rounding that this has.

    A row of the mask that is all -3e38, as for a padded query, swamps its scores, so that every
    key gets the same weight. `nn.attention` would not round them away, unless they were zero.
    """
    if mask is not None and mask.dtype is not dt.bool and mask.ndim and not same(mask.shape[-1], 0):
        peaks = xp.abs(xp.max(mask, axis=-1, keepdims=True))
        query = query * xp.astype(peaks < 32 / xp.finfo(mask.dtype).eps, query.dtype)
    return nn.attention(query, key, value, mask=mask, scale=scale)


def _restricted(mask: Tensor | None, allowed: Tensor) -> Tensor:
    if mask is None:
        return allowed
    return mask & allowed if mask.dtype is dt.bool else xp.where(allowed, mask, -math.inf)


@op
def Attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    key_counts: Tensor | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    q_num_heads: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    qk_matmul_output_mode: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
    opset: int,
    output_count: int,
) -> Tensors:
    is_merged = query.ndim == 3
    if is_merged:
        query = split_heads(query, q_num_heads)
        key, value = split_heads(key, kv_num_heads), split_heads(value, kv_num_heads)
    offset: Any = 0
    if past_key is not None and past_value is not None:
        offset = past_key.shape[2]
        key, value = xp.concat([past_key, key], axis=2), xp.concat([past_value, value], axis=2)
    rows, columns = query.shape[2], key.shape[2]

    if mask is not None:
        mask = mask if mask.dtype is dt.bool else xp.astype(mask, query.dtype, copy=False)
        if opset >= 24 and mask.ndim and not same(mask.shape[-1], columns):
            widths = [*[(0, 0)] * (mask.ndim - 1), (0, columns - mask.shape[-1])]
            mask = xp.pad(
                mask, widths, constant_values=False if mask.dtype is dt.bool else -math.inf
            )
    if key_counts is not None:
        counts = key_counts[:, None, None, None]
        mask, offset = _restricted(mask, xp.arange(columns) < counts), counts - rows
    left, right = left_window_size, 0 if is_causal else right_window_size
    is_plain = softcap <= 0 and output_count < 4 and softmax_precision != CODES["float64"]
    if is_plain and mask is None and (left, right) == (-1, 0) and same(offset + rows, columns):
        y = nn.attention(query, key, value, causal=True, scale=scale)
        return merge_heads(y) if is_merged else y, key, value

    for bound, sign in [(left, -1), (right, 1)]:
        if bound >= 0:
            ahead = xp.arange(columns) - (xp.arange(rows)[:, None] + offset)
            mask = _restricted(mask, sign * ahead <= bound)
    if is_plain:
        y = masked_attention(query, key, value, mask, scale)
        return merge_heads(y) if is_merged else y, key, value

    dtype = dt.float64 if softmax_precision == CODES["float64"] else widened(query).dtype
    run = int(query.shape[1] // key.shape[1])
    keys, values = (xp.astype(xp.repeat(x, run, axis=1), dtype) for x in (key, value))
    stages = _stages(xp.astype(query, dtype), keys, mask, scale, softcap)
    shown = chosen("qk_matmul_output_mode", qk_matmul_output_mode, dict(enumerate(stages)))
    y = xp.astype(stages[-1] @ values, query.dtype)
    return merge_heads(y) if is_merged else y, key, value, xp.astype(shown, query.dtype)


def _stages(
    query: Tensor, key: Tensor, mask: Tensor | None, scale: float | None, softcap: float
) -> Tensors:
    """The scores as they are at first, capped, masked, and as weights."""
    scores = query @ key.mT * (int(query.shape[-1]) ** -0.5 if scale is None else scale)
    masked = capped = softcap * xp.tanh(scores / softcap) if softcap > 0 else scores
    if mask is not None:
        masked = xp.where(mask, capped, -math.inf) if mask.dtype is dt.bool else capped + mask
    is_blind = xp.all(masked == -math.inf, axis=-1, keepdims=True)
    return scores, capped, masked, xp.where(is_blind, 0, nn.softmax(xp.where(is_blind, 0, masked)))


@op
def RotaryEmbedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = split_heads(x, num_heads) if x.ndim == 3 else x
    half = (rotary_embedding_dim or heads.shape[-1]) // 2
    cos, sin = ((t if positions is None else t[positions])[:, None, :, :half] for t in (cos, sin))
    if interleaved:
        a, b = heads[..., 0 : 2 * half : 2], heads[..., 1 : 2 * half : 2]
    else:
        a, b = heads[..., :half], heads[..., half : 2 * half]
    turned = xp.stack([a * cos - b * sin, a * sin + b * cos], axis=-1 if interleaved else -2)
    y = xp.concat([xp.flatten(turned, 3), heads[..., 2 * half :]], axis=-1)
    return merge_heads(y) if x.ndim == 3 else y
