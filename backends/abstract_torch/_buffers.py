"""How torch's tensors are written."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from abstract_api.backend import Buffers, Kernel, Signature, TensorSpec
from abstract_torch._dtypes import TO_TORCH
from abstract_torch._in_place import IN_PLACE, is_exclusive

if TYPE_CHECKING:
    from abstract_torch._context import TorchContext


class TorchBuffers(Buffers):
    """Writes with `out=` and by assignment, on one device."""

    def __init__(self, context: TorchContext) -> None:
        self._context = context

    def empty(self, spec: TensorSpec) -> Tensor:
        device = self._context.torch_device
        return torch.empty(spec.shape, dtype=TO_TORCH[spec.dtype], device=device)

    def is_exclusive(self, native: Tensor) -> bool:
        return is_exclusive(native)

    def into(self, signature: Signature) -> Kernel | None:
        return None

    def in_place(self, signature: Signature) -> Kernel | None:
        return IN_PLACE.find(signature, self._context)
