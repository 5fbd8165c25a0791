"""The NumPy kernels for the composites of `ab.nn`, with few calls and few temporaries.

Rows lie along the last axis. Other axes, and empty arrays, are left to the decompositions.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from abstract_api.backend import (
    LONGEST_PLAIN_SUM,
    OPS,
    DType,
    HostArray as Array,
    Kernel,
    Signature,
    TensorSpec,
    check_indices,
    dtypes as dt,
)
from abstract_numpy._kernels import INTO, KERNELS

_LONGEST_SHORT_ROW = 48
_FEWEST_KEYS_TO_CUT = 128
_Maker = Callable[[Signature], Kernel]


def _fused(name: str) -> Callable[[_Maker], _Maker]:
    """A decorator for the function that makes an op's kernel."""

    def decorate(make: _Maker) -> _Maker:
        @KERNELS.specialize(name, dtypes=dt.WIDE_REAL_FLOATING)
        def specialize(signature: Signature, context: object) -> Kernel | None:
            last = len(signature.inputs[0].shape) - 1
            empty = any(0 in spec.shape for spec in signature.inputs + signature.outputs)
            return None if empty or signature.params.get("axis", last) != last else make(signature)

        return make

    return decorate


def _scalar(value: float, signature: Signature) -> Array:
    """NumPy takes a 0-d array faster than a Python number."""
    return np.array(value, signature.dtype.numpy)


# NumPy starts its inner loop afresh for each row, which for short rows costs more than the work.


def _row_sum(size: int, signature: Signature) -> Kernel:
    """The function that adds up each row of this size, and keeps the axis."""
    if size > LONGEST_PLAIN_SUM:
        # NumPy adds pairwise only along contiguous memory.
        return lambda x: np.add.reduce(np.ascontiguousarray(x), -1, keepdims=True)
    ones = np.ones((size, 1), signature.dtype.numpy)
    is_matrix = len(signature.inputs[0].shape) == 2 and size > 1
    return operator.methodcaller("dot", ones) if is_matrix else lambda x: x @ ones


def _row_max(shape: tuple[int, ...]) -> Kernel:
    """The function that finds the maximum of each row of this shape, and keeps the axis."""
    size, kept = shape[-1], (*shape[:-1], 1)
    if size > min(_LONGEST_SHORT_ROW, math.prod(kept)):
        return lambda x: np.maximum.reduce(x, -1, keepdims=True)
    if len(shape) == 2:
        return lambda x: np.maximum.reduce(x.T.copy())[:, None]
    return lambda x: np.maximum.reduce(x.reshape(-1, size).T.copy()).reshape(kept)


# Activations


@functools.cache
def _zeros(dtype: DType) -> Array:
    return np.zeros(1 << 14, dtype.numpy)


@_fused("relu")
def _relu(signature: Signature) -> Kernel:
    # Against a single zero, NumPy's maximum does not use its vector loop.
    shape, zeros = signature.inputs[0].shape, _zeros(signature.dtype)
    while math.prod(shape) > zeros.size:
        shape = shape[1:]
    zeros = zeros[: math.prod(shape)].reshape(shape)
    return lambda x, out=None: np.maximum(x, zeros, out=out)


@_fused("relu_backward")
def _relu_backward(signature: Signature) -> Kernel:
    zero, shape = _scalar(0, signature), signature.outputs[0].shape
    bits = dt.integer_dtype(signature.dtype.bits, signed=True).numpy

    def kernel(g: Array, y: Array, out: Array | None = None) -> Array:
        # np.where branches for each element. A product of the bits keeps NaN out, as it does.
        result = np.empty(shape, zero.dtype) if out is None else out
        np.multiply(g.view(bits), ~(y <= zero), result.view(bits))
        return result

    return kernel


@_fused("sigmoid_backward")
def _sigmoid_backward(signature: Signature) -> Kernel:
    one, half = _scalar(1, signature), _scalar(0.5, signature)
    return lambda g, x: g * (half / (one + np.cosh(x)))


@_fused("tanh_backward")
def _tanh_backward(signature: Signature) -> Kernel:
    def kernel(g: Array, x: Array) -> Any:
        cosh = np.cosh(x)
        return g / cosh / cosh

    return kernel


