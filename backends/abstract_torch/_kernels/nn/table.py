"""The torch kernels for the composites of `ab.nn`, gathered from their families."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from abstract_api.backend import Kernel, Signature, check_indices, dtypes as dt
from abstract_torch._device import TorchDevice
from abstract_torch._kernels.basic import KERNELS
from abstract_torch._kernels.index_checks import clamped_labels
from abstract_torch._kernels.nn import (  # noqa: F401 - they add kernels
    activations,
    attention,
    convolution,
    cross_entropy,
    normalization,
    pooling,
    softmax,
)
from abstract_torch._kernels.nn.registration import fused
from abstract_torch._settings import SUMS_IN_FLOAT32

fused("sigmoid")(lambda signature, context: torch.sigmoid)


@fused("linear")
def _linear(signature: Signature, context: TorchDevice) -> Kernel | None:
    """For 16-bit floats, cuBLAS adds the bias before rounding. Other dtypes are decomposed."""
    if signature.dtype not in dt.HALF:
        return None
    shape = signature.outputs[0].shape
    # Of other ranks, torch may make a product and then a sum.
    return SUMS_IN_FLOAT32.around(
        lambda x, *others: functional.linear(x.reshape(-1, x.shape[-1]), *others).view(shape)
    )


@KERNELS.specialize("checked_index")
def _checked_index(signature: Signature, context: TorchDevice) -> Kernel | None:
    def kernel(index: Tensor) -> Tensor:
        check_indices([signature.params["size"]], [index.numpy()], from_end=False)
        return index.clone()

    if context.on_host:
        return kernel
    return lambda index: clamped_labels(index, signature.params["size"], context)
