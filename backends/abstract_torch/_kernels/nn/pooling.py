"""The torch kernels for pooling."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from abstract_api.backend import LONGEST_PLAIN_SUM, Kernel, Signature, check_indices, dtypes as dt
from abstract_torch._device import TorchDevice
from abstract_torch._kernels.basic import KERNELS

aten = torch.ops.aten


def _arguments(signature: Signature, whole: Any, pooled: Any) -> tuple[Any, ...] | None:
    """torch's window, stride, padding and `ceil_mode` for pooling one shape to the other, if any.

    Padding never counts, so that after an axis matters only for the number of windows. torch's
    kernels have two axes or three, so a single one gets another before it.
    """
    window, stride, before = (signature.params[name] for name in ("window", "stride", "before"))
    axes = list(zip(whole[2:], window, stride, before, strict=True))
    if 0 in whole or any(2 * pad > span or n < span for n, span, _, pad in axes):
        return None
    # torch reads each window sequentially: slow if many overlap, and for a sum inaccurate.
    overlaps = math.prod(-(-span // step) for _, span, step, _ in axes)
    if (math.prod(window) if signature.op.name == "avg_pool" else overlaps) > LONGEST_PLAIN_SUM:
        return None
    down = tuple((n + 2 * pad - span) // step + 1 for n, span, step, pad in axes)
    up = tuple(
        min(-((span - n - 2 * pad) // step) + 1, -(-(n + pad) // step))
        for n, span, step, pad in axes
    )
    if pooled[2:] not in (down, up):
        return None
    if len(axes) == 1:
        window, stride, before = (1, *window), (1, *stride), (0, *before)
    return window, stride, before, pooled[2:] != down


@KERNELS.specialize("max_pool", dtypes=dt.REAL_FLOATING)
def _max_pool(signature: Signature, context: TorchDevice) -> Kernel | None:
    whole = signature.inputs[0].shape
    if signature.dtype in dt.HALF and context.on_host:
        return None
    if (arguments := _arguments(signature, whole, signature.outputs[0].shape)) is None:
        return None
    *geometry, ceil_mode = arguments
    pool = getattr(aten, f"max_pool{len(geometry[0])}d_with_indices").default

    def kernel(x: Tensor) -> Any:
        # With the channels last, CUDA gives position 0 for a window of nothing but -inf.
        x = x if context.on_host else x.contiguous()
        if len(whole) > 3:
            return pool(x, *geometry, 1, ceil_mode)
        return tuple(y[:, :, 0] for y in pool(x[:, :, None], *geometry, 1, ceil_mode))

    return kernel


def _from_windows(signature: Signature) -> Kernel | None:
    """On CUDA each element looks through its own windows, in order. Not so with three axes."""
    whole, pooled = signature.params["shape"], signature.inputs[0].shape
    if not 1 <= len(signature.params["window"]) == len(whole) - 2 <= 2:
        return None
    if (arguments := _arguments(signature, whole, pooled)) is None:
        return None
    *geometry, ceil_mode = arguments
    flat = len(whole) == 3

    def kernel(g: Tensor, positions: Tensor) -> Any:
        x = g.new_empty(whole)  # torch needs only its shape, but would copy a broadcast one.
        g, x, positions = (y[:, :, None] if flat else y for y in (g, x, positions))
        found = aten.max_pool2d_with_indices_backward(g, x, *geometry, 1, ceil_mode, positions)
        return found.view(whole)

    return kernel


@KERNELS.specialize("max_pool_backward", dtypes=dt.REAL_FLOATING)
def _max_pool_backward(signature: Signature, context: TorchDevice) -> Kernel | None:
    shape = signature.params["shape"]
    if not context.on_host:
        return _from_windows(signature)
    if 0 in shape or signature.dtype in dt.HALF:
        return None
    size = math.prod(shape[2:])

    def kernel(g: Tensor, positions: Tensor) -> Tensor:
        # Unlike torch's own backward kernel, this checks the positions before it writes to them.
        result, index = g.new_zeros(shape), positions.flatten(2)
        try:
            result.flatten(2).scatter_add_(2, index, g.flatten(2))
        except RuntimeError:
            check_indices([size], [index.numpy()])
            result.zero_().flatten(2).scatter_add_(2, index % size, g.flatten(2))
        return result

    return kernel


@KERNELS.specialize("avg_pool", dtypes=dt.WIDE_REAL_FLOATING)
def _avg_pool(signature: Signature, context: TorchDevice) -> Kernel | None:
    whole = signature.inputs[0].shape
    if (arguments := _arguments(signature, whole, signature.outputs[0].shape)) is None:
        return None
    pool = getattr(aten, f"avg_pool{len(arguments[0])}d").default
    if len(whole) > 3:
        return lambda x: pool(x, *arguments, False)
    return lambda x: pool(x[:, :, None], *arguments, False)[:, :, 0]


@KERNELS.specialize("avg_pool_backward", dtypes=dt.WIDE_REAL_FLOATING)
def _avg_pool_backward(signature: Signature, context: TorchDevice) -> Kernel | None:
    whole = signature.params["shape"]
    if len(whole) == 5 and not context.on_host:  # CUDA would add in an order that varies.
        return None
    if (arguments := _arguments(signature, whole, signature.inputs[0].shape)) is None:
        return None
    backward = getattr(aten, f"avg_pool{len(arguments[0])}d_backward").default

    def kernel(g: Tensor) -> Any:
        x = g.new_empty(()).expand(whole)  # torch needs only its shape.
        if len(whole) > 3:
            return backward(g, x, *arguments, False, None)
        return backward(g[:, :, None], x[:, :, None], *arguments, False, None)[:, :, 0]

    return kernel
