"""The ops that patterns.py puts in. Where shapes rule out a composite, they do as the file did."""

from __future__ import annotations

import math
from collections.abc import Sequence

from abstract_api import nn
from abstract_api._array import namespace as xp
from abstract_api._array.conversion import widened
from abstract_api._array.define.arguments import checked_axis
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.dims import Size, same
from abstract_api.interop._onnx.element_types import dtype_of
from abstract_api.interop._onnx.ops import activations
from abstract_api.interop._onnx.ops.attention import masked_attention
from abstract_api.interop._onnx.ops.normalization import normalized
from abstract_api.interop._onnx.ops.table import Ints, op_in, register

register("fused.Gelu", activations.Gelu)
register("fused.Silu", nn.silu)
register("fused.Softmax", nn.softmax)
register("fused.LogSoftmax", nn.log_softmax)


@op_in("fused")
def Norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None = None,
    *,
    axes: Ints,
    epsilon: float,
    centred: int,
) -> Tensor:
    listed = sorted({checked_axis("ReduceMean", axis, x.ndim) for axis in axes})
    last = list(range(x.ndim - len(listed), x.ndim))
    if listed == last:
        return normalized(x, weight, bias, len(last), epsilon, bool(centred))
    y = normalized(
        xp.moveaxis(x, tuple(listed), tuple(last)), None, None, len(last), epsilon, bool(centred)
    )
    y = xp.moveaxis(y, tuple(last), tuple(listed))
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


@op_in("fused")
def Attention(
    query: Tensor,
    keys: Tensor,
    value: Tensor,
    mask: Tensor | None,
    bias: Tensor | None = None,
    *,
    scale: float,
    axis: int,
    softmax_opset: int,
    casts: Ints,
    guard: str,
) -> Tensor:
    """`softmax(query @ keys * scale + bias + mask) @ value`.

    `casts` are the types, or 0, of the products, the scores and the weights. `guard` says which
    weights become zeros: those that are "nan", or those of a row that the "mask" hides.
    """
    is_exact = {dtype_of(code) for code in casts if code} <= {query.dtype, widened(query).dtype}
    is_alike = is_exact and query.dtype is value.dtype and query.dtype in dt.REAL_FLOATING
    added = mask if bias is None or mask is None else bias + mask
    if is_alike and _is_attention(query, keys, value, added) and axis in (-1, query.ndim - 1):
        return masked_attention(query, keys.mT, value, added, scale)

    def cast(x: Tensor, stage: int) -> Tensor:
        return xp.astype(x, dtype_of(casts[stage])) if casts[stage] else x

    scores = cast(query @ keys, 0)
    scores = scores if scale == 1 else scores * scale
    scores = scores if bias is None else scores + bias
    scores = cast(scores if mask is None else scores + mask, 1)
    weights = cast(activations.Softmax(scores, axis=axis, opset=softmax_opset), 2)
    if guard == "mask" and mask is not None:
        weights = xp.where(xp.max(mask, axis=-1, keepdims=True) == -math.inf, 0, weights)
    return (xp.where(xp.isnan(weights), 0, weights) if guard == "nan" else weights) @ value


def _is_attention(query: Tensor, keys: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    """Whether these are stacks of matrices, and none of them makes the scores broadcast."""
    if not 2 <= query.ndim == keys.ndim == value.ndim:
        return False

    def widens(shape: Sequence[Size], base: Sequence[Size]) -> bool:
        pairs = zip(reversed(shape), reversed(base), strict=False)
        return len(shape) > len(base) or any(same(b, 1) and not same(a, 1) for a, b in pairs)

    stack, scores = query.shape[:-2], (*query.shape[:-1], keys.shape[-1])
    if mask is not None and widens(mask.shape, scores):
        return False
    return not widens(keys.shape[:-2], stack) and not widens(value.shape[:-2], stack)
