"""The NumPy kernels for the composites of `ab.nn`, with few calls and few temporaries."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from abstract_api.backend import (
    DType,
    HostArray as Array,
    Kernel,
    Signature,
    check_indices,
    dtypes as dt,
)
from abstract_numpy import _attention, _normalization  # noqa: F401 - they add kernels
from abstract_numpy._fused import fused, row_max, row_sum, scalar, through_softmax
from abstract_numpy._kernels import INTO, KERNELS

# Activations


@functools.cache
def _zeros(dtype: DType) -> Array:
    return np.zeros(1 << 14, dtype.numpy)


@fused("relu")
def _relu(signature: Signature) -> Kernel:
    # Against a single zero, NumPy's maximum does not use its vector loop.
    shape, zeros = signature.inputs[0].shape, _zeros(signature.dtype)
    while math.prod(shape) > zeros.size:
        shape = shape[1:]
    zeros = zeros[: math.prod(shape)].reshape(shape)
    return lambda x, out=None: np.maximum(x, zeros, out=out)


@fused("relu_backward")
def _relu_backward(signature: Signature) -> Kernel:
    zero, shape = scalar(0, signature), signature.outputs[0].shape
    bits = dt.integer_dtype(signature.dtype.bits, signed=True).numpy

    def kernel(g: Array, y: Array, out: Array | None = None) -> Array:
        # np.where branches for each element. Multiplying the bits as ints also masks a NaN.
        result = np.empty(shape, zero.dtype) if out is None else out
        np.multiply(g.view(bits), ~(y <= zero), result.view(bits))
        return result

    return kernel


@fused("sigmoid_backward")
def _sigmoid_backward(signature: Signature) -> Kernel:
    one, half = scalar(1, signature), scalar(0.5, signature)
    return lambda g, x: g * (half / (one + np.cosh(x)))


@fused("tanh_backward")
def _tanh_backward(signature: Signature) -> Kernel:
    def kernel(g: Array, x: Array) -> Any:
        cosh = np.cosh(x)
        return g / cosh / cosh

    return kernel


# Softmax. An infinite or NaN maximum puts NaN in its row's sum, and so in all of the row.


@fused("softmax")
def _softmax(signature: Signature) -> Kernel:
    shape = signature.inputs[0].shape
    peak, total = row_max(shape), row_sum(shape[-1], signature)

    def kernel(x: Array, out: Array | None = None) -> Any:
        y = np.subtract(x, peak(x), out)
        np.exp(y, y)
        y /= total(y)
        return y

    return kernel


def _log_softmax(signature: Signature) -> Kernel:
    shape = signature.inputs[0].shape
    peak, total = row_max(shape), row_sum(shape[-1], signature)
    one = scalar(1, signature)
    starts = np.arange(0, math.prod(shape), shape[-1]).reshape(shape[:-1])

    def kernel(x: Array, out: Array | None = None) -> Any:
        y = np.subtract(x, peak(x), out)
        # The largest exponential is 1. Leaving it out for log1p keeps the small ones' digits.
        powers = np.exp(y, order="C")
        powers.ravel()[starts + y.argmax(-1)] -= one
        y -= np.log1p(total(powers))
        return y

    return kernel


fused("log_softmax")(_log_softmax)


@fused("softmax_backward")
def _softmax_backward(signature: Signature) -> Kernel:
    total = row_sum(signature.inputs[0].shape[-1], signature)
    return lambda g, y: through_softmax(total, g, y)


@fused("log_softmax_backward")
def _log_softmax_backward(signature: Signature) -> Kernel:
    total = row_sum(signature.inputs[0].shape[-1], signature)

    def kernel(g: Array, y: Array) -> Any:
        result = np.exp(y)
        result *= total(g)
        return np.subtract(g, result, result)

    return kernel


# Cross-entropy and pooling, which index by position in flat memory


def _label_offsets(shape: tuple[int, ...]) -> Kernel:
    """The function that checks labels, and finds them in a flattened array of this shape."""
    table = math.prod(shape[:-1]), shape[-1]
    rows = np.arange(table[0]).reshape(shape[:-1])

    def offsets(labels: Array) -> Any:
        try:
            return np.ravel_multi_index((rows, labels), table)
        except ValueError:
            check_indices(table[1:], [labels], from_end=False)
            raise

    return offsets


@fused("cross_entropy")
def _cross_entropy(signature: Signature) -> Kernel:
    log_softmax, offsets = _log_softmax(signature), _label_offsets(signature.inputs[0].shape)

    def kernel(
        logits: Array, labels: Array, counted: Array | None = None, out: Array | None = None
    ) -> tuple[Array, Array]:
        logs = log_softmax(logits, out)
        if counted is not None:
            logs[~counted] = -math.log(logs.shape[-1])
        return -logs.take(offsets(labels)), logs

    return kernel


@fused("cross_entropy_backward")
def _cross_entropy_backward(signature: Signature) -> Kernel:
    offsets = _label_offsets(signature.inputs[1].shape)

    def kernel(g: Array, logs: Array, labels: Array, out: Array | None = None) -> Any:
        # Where the label's probability is near 1, exp(log) - 1 would cancel.
        labelled = offsets(labels)
        at_labels = np.expm1(logs.take(labelled))
        result = np.exp(logs, out if out is logs and logs.flags.c_contiguous else None, order="C")
        result.ravel()[labelled] = at_labels
        result *= g[..., None]
        return result

    return kernel


@fused("max_pool_backward")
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


@KERNELS.register("checked_index")
def _checked_index(index: Array, *, size: int) -> Array:
    check_indices([size], [index], from_end=False)
    return np.array(index)


_TAKE_OUT = "relu relu_backward softmax log_softmax cross_entropy cross_entropy_backward"
INTO.specialize(*_TAKE_OUT.split(), dtypes=dt.WIDE_REAL_FLOATING)(KERNELS.find)
