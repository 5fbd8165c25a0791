"""The torch kernels for cumulative sums and products."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from abstract_api.backend import LONGEST_PLAIN_SUM, Kernel, Signature, dtypes as dt
from abstract_torch._device import TorchDevice
from abstract_torch._kernels.basic import KERNELS, NATIVE


@KERNELS.specialize("cumulative_sum", "cumulative_prod", dtypes=NATIVE - dt.HALF)
def _cumulative(signature: Signature, context: TorchDevice) -> Kernel:
    is_sum, axis = signature.op.name == "cumulative_sum", signature.params["axis"]
    scan, shape = torch.cumsum if is_sum else torch.cumprod, signature.inputs[0].shape
    is_long = shape[axis] > LONGEST_PLAIN_SUM and 0 not in shape
    if context.on_host or signature.dtype not in dt.FLOATING or not is_long:
        return lambda x: scan(x, axis, dtype=x.dtype)
    # CUDA scans a long column sequentially, which is inaccurate, and a long row in varying order.
    double = torch.complex128 if signature.dtype in dt.COMPLEX else torch.float64

    def in_blocks(x: Tensor) -> Tensor:
        length = x.shape[-1]
        if length <= LONGEST_PLAIN_SUM:
            return scan(x, -1, dtype=double)
        padded = functional.pad(x, (0, -length % LONGEST_PLAIN_SUM))
        blocks = scan(torch.unflatten(padded, -1, (-1, LONGEST_PLAIN_SUM)), -1, dtype=double)
        later, carried = blocks[..., 1:, :], in_blocks(blocks[..., :-1, -1])[..., None]
        (later.add_ if is_sum else later.mul_)(carried)
        return blocks.flatten(-2)[..., :length]

    def kernel(x: Tensor) -> Tensor:
        return x.new_empty(x.shape).copy_(in_blocks(x.movedim(axis, -1)).movedim(-1, axis))

    return kernel
