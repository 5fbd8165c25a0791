"""torch's kernel for Adam on a GPU, which steps all the parameters in a few launches."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from abstract_api.backend import Kernel, Signature, dtypes as dt
from abstract_torch._device import TorchDevice
from abstract_torch._kernels.basic import KERNELS
from abstract_torch._kernels.in_place import IN_PLACE

_MAX_ERROR = 2e-5
"""The relative error allowed in `1 - beta`. The bias correction has it too, and cancels it."""


@IN_PLACE.specialize("adam", dtypes=frozenset([dt.float32]))
def _in_place(signature: Signature, context: TorchDevice) -> Kernel | None:
    if context.on_host or any(0 in spec.shape for spec in signature.inputs):
        return None
    params = signature.params
    # The kernel rounds each beta to float32 before it takes it from 1.
    betas = params["beta1"], params["beta2"]
    if any(abs(float(np.float32(beta)) - beta) > _MAX_ERROR * (1 - beta) for beta in betas):
        return None
    step: Kernel = torch._fused_adamw_ if params["decoupled"] else torch._fused_adam_
    options = {name: params[name] for name in ("beta1", "beta2", "eps")}
    options.update(weight_decay=params["decay"], amsgrad=False, maximize=False)

    def kernel(rate: Tensor, count: Tensor, *tensors: Tensor) -> list[Tensor]:
        # The kernel walks the memory of all four alike.
        dense = [x.contiguous().view(-1) for x in tensors]
        lists = [dense[i::4] for i in range(4)]
        step(*lists, [], [count] * len(lists[0]), lr=rate, **options)
        pairs = (pair for i, pair in enumerate(zip(tensors, dense, strict=True)) if i % 4 != 1)
        return [x if x.is_contiguous() else x.copy_(new.view(x.shape)) for x, new in pairs]

    return kernel


@KERNELS.specialize("adam", dtypes=frozenset([dt.float32]))
def _on_copies(signature: Signature, context: TorchDevice) -> Kernel | None:
    if (write := _in_place(signature, context)) is None:
        return None

    def kernel(rate: Tensor, count: Tensor, *tensors: Tensor) -> list[Tensor]:
        state = [x for i, x in enumerate(tensors) if i % 4 != 1]
        copies = [x.new_empty(x.shape) for x in state]
        torch._foreach_copy_(copies, state)
        remaining = iter(copies)
        own = [x if i % 4 == 1 else next(remaining) for i, x in enumerate(tensors)]
        return write(rate, count, *own)  # type: ignore[no-any-return]

    return kernel
