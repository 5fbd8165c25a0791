"""The half of `ab.interop` that needs torch."""

from __future__ import annotations

from typing import Any

import torch

import abstract_api as ab
from abstract_torch._context import adopt, to_torch as to_torch


def is_tensor(leaf: object) -> bool:
    """Whether `leaf` is a torch tensor."""
    return isinstance(leaf, torch.Tensor)


def from_torch(leaf: torch.Tensor, device: ab.AbstractContext | str | None) -> ab.Tensor:
    """A tensor that borrows `leaf`."""
    handle = adopt(leaf)
    if device is None or ab.context(device) is handle.context:
        return ab.asarray(leaf, device=handle.context)
    return ab.asarray(handle.context.to_numpy(handle.native), device=device)


def wrap_model(*args: Any, **kwargs: Any) -> torch.nn.Module:
    """A `WrappedModel`. Defining it imports torch's compiler, which conversions can do without."""
    from abstract_torch._interop.wrapped_model import WrappedModel

    return WrappedModel(*args, **kwargs)


def export_module(*args: Any, **kwargs: Any) -> Any:
    """A torch module as plain data. torch.export is slow to import, so that waits until now."""
    from abstract_torch._interop.exporting.document import export_module

    return export_module(*args, **kwargs)


def compiler() -> Any:
    """What `torch.compile` traces in place of a native function. It imports torch's compiler."""
    from abstract_torch._interop import compiled

    return compiled
