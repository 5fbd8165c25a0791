"""Dropout."""

from __future__ import annotations

from abstract_api import random
from abstract_api._array import namespace as xp
from abstract_api._array.define.op import tensor_of
from abstract_api._array.tensor import Operand, Tensor
from abstract_api.nn._arguments import checked_fraction
from abstract_api.nn._modules.module import Module


def dropout(x: Operand, /, rate: float, key: Tensor | None) -> Tensor:
    """`x` with each element zeroed with probability `rate`, and the rest scaled to make up for it.

    With a key of None, nothing is dropped.
    """
    kept = 1 - checked_fraction("dropout", "rate", rate)
    if key is None or kept == 1:
        return xp.positive(x)
    x = x if isinstance(x, Tensor) else xp.asarray(x, device=tensor_of(key).device)
    with x.device:
        return xp.where(random.bernoulli(key, kept, x.shape), x / (kept or 1), 0)


class Dropout(Module):
    """`nn.dropout` as a layer."""

    rate: float

    def __init__(self, rate: float) -> None:
        self.rate = checked_fraction("Dropout", "rate", rate)

    def __call__(self, x: Operand, key: Tensor | None = None) -> Tensor:
        """`x` with elements dropped, or without a key, as it is."""
        return dropout(x, self.rate, key)
