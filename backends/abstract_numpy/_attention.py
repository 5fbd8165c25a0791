"""The NumPy kernels for attention. They leave to the decomposition what is not finite."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from abstract_api.backend import (
    LONGEST_PLAIN_SUM,
    HostArray as Array,
    Kernel,
    Signature,
    TensorSpec,
    dtypes as dt,
)
from abstract_numpy._fused import checked, row_max, row_sum, scalar, through_softmax

_MIN_KEYS_TO_CUT = 128
_LONGEST_PLAIN_PRODUCT = 4096


def _is_finite(x: Array) -> bool:
    """Whether all elements are finite. A sum that overflows gives a false negative."""
    return math.isfinite(np.add.reduce(x, None))


def _product(a: Array, b: Array) -> Any:
    """`a @ b`. BLAS may add all the terms sequentially, so it gets the halves of a long one."""
    if a.shape[-1] <= _LONGEST_PLAIN_PRODUCT:
        return a @ b
    half = a.shape[-1] // 2
    return _product(a[..., :half], b[..., :half, :]) + _product(a[..., half:], b[..., half:, :])


def _scale(signature: Signature) -> Array:
    scale, size = signature.params["scale"], signature.inputs[1].shape[-1]
    return scalar(1 / math.sqrt(size) if scale is None else scale, signature)


def _weights_kernel(signature: Signature, keys: int | None) -> Kernel:
    """A kernel for the attention weights, which may decline. `keys` of None is any number."""
    scale, causal = _scale(signature), signature.params["causal"]
    lowest, one = scalar(np.finfo(scale.dtype).min, signature), scalar(1, signature)
    size = keys or LONGEST_PLAIN_SUM + 1
    peak, total = row_max((*signature.inputs[0].shape[:-1], size)), row_sum(size, signature)

    def weights(q: Array, k: Array, *mask: Array) -> Any:
        scores = (q * scale) @ k.mT
        if not _is_finite(scores):
            return None
        if causal:
            np.copyto(scores, -np.inf, where=~np.tri(size, dtype=bool))
        elif mask:
            scores += mask[0]
        # The two clamps turn a row that is all -inf into zeros, and change no other.
        scores -= np.maximum(peak(scores), lowest)
        np.exp(scores, scores)
        scores /= np.maximum(total(scores), one)
        return scores

    return weights


def _forward(signature: Signature) -> Kernel:
    _, key, _, *masks = signature.inputs
    keys = key.shape[-2]
    cuts = (
        masks
        and keys >= _MIN_KEYS_TO_CUT
        and masks[0].shape[-1:] == (keys,)
        and 8 * math.prod(masks[0].shape) <= math.prod(key.shape)
    )
    weigh = _weights_kernel(signature, None if cuts else keys)

    def kernel(q: Array, k: Array, v: Array, *mask: Array) -> Any:
        if (weights := weigh(q, k, *mask)) is None:
            return None
        return y if _is_finite(y := _product(weights, v)) else None

    def without_masked_tail(q: Array, k: Array, v: Array, mask: Array) -> Any:
        # Drop the trailing keys that no query sees, such as the empty part of a cache.
        seen = (mask != -np.inf).reshape(-1, keys).any(0)
        end = keys - seen[::-1].argmax()
        return kernel(q, k[..., :end, :], v[..., :end, :], mask[..., :end])

    return without_masked_tail if cuts else kernel


def _backward(signature: Signature) -> Kernel:
    keys, scale = signature.inputs[2].shape[-2], _scale(signature)
    weigh, total = _weights_kernel(signature, keys), row_sum(keys, signature)

    def kernel(g: Array, q: Array, k: Array, v: Array, *mask: Array) -> Any:
        if (weights := weigh(q, k, *mask)) is None:
            return None
        by_scores = through_softmax(total, (g * scale) @ v.mT, weights)
        if not _is_finite(by_q := _product(by_scores, k)):
            return None
        return by_q, _product(by_scores.mT, q), _product(weights.mT, g)

    return kernel


@checked("attention", "attention_backward", dtypes=dt.REAL_FLOATING)
def _attention(signature: Signature) -> Kernel:
    op, dtype = signature.op, signature.dtype
    make = _backward if op.multiple else _forward
    if dtype not in dt.HALF:
        return make(signature)
    specs = tuple(TensorSpec(spec.shape, dt.float32) for spec in signature.inputs)
    wide = make(op.resolve(specs, signature.attrs))

    def by_float32(*arrays: Array) -> Any:
        if (found := wide(*[x.astype(np.float32) for x in arrays])) is None:
            return None
        return [x.astype(dtype.numpy) for x in found] if op.multiple else found.astype(dtype.numpy)

    return by_float32
