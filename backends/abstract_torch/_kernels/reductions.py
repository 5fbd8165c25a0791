"""The torch kernels for reductions."""

from __future__ import annotations

import operator

import torch

from abstract_api.backend import Kernel, Signature, dtypes as dt
from abstract_torch._device import TorchDevice
from abstract_torch._dtypes import TO_TORCH
from abstract_torch._kernels.basic import KERNELS, NATIVE

_REDUCERS: dict[str, Kernel] = {
    "sum": torch.sum,
    "mean": torch.mean,
    "max": torch.amax,
    "min": torch.amin,
    "any": torch.any,
    "all": torch.all,
}


@KERNELS.specialize(*_REDUCERS, dtypes=NATIVE)
def _reduction(signature: Signature, context: TorchDevice) -> Kernel | None:
    if signature.dtype in dt.HALF and context.on_host:  # Only CUDA always sums these in float32.
        return None
    name, axis, keepdims = signature.op.name, signature.params["axis"], signature.params["keepdims"]
    reduce = _REDUCERS[name]
    if not axis:  # torch would reduce every axis.
        return torch.clone
    if name == "sum" and signature.dtype in dt.INTEGRAL:
        dtype = TO_TORCH[signature.dtype]
        return lambda x: reduce(x, axis, keepdims, dtype=dtype)
    if name in ("sum", "mean") and not signature.outputs[0].shape:
        return reduce
    if len(axis) == 1 and not keepdims:  # This form is parsed faster.
        return operator.methodcaller(reduce.__name__, axis[0])
    return lambda x: reduce(x, axis, keepdims)


@KERNELS.specialize("prod", dtypes=NATIVE - dt.HALF)
def _prod(signature: Signature, context: object) -> Kernel:
    dtype, shape = TO_TORCH[signature.dtype], signature.outputs[0].shape
    if not signature.params["axis"]:
        return torch.clone

    def kernel(x: torch.Tensor) -> torch.Tensor:
        for axis in signature.params["axis"]:
            x = torch.prod(x, axis, True, dtype=dtype)
        return x.reshape(shape)

    return kernel


@KERNELS.specialize("argmax", "argmin", dtypes=NATIVE)
def _position(signature: Signature, context: object) -> Kernel:
    find, axis = getattr(torch, signature.op.name), signature.params["axis"]
    dim, shape = axis[0] if len(axis) == 1 else None, signature.outputs[0].shape
    if signature.dtype is dt.bool:
        return lambda x: find(x.to(torch.uint8), dim).reshape(shape)
    return lambda x: find(x, dim).reshape(shape)
