"""Attention on a GPU, where a NaN or an infinity must not cross the mask and no value can be read.

The fused kernel gets zeros in place of all that is not finite, and the results that depend on such
an element are marked afterwards. The decomposition of `attention` does the same for any mask. This
does it in a few launches, for `causal`, for no mask, and for one that is the same for every query.
Operands have the shape (batch, length, heads, size) here, as layers lay them out in memory.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, where
from torch.nn import functional

from abstract_api.backend import Signature, dtypes as dt
from abstract_torch._device import TorchDevice
from abstract_torch._kernels.nn.efficient_attention import efficient_pair
from abstract_torch._kernels.nn.registration import Pair, recorded, recorded_vjp
from abstract_torch._kernels.pointwise import Pointwise

# The bits of the positive numbers that are normal and finite in both 16-bit formats
_MIN_NORMAL_BITS = 0x0400
_MAX_POSITIONS = 0x7C00 - _MIN_NORMAL_BITS


def _peaks(x: Tensor, out: Tensor | None = None) -> Tensor:
    """For each row, a number that is finite only if the row is, and 0 only if it is all zeros."""
    return torch.linalg.vector_norm(x, math.inf, -1, True, out=out)  # type: ignore[no-any-return]


def _stacked_peaks(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """`_peaks` of three tensors of one shape, in one launch if they are views of one buffer."""
    gap = k.storage_offset() - q.storage_offset()
    is_alike = all(
        x.untyped_storage() is q.untyped_storage() and x.stride() == q.stride() for x in (k, v)
    )
    if is_alike and 0 <= gap == v.storage_offset() - k.storage_offset():
        return _peaks(q.as_strided((3, *q.shape), (gap, *q.stride())))
    stacked = q.new_empty((3, *q.shape[:-1], 1))
    for x, out in zip((q, k, v), stacked, strict=True):
        _peaks(x, out)
    return stacked


def _finite(x: Tensor) -> Tensor:
    return where(x.isfinite(), x, 0.0)


def _mark(v: Tensor, key_peak: Tensor) -> Tensor:
    """The NaN or infinity that a key and its value add to a query that sees them, or else 0."""
    return where(key_peak.isfinite(), where(v.isfinite(), 0.0, v), math.nan)


@Pointwise
def _finite_part(x: Tensor) -> Tensor:
    return _finite(x)


@Pointwise
def _finite_operands(q: Tensor, k: Tensor, v: Tensor, key_peak: Tensor) -> Any:
    return _finite(q), _finite(k), _finite(v), _mark(v, key_peak)


@Pointwise
def _visible_part(k: Tensor, bias: Tensor) -> Tensor:
    """A hidden key is dropped whole, as its score could overflow and cancel the mask's -inf."""
    return where(bias == -math.inf, 0.0, _finite(k))


@Pointwise
def _visible_values(v: Tensor, key_peak: Tensor, bias: Tensor) -> Any:
    is_hidden = bias == -math.inf
    return where(is_hidden, 0.0, _finite(v)), where(is_hidden, 0.0, _mark(v, key_peak))


@Pointwise
def _marked(y: Tensor, marks: Tensor, query_peak: Tensor, top_bias: Tensor) -> Tensor:
    is_spoilt = ~query_peak.isfinite() & (top_bias != -math.inf)
    return where(is_spoilt, math.nan, where(marks == 0, y, marks))


def _taint_level(g_peak: Tensor, q_peak: Tensor, k_peak: Tensor, v_peak: Tensor) -> Tensor:
    """For each query: 2 if its weights are not finite, 1 if only their gradient is not, or 0."""
    is_sound = g_peak.isfinite() & q_peak.isfinite() & k_peak.isfinite()
    taint = where(is_sound, where(v_peak.isfinite(), 0.0, 1.0), 2.0)
    return where(g_peak == 0, g_peak, taint)


@Pointwise
def _taint(g_peak: Tensor, q_peak: Tensor, k_peak: Tensor, v_peak: Tensor, top: Tensor) -> Tensor:
    return where(top == -math.inf, 0.0, _taint_level(g_peak, q_peak, k_peak, v_peak))


@Pointwise
def _tainted_positions(
    g_peak: Tensor, q_peak: Tensor, k_peak: Tensor, v_peak: Tensor, position: Tensor, level: Tensor
) -> Tensor:
    return where(_taint_level(g_peak, q_peak, k_peak, v_peak) > level, position, 0.0)


@Pointwise
def _marked_gradient(x: Tensor, taint: Tensor) -> Tensor:
    return where(taint > 0, math.nan, x)


@Pointwise
def _marked_by_key(x: Tensor, taint: Tensor, least: Tensor, bias: Tensor) -> Tensor:
    return where((least <= taint) & (bias != -math.inf), math.nan, x)


@Pointwise
def _marked_gradients(
    q: Tensor, k: Tensor, v: Tensor, own: Tensor, position: Tensor, last_k: Tensor, last_v: Tensor
) -> Any:
    nan = math.nan
    return (
        where(own > 0, nan, q),
        where(position <= last_k, nan, k),
        where(position <= last_v, nan, v),
    )


def _positions(length: int, like: Tensor) -> Tensor:
    """A rising positive number for each token. 16-bit floats lack the integers, so use bits."""
    numbers = torch.arange(_MIN_NORMAL_BITS, _MIN_NORMAL_BITS + length, device=like.device)
    positions = numbers.short().view(like.dtype) if like.itemsize == 2 else numbers.to(like.dtype)
    return positions.view(-1, 1, 1)