# Softmax. An infinite or NaN maximum puts NaN in its row's sum, and so in all of the row.


@_fused("softmax")
def _softmax(signature: Signature) -> Kernel:
    shape = signature.inputs[0].shape
    peak, total = _row_max(shape), _row_sum(shape[-1], signature)

    def kernel(x: Array, out: Array | None = None) -> Any:
        y = np.subtract(x, peak(x), out)
        np.exp(y, y)
        y /= total(y)
        return y

    return kernel


@_fused("log_softmax")
def _log_softmax(signature: Signature) -> Kernel:
    shape = signature.inputs[0].shape
    peak, total = _row_max(shape), _row_sum(shape[-1], signature)

    def kernel(x: Array, out: Array | None = None) -> Any:
        y = np.subtract(x, peak(x), out)
        y -= np.log(total(np.exp(y)))
        return y

    return kernel


def _through_softmax(total: Kernel, g: Array, y: Array) -> Any:
    result = g * y
    np.subtract(g, total(result), result)
    result *= y
    return result


@_fused("softmax_backward")
def _softmax_backward(signature: Signature) -> Kernel:
    total = _row_sum(signature.inputs[0].shape[-1], signature)
    return lambda g, y: _through_softmax(total, g, y)


@_fused("log_softmax_backward")
def _log_softmax_backward(signature: Signature) -> Kernel:
    total = _row_sum(signature.inputs[0].shape[-1], signature)

    def kernel(g: Array, y: Array) -> Any:
        result = np.exp(y)
        result *= total(g)
        return np.subtract(g, result, result)

    return kernel


# Cross-entropy and pooling, which index by position in flat memory


def _label_places(shape: tuple[int, ...]) -> Kernel:
    """The function that checks labels, and finds them in a flattened array of this shape."""
    table = math.prod(shape[:-1]), shape[-1]
    rows = np.arange(table[0]).reshape(shape[:-1])

    def places(labels: Array) -> Any:
        try:
            return np.ravel_multi_index((rows, labels), table)
        except ValueError:
            check_indices(table[1:], [labels], from_end=False)
            raise

    return places


@_fused("cross_entropy")
def _cross_entropy(signature: Signature) -> Kernel:
    log_softmax, places = _log_softmax(signature), _label_places(signature.inputs[0].shape)

    def kernel(
        logits: Array, labels: Array, counted: Array | None = None, out: Array | None = None
    ) -> tuple[Array, Array]:
        logs = log_softmax(logits, out)
        if counted is not None:
            logs[~counted] = -math.log(logs.shape[-1])
        return -logs.take(places(labels)), logs

    return kernel


@_fused("cross_entropy_backward")
def _cross_entropy_backward(signature: Signature) -> Kernel:
    places, one = _label_places(signature.inputs[1].shape), _scalar(1, signature)

    def kernel(g: Array, logs: Array, labels: Array, out: Array | None = None) -> Any:
        result = np.exp(logs, out if out is logs and logs.flags.c_contiguous else None, order="C")
        result.ravel()[places(labels)] -= one
        result *= g[..., None]
        return result

    return kernel


@_fused("max_pool_backward")
def _max_pool_backward(signature: Signature) -> Kernel:
    shape = signature.params["shape"]
    table = math.prod(shape[:2]), math.prod(shape[2:])

    def kernel(g: Array, positions: Array) -> Array:
        # np.add.at is quick only with a single index.
        index = np.arange(table[0])[:, None], positions.reshape(table[0], -1)
        check_indices(table[1:], index[1:])
        result = np.zeros(shape, g.dtype)
        np.add.at(result.ravel(), np.ravel_multi_index(index, table, "wrap").ravel(), g.ravel())
        return result

    return kernel


# Normalisation


def _standardizing(signature: Signature) -> tuple[Kernel, Kernel]:
    """The functions that give the rows' means, and the standardised rows and their deviations."""
    size = signature.inputs[0].shape[-1]
    total, count = _row_sum(size, signature), _scalar(size, signature)
    eps = _scalar(signature.params["eps"], signature)

    def mean(x: Array) -> Any:
        return total(x) / count

    def standardized(x: Array) -> tuple[Array, Array]:
        y = x - mean(x)
        deviation = np.sqrt(mean(y * y) + eps)
        y /= deviation
        return y, deviation

    return mean, standardized


