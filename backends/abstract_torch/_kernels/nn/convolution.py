"""torch's kernels for convolution."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from abstract_api.backend import Kernel, Signature, dtypes as dt
from abstract_torch._device import TorchDevice
from abstract_torch._kernels.nn.registration import fused
from abstract_torch._settings import REPEATABLE_CUDNN, SUMS_IN_FLOAT32

_MAX_TERMS = 8192
"""The kernel for the CPU may add sequentially all the terms of a weight's gradient."""


def _conv(x: Tensor, w: Tensor, *, stride: Any, padding: Any, dilation: Any, groups: int) -> Tensor:
    unpadded = [0] * len(stride)
    return torch.convolution(x, w, None, stride, padding, dilation, False, unpadded, groups)


def _backward(which: int, g: Tensor, x: Tensor, w: Tensor, **geometry: Any) -> Any:
    stride, padding, dilation = (geometry[name] for name in ("stride", "padding", "dilation"))
    unpadded, wanted = [0] * len(stride), (which == 0, which == 1, False)
    return torch.ops.aten.convolution_backward(
        g, x, w, None, stride, padding, dilation, False, unpadded, geometry["groups"], wanted
    )[which]


def _placeholder(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A tensor without memory, for an operand of which torch reads only the shape."""
    return like.new_empty(()).expand(shape)


def _by_input(g: Tensor, w: Tensor, *, shape: tuple[int, ...], **geometry: Any) -> Any:
    return _backward(0, g, _placeholder(g, shape), w, **geometry)


def _by_weight(x: Tensor, g: Tensor, *, shape: tuple[int, ...], **geometry: Any) -> Any:
    return _backward(1, g, x, _placeholder(g, shape), **geometry)


def _by_weight_in_halves(x: Tensor, g: Tensor, **params: Any) -> Any:
    """The sum of the gradients from two halves of the batch, or else of the longest axis."""
    if g.shape[0] * math.prod(g.shape[2:]) <= _MAX_TERMS:
        return _by_weight(x, g, **params)
    if len(g) > 1:
        parts = list(zip(x.chunk(2), g.chunk(2), strict=True))
    else:
        x = functional.pad(x, [width for width in params["padding"][::-1] for _ in range(2)])
        params["padding"] = (0,) * len(params["padding"])
        axis = max(range(2, g.ndim), key=g.size)
        step, gap = params["stride"][axis - 2], params["dilation"][axis - 2]
        span, (first, second) = (params["shape"][axis] - 1) * gap + 1, g.chunk(2, axis)
        parts = [
            (x.narrow(axis, start * step, (part.shape[axis] - 1) * step + span), part)
            for start, part in [(0, first), (first.shape[axis], second)]
        ]
    return _by_weight_in_halves(*parts[0], **params) + _by_weight_in_halves(*parts[1], **params)


_KERNELS: dict[str, Kernel] = {
    "conv": _conv,
    "conv_backward_input": _by_input,
    "conv_backward_weight": _by_weight,
}


def _by_cudnn(x: Tensor, w: Tensor, *, shape: Any = None, **geometry: Any) -> Tensor:
    """`conv`, or with the `shape` of its input, its transpose.

    This form takes as arguments what the others read from the process's settings. cuDNN would use
    TF32 by default; here it does only if matrix products were told to.
    """
    stride, padding, dilation = (geometry[name] for name in ("stride", "padding", "dilation"))
    unreached = [0] * len(stride)
    if shape is not None:
        axes = zip(shape[2:], w.shape[2:], stride, padding, dilation, strict=True)
        unreached = [
            (n + 2 * pad - (taps - 1) * gap - 1) % step for n, taps, step, pad, gap in axes
        ]
    return torch._convolution(
        *(x, w, None, stride, padding, dilation, shape is not None, unreached, geometry["groups"]),
        benchmark=False,
        deterministic=True,
        cudnn_enabled=torch.backends.cudnn.enabled,
        allow_tf32=torch.backends.cuda.matmul.fp32_precision == "tf32",
    )


@fused(*_KERNELS)
def _convolution(signature: Signature, context: TorchDevice) -> Kernel | None:
    kernel = _KERNELS[signature.op.name]
    if context.on_host:
        kernel = _by_weight_in_halves if kernel is _by_weight else kernel
        return functools.partial(kernel, **signature.params)
    # Without cuDNN, torch's convolutions are products.
    if kernel is not _by_weight:
        return SUMS_IN_FLOAT32.around(functools.partial(_by_cudnn, **signature.params))
    if signature.dtype is dt.float32:  # torch cannot be told per call to avoid TF32 here.
        return None
    return REPEATABLE_CUDNN.around(functools.partial(kernel, **signature.params))
