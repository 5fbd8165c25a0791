"""The executors that `jit` can be asked to use."""

from __future__ import annotations

import functools

from abstract_api.backend import Executor
from abstract_torch._device import TorchDevice
from abstract_torch._executors.cuda_graphs import capturing
from abstract_torch._executors.inductor import compile_program


def executors_for(context: TorchDevice) -> dict[str, Executor]:
    """The executors of one device, by name. Every device has both, so that code is portable."""
    return {
        "torch.compile": functools.partial(compile_program, context.torch_device),
        "cuda_graph": capturing(context) if context.is_cuda else lambda program: None,
    }