@_fused("layer_norm")
def _layer_norm(signature: Signature) -> Kernel:
    _, standardized = _standardizing(signature)

    def kernel(x: Array, weight: Array, bias: Array) -> Any:
        y = standardized(x)[0]
        y *= weight
        y += bias
        return y

    return kernel


def _column_sum(spec: TensorSpec) -> Kernel:
    op = OPS["sum"]
    found = KERNELS.find(op.resolve((spec,), op.bind({"axis": range(len(spec.shape) - 1)})), None)
    assert found is not None
    return found


@_fused("layer_norm_backward")
def _layer_norm_backward(signature: Signature) -> Kernel:
    (mean, standardized), by_column = _standardizing(signature), _column_sum(signature.inputs[0])

    def kernel(g: Array, x: Array, weight: Array) -> tuple[Array, Array]:
        y, deviation = standardized(x)
        h = g * y
        by_weight = by_column(h)
        h *= weight
        y *= mean(h)
        np.multiply(g, weight, h)
        h -= mean(h)
        h -= y
        h /= deviation
        return h, by_weight

    return kernel


# Attention


def _scale(signature: Signature) -> Array:
    scale, size = signature.params["scale"], signature.inputs[1].shape[-1]
    return _scalar(1 / math.sqrt(size) if scale is None else scale, signature)


def _weighing(signature: Signature, keys: int | None) -> Kernel:
    """The function that gives the attention weights, for this many keys or for any number."""
    scale, causal = _scale(signature), signature.params["causal"]
    lowest, one = _scalar(np.finfo(scale.dtype).min, signature), _scalar(1, signature)
    size = keys or LONGEST_PLAIN_SUM + 1
    peak, total = _row_max((*signature.inputs[0].shape[:-1], size)), _row_sum(size, signature)

    def weights(q: Array, k: Array, *mask: Array) -> Any:
        scores = (q * scale) @ k.mT
        if causal:
            np.copyto(scores, -np.inf, where=~np.tri(size, dtype=bool))
        elif mask:
            scores += mask[0]
        # The bounds matter only to a row of -inf alone, which they turn into zeros.
        scores -= np.maximum(peak(scores), lowest)
        np.exp(scores, scores)
        scores /= np.maximum(total(scores), one)
        return scores

    return weights


@_fused("attention")
def _attention(signature: Signature) -> Kernel:
    _, key, _, *masks = signature.inputs
    keys = key.shape[-2]
    if not (
        masks
        and keys >= _FEWEST_KEYS_TO_CUT
        and masks[0].shape[-1:] == (keys,)
        and 8 * math.prod(masks[0].shape) <= math.prod(key.shape)
    ):
        weights = _weighing(signature, keys)
        return lambda q, k, v, *mask: weights(q, k, *mask) @ v
    weights = _weighing(signature, None)

    def up_to_the_last_seen(q: Array, k: Array, v: Array, mask: Array) -> Any:
        # A glance at a small mask saves reading the empty part of a cache.
        seen = (mask != -np.inf).reshape(-1, keys).any(0)
        end = keys - seen[::-1].argmax()
        return weights(q, k[..., :end, :], mask[..., :end]) @ v[..., :end, :]

    return up_to_the_last_seen


@_fused("attention_backward")
def _attention_backward(signature: Signature) -> Kernel:
    keys, scale = signature.inputs[2].shape[-2], _scale(signature)
    weigh, total = _weighing(signature, keys), _row_sum(keys, signature)

    def kernel(g: Array, q: Array, k: Array, v: Array, *mask: Array) -> tuple[Array, ...]:
        weights = weigh(q, k, *mask)
        by_scores = _through_softmax(total, (g * scale) @ v.mT, weights)
        return by_scores @ k, by_scores.mT @ q, weights.mT @ g

    return kernel


_TAKE_OUT = "relu relu_backward softmax log_softmax cross_entropy cross_entropy_backward"
INTO.specialize(*_TAKE_OUT.split(), dtypes=dt.WIDE_REAL_FLOATING)(KERNELS.find)