def _causal(fused: Pair, zero: Tensor, length: int) -> Pair:
    positions, levels = _positions(length, zero), torch.stack([zero, zero + 1])

    def forward(attend: Any, q: Tensor, k: Tensor, v: Tensor) -> Any:
        peaks = _stacked_peaks(q, k, v)
        *finite, marks = _finite_operands(q, k, v, peaks[1])
        y, saved = attend(*finite)
        return _marked(y, marks.cumsum(1), peaks[0], zero), (saved, peaks)

    def backward(kept: Any, g: Tensor, *operands: Tensor) -> Any:
        saved, peaks = kept
        seen = peaks[1:].cummax(2)[0]
        tainted = _tainted_positions(_peaks(g), peaks[0], *seen, positions, levels)
        # A key's gradient is NaN if any query at or after it is tainted, so find the last one.
        last = tainted.amax(1, True).split(1, -1)
        gradients = fused.backward(saved, _finite_part(g), *operands)
        return _marked_gradients(*gradients, tainted[..., :1], positions, *last)

    return _pair_of(fused, forward, backward)


def _by_key(fused: Pair, zero: Tensor) -> Pair:
    one, two = zero + 1, zero + 2

    def forward(attend: Any, q: Tensor, k: Tensor, v: Tensor, *mask: Tensor) -> Any:
        bias = mask[0].permute(0, 3, 1, 2) if mask else zero
        peaks, top = (_peaks(q), _peaks(k)), bias.amax(1, True) if mask else zero
        values, marks = _visible_values(v, peaks[1], bias)
        y, saved = attend(_finite_part(q), _visible_part(k, bias), values, *mask)
        marks = marks.sum(1, True)
        return _marked(y, marks, peaks[0], top), (saved, peaks, marks, bias, top)

    def backward(kept: Any, g: Tensor, *operands: Tensor) -> Any:
        saved, (q_peak, k_peak), marks, bias, top = kept
        seen = where(bias == -math.inf, 0.0, k_peak).amax(1, True)
        own = _taint(_peaks(g), q_peak, seen, _peaks(marks), top)
        theirs = own.amax(1, True)
        q, k, v = fused.backward(saved, _finite_part(g), *operands)
        by_key = (_marked_by_key(x, theirs, least, bias) for x, least in ((k, one), (v, two)))
        return _marked_gradient(q, own), *by_key

    return _pair_of(fused, forward, backward)


def _pair_of(fused: Pair, forward: Any, backward: Any) -> Pair:
    def result(*arrays: Tensor) -> Any:
        return forward(lambda *finite: (fused.result(*finite), None), *arrays)[0]

    return Pair(result, lambda *arrays: forward(fused.saving, *arrays), backward)


def _any_kernel(causal: bool, scale: float) -> Pair:
    """For a device other than CUDA, torch chooses."""

    def result(q: Tensor, k: Tensor, v: Tensor, *mask: Tensor) -> Tensor:
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        bias = mask[0] if mask else None
        y = functional.scaled_dot_product_attention(q, k, v, bias, is_causal=causal, scale=scale)
        return y.transpose(1, 2)

    return Pair(result, lambda *arrays: recorded(result, 3, arrays), recorded_vjp)


def _in_layout(pair: Pair, shape: tuple[int, ...]) -> Pair:
    """`pair`, for operands with the batch axes of `shape`, and then a length and a size."""

    def in_four(x: Tensor) -> Tensor:
        x = x[(None,) * (max(len(shape), 4) - x.ndim)]
        return x.expand(*shape[:-3], *x.shape[-3:]).flatten(0, -4) if len(shape) > 4 else x

    def inward(count: int, arrays: tuple[Tensor, ...]) -> list[Tensor]:
        return [x.transpose(1, 2) if i < count else x for i, x in enumerate(map(in_four, arrays))]

    def outward(x: Tensor) -> Tensor:
        return x.transpose(1, 2).reshape(*shape[:-2], x.shape[1], x.shape[3])

    def saving(*arrays: Tensor) -> Any:
        y, saved = pair.saving(*inward(3, arrays))
        return outward(y), saved

    def backward(saved: Any, *arrays: Tensor) -> Any:
        return list(map(outward, pair.backward(saved, *inward(4, arrays))))

    return Pair(lambda *arrays: outward(pair.result(*inward(3, arrays))), saving, backward)


def gpu_pair(signature: Signature, context: TorchDevice, *, is_finite: bool) -> Pair | None:
    """The kernels for `attention`, or for `finite_attention`. None leaves it to be decomposed."""
    q, k, v, *mask = signature.inputs[signature.op.multiple :]
    causal, scale = signature.params["causal"], signature.params["scale"]
    scale = 1 / math.sqrt(q.shape[-1]) if scale is None else scale
    if scale <= 0:  # The kernels mask by scaling -inf.
        return None
    if context.has_efficient_attention:
        pair = efficient_pair(signature, scale)
    else:  # An older GPU gets the decomposition.
        pair = None if context.is_cuda else _any_kernel(causal, scale)
    if pair is not None and not is_finite:
        length = k.shape[-2]
        if causal and (k is not v or (signature.dtype in dt.HALF and length > _MAX_POSITIONS)):
            return None
        if mask and mask[0].shape[-2:-1] not in ((), (1,)):
            return None
        zero = context.scalar(0.0, signature.dtype)
        pair = _causal(pair, zero, length) if causal else _by_key(pair, zero)
    return pair and _in_layout(pair, q.shape)
