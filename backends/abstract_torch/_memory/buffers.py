"""How torch's tensors are written."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from abstract_api.backend import (
    Buffers,
    DType,
    HostMemory,
    Kernel,
    Signature,
    TensorSpec,
    dtypes as dt,
)
from abstract_torch._device import TorchDevice
from abstract_torch._dtypes import TO_TORCH
from abstract_torch._executors.opaque_ops import opaque_update
from abstract_torch._kernels.basic import INTO, KERNELS
from abstract_torch._kernels.in_place import IN_PLACE, is_exclusive
from abstract_torch._tracing import is_being_traced

_NAMES = (
    "add sub mul div neg abs square reciprocal pow maximum minimum floor ceil trunc round where "
    "exp expm1 log log1p log2 log10 sqrt hypot erf erfc sigmoid copysign nextafter signbit "
    "sin cos tan asin acos atan atan2 tanh asinh acosh atanh eq ne lt le gt ge "
    "bitwise_and bitwise_or bitwise_xor bitwise_not bitwise_left_shift bitwise_right_shift "
    "logical_and logical_or logical_xor logical_not"
)
_TAKE_OUT = frozenset(getattr(torch, name) for name in _NAMES.split())
_CPU = torch.device("cpu")


def _is_intercepted() -> bool:
    """Under a dispatch mode, a tracer or one of torch.func's transforms."""
    state = torch._C
    return bool(
        state._len_torch_dispatch_stack()  # noqa: SLF001
        or state._are_functorch_transforms_active()  # noqa: SLF001
        or state._is_tracing()  # noqa: SLF001
    )


def _allocator(spec: TensorSpec) -> Callable[[], Tensor]:
    # torch parses sizes quicker as arguments than as a tuple.
    sizes = spec.shape or [()]
    return functools.partial(torch.empty, *sizes, dtype=TO_TORCH[spec.dtype], device=_CPU)


_HOST_MEMORY = HostMemory(
    _allocator, Tensor.data_ptr, Tensor.stride, False, torch.get_num_threads, _is_intercepted
)


class TorchBuffers(Buffers):
    """Writes with `out=` and by assignment, on one device."""

    def __init__(self, context: TorchDevice) -> None:
        self._context = context

    @property
    def host_memory(self) -> HostMemory | None:
        return _HOST_MEMORY if self._context.on_host else None

    def empty(self, spec: TensorSpec) -> Tensor:
        device = self._context.torch_device
        return torch.empty(spec.shape, dtype=TO_TORCH[spec.dtype], device=device)

    def is_exclusive(self, native: Tensor) -> bool:
        return is_exclusive(native)

    def into(self, signature: Signature) -> Kernel | None:
        kernel = INTO.find(signature, self._context)
        if kernel is not None or not signature.op.elementwise:
            return kernel
        plain = KERNELS.find(signature, self._context)
        return plain if plain in _TAKE_OUT else None

    def in_place(self, signature: Signature) -> Kernel | None:
        kernel = IN_PLACE.find(signature, self._context)
        return kernel and opaque_update(signature, kernel, self._context)

    def casting_many(self, source: DType, target: DType) -> Kernel | None:
        if self._context.on_host or not {source, target} <= dt.HALF | {dt.float32}:
            return None

        def kernel(*arrays: Tensor) -> list[Tensor]:
            if is_being_traced():  # Inductor fuses each cast with its neighbours.
                return [x.to(TO_TORCH[target]) for x in arrays]
            results = [torch.empty_like(x, dtype=TO_TORCH[target]) for x in arrays]
            torch._foreach_copy_(results, list(arrays))
            return results

        return kernel

    def repeats_one_element(self, native: Tensor) -> bool:
        return not any(native.stride())
