"""What kernels and executors know of the context that they serve, which in turn imports them."""

from __future__ import annotations

import threading
from abc import abstractmethod

import torch

from abstract_api.backend import (
    DeferredIndexErrors,
    DType,
    EagerContext,
    Kernel,
    KernelTable,
    Signature,
)
from abstract_api.backend.tracing import cached_property
from abstract_torch._dtypes import TO_TORCH

CAPTURING = threading.Lock()
"""Held during a capture, which a second one or a wait for the whole device would spoil."""


class TorchDevice(EagerContext):
    """The base of `TorchContext`."""

    def __init__(self, device: torch.device, kernels: KernelTable) -> None:
        super().__init__(f"torch:{device}", kernels)
        self.torch_device = device
        self.on_host = device.type == "cpu"
        self.is_cuda = device.type == "cuda"
        self.bad_indices = DeferredIndexErrors(torch)

    @cached_property
    def has_efficient_attention(self) -> bool:
        """Whether the device runs torch's memory-efficient attention. Asking starts CUDA."""
        return self.is_cuda and torch.cuda.get_device_capability(self.torch_device) >= (8, 0)

    def scalar(self, value: float, dtype: DType) -> torch.Tensor:
        """A 0-d tensor on this device."""
        return torch.full((), value, dtype=TO_TORCH[dtype], device=self.torch_device)

    @abstractmethod
    def without_autocast(self, signature: Signature, kernel: Kernel) -> Kernel:
        """`kernel`, made to ignore the user's torch.autocast."""
