"""torch's kernels for two ops at once, such as a product together with its bias."""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor

from abstract_api.backend import Fusion, Kernel, Signature, dtypes as dt, product_piece
from abstract_torch._device import TorchDevice
from abstract_torch._kernels.basic import is_row_by_large_matrix
from abstract_torch._settings import SUMS_IN_FLOAT32


def fusions_for(context: TorchDevice) -> dict[tuple[str, str], Fusion]:
    """The fusions of one device."""
    return {
        ("astype", "add"): functools.partial(_widening_and_sum, context),
        ("matmul", "add"): functools.partial(_product_and_bias, context),
        ("conv", "add"): functools.partial(_convolution_and_bias, context),
    }


def _widening_and_sum(
    context: TorchDevice, cast: Signature, add: Signature, position: int
) -> Kernel | None:
    """CUDA's kernel casts as it reads. The cotangents of 16-bit values are added up like this."""
    is_widening = cast.dtype in dt.HALF and add.dtype is dt.float32
    # torch would give a 0-d operand no say in the dtype.
    has_axes = all(spec.shape for spec in add.inputs)
    return torch.add if is_widening and has_axes and not context.on_host else None


def _product_and_bias(
    context: TorchDevice, product: Signature, add: Signature, position: int
) -> Kernel | None:
    a, b = (spec.shape for spec in product.inputs)
    bias, shape = add.inputs[1 - position].shape, product.outputs[0].shape
    if product.dtype not in dt.REAL_FLOATING or add.outputs[0].shape != shape or 0 in a + b:
        return None
    if len(a) < 2 or len(b) != 2:
        return None
    if context.on_host if product.dtype in dt.HALF else product_piece(product):
        return None
    if context.on_host and is_row_by_large_matrix(product):
        return None
    if len(a) > 2 and len(bias) > 1:
        return None
    rows = math.prod(a[:-1]), a[-1]
    kernel: Kernel = (
        (lambda a, b, c: torch.addmm(c, a, b))
        if len(a) == 2
        else lambda a, b, c: torch.addmm(c, a.reshape(*rows), b).view(*shape)
    )
    if product.dtype in dt.HALF:
        kernel = SUMS_IN_FLOAT32.around(kernel)
    return context.without_autocast(product, kernel)


def _convolution_and_bias(
    context: TorchDevice, conv: Signature, add: Signature, position: int
) -> Kernel | None:
    shape = conv.outputs[0].shape
    by_channel = shape[1], *[1] * (len(shape) - 2)
    # cuDNN adds the bias in a pass of its own anyway.
    if not context.on_host or add.inputs[1 - position].shape != by_channel:
        return None
    stride, padding, dilation, groups = (
        conv.params[name] for name in ("stride", "padding", "dilation", "groups")
    )
    # torch can crash on adding a bias where a window lies wholly in the padding.
    axes = zip(*(spec.shape[2:] for spec in conv.inputs), padding, dilation, strict=True)
    if any(pad > (taps - 1) * gap or gap > size for size, taps, pad, gap in axes):
        return None

    def kernel(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        bias, unpadded = bias.reshape(-1).contiguous(), [0] * len(stride)
        return torch.convolution(
            x, weight, bias, stride, padding, dilation, False, unpadded, groups
        )

    return context.without_autocast(conv, kernel)
