"""The torch contexts, one for each device."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

import abstract_api as ab
from abstract_api.backend import (
    AbstractTensorHandle,
    HostArray,
    ImmediateTensorHandle,
    Kernel,
    Signature,
    TensorSpec,
    dtypes,
)
from abstract_api.errors import ArgumentError, BackendError, DTypeError, IndexingError
from abstract_api.rtti import cast, isa
from abstract_torch._device import CAPTURING, TorchDevice
from abstract_torch._dtypes import FROM_TORCH
from abstract_torch._executors.opaque_ops import is_opaque, opaque
from abstract_torch._executors.table import executors_for
from abstract_torch._kernels import adam, cumulative, indexing, linalg, reductions, unsigned  # noqa: F401 - they add kernels
from abstract_torch._kernels.basic import KERNELS
from abstract_torch._kernels.fusions import fusions_for
from abstract_torch._kernels.in_place import as_array
from abstract_torch._kernels.nn import table  # noqa: F401 - it adds kernels
from abstract_torch._kernels.nn.registration import FUSED
from abstract_torch._kernels.saved_residuals import pairings_for
from abstract_torch._memory.buffers import TorchBuffers
from abstract_torch._memory.upload import pinned_uploads

# It is private, and only saves the time that the public function takes to parse its argument.
_any_autocast = getattr(torch._C, "_is_any_autocast_enabled", lambda: True)


class TorchTensorHandle(ImmediateTensorHandle):
    """A handle that holds a torch tensor."""

    __slots__ = ()


class TorchContext(TorchDevice):
    """Runs ops with torch, on one device."""

    handle_type = TorchTensorHandle

    def __init__(self, device: torch.device) -> None:
        super().__init__(device, KERNELS)
        self.dlpack_device = (2, device.index) if self.is_cuda else (1, 0)
        self.buffers = TorchBuffers(self)
        self.fusions = fusions_for(self)
        self.pairings = pairings_for(self)
        self.executors = executors_for(self)

    def _is_named(self, name: object) -> bool:
        return (
            name == self.torch_device if isinstance(name, torch.device) else super()._is_named(name)
        )

    def from_numpy(self, array: HostArray) -> torch.Tensor:
        # torch would write into a read-only array, and cannot express the other layouts.
        regular = all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides)
        if not (regular and array.flags.writeable and array.flags.aligned):
            array = np.array(array, order="C")
        dtype = dtypes.as_dtype(array.dtype)
        if dtype is dtypes.bfloat16:
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(self.torch_device)
        return torch.from_numpy(array.view(dtype.numpy)).to(self.torch_device)

    def to_numpy(self, native: torch.Tensor) -> HostArray:
        # No graph is being recorded unless the module that records them has been imported.
        recorder = sys.modules.get("torch.fx.experimental.proxy_tensor")
        if recorder is not None and recorder.get_proxy_mode() is not None:
            raise ArgumentError(
                "torch.export and make_fx would take a value that leaves torch for a constant. "
                "Use ab.jit or ab.trace."
            )
        native = self.to_native(native).cpu()
        if native.dtype is torch.bfloat16:
            return as_array(native.view(torch.int16)).view(dtypes.bfloat16.numpy)
        return as_array(native)

    def kernel(self, signature: Signature) -> Kernel | None:
        kernel = super().kernel(signature)
        if kernel is None:
            return None
        if not signature.functions:  # The kernels inside a function see to it themselves.
            kernel = self.without_autocast(signature, kernel)
        return opaque(signature, kernel) if is_opaque(signature, self.on_host) else kernel

    def without_autocast(self, signature: Signature, kernel: Kernel) -> Kernel:
        kind = self.torch_device.type
        # Inside the user's torch.autocast, these would come back in another dtype.
        at_risk = (
            signature.op.name in ("matmul", *FUSED)
            or signature.op.capability
            or (signature.inputs and signature.dtype in dtypes.HALF)
        )
        if not at_risk or not torch.amp.is_autocast_available(kind):
            return kernel

        def without_autocast(*arrays: torch.Tensor) -> Any:
            if not (_any_autocast() and torch.is_autocast_enabled(kind)):
                return kernel(*arrays)
            with torch.autocast(kind, enabled=False):
                return kernel(*arrays)

        return without_autocast

    def unstack(self, native: torch.Tensor, spec: TensorSpec) -> tuple[torch.Tensor, ...]:
        return native.unbind()

    def uploading(
        self,
    ) -> contextlib.AbstractContextManager[Callable[[HostArray], AbstractTensorHandle]]:
        if not self.is_cuda:
            return super().uploading()
        return pinned_uploads(self, torch.cuda.current_stream(self.torch_device))

    def synchronize(self) -> None:
        if self.is_cuda:
            with CAPTURING:
                torch.cuda.synchronize(self.torch_device)
        self._raise_held_error()

    def to_dlpack(self, native: torch.Tensor, *, copy: bool | None, **options: Any) -> Any:
        native = self.to_native(native)
        # torch exports only from the current GPU, and would copy after ordering the streams.
        with torch.cuda.device(self.torch_device) if self.is_cuda else contextlib.nullcontext():
            if copy and not self.on_host:
                native, copy = native.clone(), None
            # To the standard `stream=None` is the default stream. Left out, torch would not wait.
            return native.__dlpack__(copy=copy, **options)

    def to_native(self, native: torch.Tensor) -> torch.Tensor:
        self._raise_held_error()
        # A new tensor object, so that the user's requires_grad_() or resize_() leaves ours alone.
        return native.detach().resolve_conj().resolve_neg()

    def _raise_held_error(self) -> None:
        try:
            self.bad_indices.check_now()
        except IndexingError as error:
            raise IndexingError(
                f'{error}, in an earlier op on {self.name}. Run on "torch:cpu" to find out which.'
            ) from None


_contexts: dict[torch.device, TorchContext] = {}


def _context_on(device: torch.device) -> TorchContext:
    return _contexts.get(device) or _contexts.setdefault(device, TorchContext(device))


def context_for(name: str | None) -> TorchContext:
    """The context for "cpu", "cuda" or "cuda:N". None means a GPU if there is one."""
    if name == "cpu" or (name is None and not torch.cuda.is_available()):
        return _context_on(torch.device("cpu"))
    match = re.fullmatch(r"cuda(?::([0-9]+))?", "cuda" if name is None else name)
    if match is None:
        raise BackendError(f'torch has no device {name!r}: use "cpu", "cuda" or "cuda:N"')
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    index = int(match[1]) if match[1] else torch.cuda.current_device() if count else 0
    if index >= count:
        raise BackendError(
            f"torch:{name} is not available: torch {torch.__version__} sees {count} CUDA devices. "
            'Use "torch:cpu" to run without one.'
        )
    return _context_on(torch.device("cuda", index))


_USE_NATIVE = "Wrap the function in ab.interop.native and pass the tensor as an argument"


def _refuse_if_transformed(tensor: torch.Tensor) -> None:
    """Raise if torch is following this tensor: it would take our results for constants."""
    if tensor.requires_grad:
        raise ArgumentError(
            "this torch tensor requires grad, and torch's autograd cannot see through our ops. "
            f"{_USE_NATIVE}, or pass tensor.detach() and differentiate with ab.grad."
        )
    if torch.func.debug_unwrap(tensor, recurse=False) is not tensor:
        raise ArgumentError(
            "this torch tensor is inside a transform of torch.func, which cannot see through our "
            f"ops. {_USE_NATIVE}, or use ab.jvp, ab.grad or ab.vmap."
        )
    if forward_ad.unpack_dual(tensor).tangent is not None:  # type: ignore[no-untyped-call]
        raise ArgumentError(
            "this torch tensor has a tangent, and torch's forward mode cannot see through our ops. "
            f"{_USE_NATIVE}, or pass tensor.detach() and differentiate with ab.jvp."
        )
    if torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
        raise ArgumentError("torch.jit.trace cannot see through our ops. Use ab.jit or ab.trace.")


def adopt(tensor: torch.Tensor) -> ImmediateTensorHandle:
    """A handle that borrows a user's torch tensor."""
    _refuse_if_transformed(tensor)
    if tensor.dtype not in FROM_TORCH or tensor.layout is not torch.strided or tensor.is_nested:
        raise DTypeError(f"cannot make a tensor from a {tensor.layout} tensor of {tensor.dtype}")
    context = context_for(str(tensor.device))
    spec = TensorSpec(tuple(tensor.shape), FROM_TORCH[tensor.dtype])
    if tensor._is_zerotensor():  # noqa: SLF001 - autograd's lazy zeros have no memory
        tensor = torch.zeros_like(tensor)
    return context.wrap(tensor.detach().resolve_conj().resolve_neg(), spec)


def to_torch(x: ab.Tensor) -> torch.Tensor:
    """`x` as a torch tensor, in the same memory if torch can describe its layout."""
    handle = cast(x.handle.value("to_torch", export=True), ImmediateTensorHandle)
    if isa(handle, TorchTensorHandle):
        return handle.context.to_native(handle.native)  # type: ignore[no-any-return]
    # Not np.asarray(x), which is read-only and so would be copied.
    return context_for("cpu").from_numpy(handle.context.to_numpy(handle.native))
