"""The torch kernels for slicing, gathering and scattering."""

from __future__ import annotations

import operator

import torch
from torch import Tensor

from abstract_api.backend import Kernel, Signature
from abstract_torch._device import TorchDevice
from abstract_torch._kernels.basic import KERNELS, NATIVE
from abstract_torch._kernels.in_place import IN_PLACE
from abstract_torch._kernels.index_checks import ascending, check_on_host, clamped


@KERNELS.specialize("slice", dtypes=NATIVE)
def _slice(signature: Signature, context: TorchDevice) -> Kernel:
    key, flips = ascending(signature)
    if not signature.outputs[0].shape:
        # A view of one element would keep all of `x` alive, and make the next write copy it.
        return lambda x: x[key].clone()
    return (lambda x: x[key].flip(flips)) if flips else operator.itemgetter(key)


def _take_rows(signature: Signature) -> Kernel:
    """Gathers by one index, which must not be negative. It is quicker than `x[index]`."""
    (x, index), shape = signature.inputs, signature.outputs[0].shape
    if len(index.shape) == 1:
        return lambda x, index: x.index_select(0, index)
    if len(x.shape) == 2:
        return torch.embedding
    return lambda x, index: x.index_select(0, index.reshape(-1)).view(shape)


@KERNELS.specialize("gather", dtypes=NATIVE)
def _gather(signature: Signature, context: TorchDevice) -> Kernel:
    shape = signature.outputs[0].shape

    def by_vectors(x: Tensor, *indices: Tensor) -> Tensor:
        # torch would read a 0-d index on the host, and return a view.
        return x[tuple(index if index.ndim else index[None] for index in indices)].reshape(shape)

    def by_tensors(x: Tensor, *indices: Tensor) -> Tensor:
        return x[indices]

    general = by_tensors if all(spec.shape for spec in signature.inputs[1:]) else by_vectors
    quickest = _take_rows(signature) if len(signature.inputs) == 2 else general
    # torch may skip its own check when nothing is selected.
    unchecked = any(0 in spec.shape for spec in signature.inputs)

    def kernel(x: Tensor, *indices: Tensor) -> Tensor:
        if not context.on_host:
            indices = tuple(clamped(x, indices, context))
        elif unchecked:
            check_on_host(x, indices)
        else:
            try:
                return quickest(x, *indices)
            except (IndexError, RuntimeError):
                check_on_host(x, indices)
        return x.new_empty(shape) if unchecked else general(x, *indices)

    return kernel


@KERNELS.specialize("update_slice", "scatter", "scatter_add", "scatter_max", dtypes=NATIVE)
def _write_to_copy(signature: Signature, context: TorchDevice) -> Kernel | None:
    write = IN_PLACE.find(signature, context)
    if write is None:
        return None
    return lambda x, *rest: write(x.clone(memory_format=torch.contiguous_format), *rest)
