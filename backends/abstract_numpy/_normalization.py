"""The NumPy kernels for the norms. They leave a large offset or range to the decomposition."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from abstract_api.backend import OPS, HostArray as Array, Kernel, Signature
from abstract_numpy._fused import checked, row_sum, scalar
from abstract_numpy._kernels import KERNELS

_MAX_OFFSET = 8
"""In standard deviations. A mean that is further from 0 loses more than a few bits."""
_MIN_EPS = 2.0**-64
"""The smallest `eps` beside which squares that underflow do not matter."""


def _sum(signature: Signature, axis: Iterable[int], *, keepdims: bool) -> Kernel:
    op = OPS["sum"]
    attrs = op.bind({"axis": tuple(axis), "keepdims": keepdims})
    found = KERNELS.find(op.resolve(signature.inputs[:1], attrs), None)
    assert found is not None
    return found


class _Norm:
    """The kernels for one use of a norm, or of its backward op."""

    def __init__(self, signature: Signature) -> None:
        name, shape = signature.op.name, signature.inputs[0].shape
        by_channel = name.startswith("batch_norm")
        own = 1 if by_channel else len(shape) - 1
        others = [i for i in range(len(shape)) if i != own]
        self._centred = not name.startswith("rms_norm")
        self._spread = -1, *[1] * (len(shape) - 1 - own)
        self._across = _sum(signature, others, keepdims=False)
        self._eps = scalar(signature.params["eps"], signature)
        if by_channel:
            self._total = _sum(signature, others, keepdims=True)
        else:
            self._total = row_sum(shape[-1], signature)
        self._count = scalar(math.prod(shape) // shape[1] if by_channel else shape[-1], signature)

    def _mean(self, x: Array) -> Any:
        return self._total(x) / self._count

    def _standardized(self, x: Array) -> tuple[Array, Array] | None:
        """`x` standardized, and its standard deviations. None if the decomposition must do it."""
        y = x - (mean := self._mean(x)) if self._centred else x
        deviation = np.sqrt(self._mean(y * y) + self._eps)
        if not deviation.max() < math.inf:
            return None
        if self._centred and (np.abs(mean) / deviation).max() > _MAX_OFFSET:
            return None
        return np.divide(y, deviation, y if self._centred else None), deviation

    def forward(self, x: Array, weight: Array, *bias: Array) -> Array | None:
        if (found := self._standardized(x)) is None:
            return None
        y = found[0]
        y *= weight.reshape(self._spread)
        if bias:
            y += bias[0].reshape(self._spread)
        return y

    def backward(self, g: Array, x: Array, weight: Array) -> tuple[Array, Array] | None:
        if (found := self._standardized(x)) is None:
            return None
        (y, deviation), weight = found, weight.reshape(self._spread)
        h = g * y
        by_weight = self._across(h)
        h *= weight
        y *= self._mean(h)
        np.multiply(g, weight, h)
        if self._centred:
            h -= self._mean(h)
        h -= y
        h /= deviation
        return h, by_weight


@checked(*(f"{kind}_norm{end}" for kind in ("layer", "rms", "batch") for end in ("", "_backward")))
def _norm(signature: Signature) -> Kernel | None:
    if signature.params["eps"] < _MIN_EPS:
        return None
    norm = _Norm(signature)
    return norm.backward if signature.op.multiple else norm.forward
