"""Shifting and scaling the input of a norm, so that torch's kernel gets it right.

On the CPU the statistics show when that is needed, and when even that leaves the work to the
decomposition. A GPU would have to stall to show them, so there it is always done.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from abstract_api.backend import Signature, dtypes as dt
from abstract_torch._device import TorchDevice
from abstract_torch._kernels.nn.registration import Pair
from abstract_torch._kernels.pointwise import Pointwise

RANGE = 32
"""The kernels take the cube of a deviation, which in float32 must be within `2 ** RANGE` of 1."""


def _conditioned(pair: Pair, axis: tuple[int, ...]) -> Pair:
    """After a shift and a scale. Both are exact, and leave ordinary values as they are."""

    def condition(x: Tensor) -> tuple[Tensor, Tensor]:
        low, high = x.amin(axis, True), x.amax(axis, True)
        shift, scale = _shift_and_scale(low, high, 8 * RANGE if x.itemsize == 8 else RANGE)
        return (x - shift) * scale, scale

    def saving(x: Tensor, *others: Tensor) -> Any:
        x, scale = condition(x)
        found = pair.saving(x, *others)
        return found and (found[0], (found[1], x, scale))

    def backward(kept: Any, g: Tensor, _: Tensor, weight: Tensor) -> Any:
        saved, x, scale = kept
        by_x, by_weight = pair.backward(saved, g, x, weight)
        return by_x * scale, by_weight

    return Pair(lambda x, *others: pair.result(condition(x)[0], *others), saving, backward)


def _scale(peak: Tensor, greatest: Any) -> Tensor:
    """What is scaled down stays so large that `eps` does not count beside it."""
    exponent = (greatest - peak.log2()).floor()
    return torch.where(exponent < 0, exponent, 0.0).exp2()


def _shift_and_scale(low: Tensor, high: Tensor, greatest: Any) -> tuple[Tensor, Tensor]:
    nearest = torch.where(low > 0, low, torch.where(high < 0, high, 0.0))
    shift = torch.where(high - low <= nearest.abs(), nearest, 0.0)
    above, below = high - shift, shift - low
    return shift, _scale(torch.where(above > below, above, below), greatest)


@Pointwise
def _centred(x: Tensor, low: Tensor, high: Tensor, greatest: Tensor) -> Tensor:
    shift, scale = _shift_and_scale(low, high, greatest)
    return (x - shift) * scale


@Pointwise
def _centred_gradient(g: Tensor, low: Tensor, high: Tensor, greatest: Tensor) -> Tensor:
    return g * _shift_and_scale(low, high, greatest)[1]


@Pointwise
def _scaled(x: Tensor, low: Tensor, high: Tensor, greatest: Tensor) -> Tensor:
    return x * _scale(torch.where(high > -low, high, -low), greatest)


def _conditioned_on_gpu(pair: Pair, axis: tuple[int, ...], greatest: Tensor, centred: bool) -> Pair:
    """The same in two launches, and one for the gradient."""
    forward, backward = (_centred, _centred_gradient) if centred else (_scaled, _scaled)

    def ends(x: Tensor) -> Any:
        if len(axis) == 1:
            return *torch.aminmax(x, dim=axis[0], keepdim=True), greatest
        return x.amin(axis, True), x.amax(axis, True), greatest

    def saving(x: Tensor, *others: Tensor) -> Any:
        x = forward(x, *(found := ends(x)))
        y, saved = pair.saving(x, *others)
        return y, (saved, x, found)

    def pulling(kept: Any, g: Tensor, _: Tensor, weight: Tensor) -> Any:
        saved, x, found = kept
        by_x, by_weight = pair.backward(saved, g, x, weight)
        return backward(by_x, *found), by_weight

    return Pair(lambda x, *others: pair.result(forward(x, *ends(x)), *others), saving, pulling)


def on_gpu(
    pair: Pair, axis: tuple[int, ...], signature: Signature, context: TorchDevice, centred: bool
) -> Pair:
    """`pair`, with its input scaled, and if `centred` also shifted."""
    if signature.dtype is dt.float16:  # The kernels compute it in float32, which is enough.
        return pair
    greatest = 8 * RANGE if signature.dtype is dt.float64 else RANGE
    return _conditioned_on_gpu(pair, axis, context.scalar(greatest, signature.dtype), centred)


def guarded(pair: Pair, axis: tuple[int, ...], signature: Signature, context: TorchDevice) -> Pair:
    """`pair`, with its input conditioned: on a GPU always, and on the CPU if it declines it."""
    if not context.on_host:
        return on_gpu(pair, axis, signature, context, True)
    conditioned = _conditioned(pair, axis)

    def result(*arrays: Tensor) -> Any:
        return conditioned.result(*arrays) if (y := pair.result(*arrays)) is None else y

    def saving(*arrays: Tensor) -> Any:
        for way in pair, conditioned:
            if found := way.saving(*arrays):
                return found[0], functools.partial(way.backward, found[1])
        return None

    return Pair(result, saving, lambda backward, *arrays: backward(*arrays))
