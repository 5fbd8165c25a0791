"""Copies from the host to a GPU that run beside its kernels."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import torch

from abstract_api.backend import HostArray, ImmediateTensorHandle, TensorSpec, dtypes
from abstract_torch._device import CAPTURING, TorchDevice
from abstract_torch._dtypes import TO_TORCH


@contextlib.contextmanager
def pinned_uploads(
    context: TorchDevice, consumer: torch.cuda.Stream
) -> Iterator[Callable[[HostArray], ImmediateTensorHandle]]:
    """`context.uploading()`, for tensors that will be used on the stream `consumer`."""
    side = torch.cuda.Stream(context.torch_device)  # type: ignore[no-untyped-call]

    def upload(array: HostArray) -> ImmediateTensorHandle:
        spec = TensorSpec(array.shape, dtypes.as_dtype(array.dtype))
        pinned = torch.empty(array.shape, dtype=TO_TORCH[spec.dtype], device="cpu", pin_memory=True)
        if array.size:
            as_bytes = pinned.view(-1).view(torch.uint8).numpy()  # numpy() refuses bfloat16.
            as_bytes.view(spec.dtype.numpy).reshape(array.shape)[...] = array
        # torch deals streams out of a small pool, so a capture may be using this very one.
        with CAPTURING, torch.cuda.stream(side):
            native = pinned.to(context.torch_device, non_blocking=True)
            # Only this thread waits. The values are then there for any stream, and `pinned` may go.
            side.synchronize()
        # Once freed, its memory could otherwise take a later batch while kernels still read it.
        native.record_stream(consumer)
        return context.wrap(native, spec)

    # The thread's own ops, such as a copy of a tensor that is here already, keep their order.
    with torch.cuda.stream(consumer):
        yield upload
