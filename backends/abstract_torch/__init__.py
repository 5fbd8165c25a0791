"""The eager PyTorch backend, for CUDA and the CPU. Importing this module does not import torch."""

import sys
from types import ModuleType

from abstract_api.backend import AbstractContext, AbstractTensorHandle, Backend, Framework, hookimpl
from abstract_api.errors import BackendError

ABSTRACT_API_VERSION = 1


@hookimpl
def abstract_api_backends() -> list[Backend]:
    return [Backend("torch", _create, adopt=_adopt, devices=_devices, framework=_framework_of)]


@hookimpl
def abstract_api_torch_bridge() -> ModuleType:
    _create("cpu")  # Says what to install, if torch is missing.
    from abstract_torch._interop import bridge

    return bridge


@hookimpl
def abstract_api_process_groups() -> ModuleType:
    _create("cpu")
    from abstract_torch._distributed import process_groups

    return process_groups


def __getattr__(name: str) -> object:
    # The pickle of an `ab.interop.torch_module` names these here.
    if name not in ("Path", "WrappedModel"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from abstract_torch._interop import wrapped_model

    return getattr(wrapped_model, name)


def _create(device: str | None) -> AbstractContext:
    try:
        from abstract_torch._context import context_for
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise BackendError("torch is not installed: install it with `pip install torch`") from None
    return context_for(device)


def _devices() -> list[str]:
    import torch

    return ["cpu", *(f"cuda:{i}" for i in range(torch.cuda.device_count()))]


def _adopt(array: object) -> AbstractTensorHandle | None:
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(array, torch.Tensor):
        return None
    from abstract_torch._context import adopt

    return adopt(array)


def _framework_of(array: object) -> Framework | None:
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(array, torch.Tensor):
        return None
    from abstract_torch._interop.framework import TorchFramework

    return TorchFramework(array.device)
