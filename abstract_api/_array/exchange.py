"""Taking arrays from other libraries, and waiting for devices."""

from __future__ import annotations

from typing import Any

import numpy as np

from abstract_api._array import namespace as xp
from abstract_api._array.tensor import Device, Tensor
from abstract_api._dispatch.immediate import live_contexts
from abstract_api._plugins.registry import adopt

__all__ = ["from_dlpack", "synchronize"]

_DLPACK_CPU = 1


def from_dlpack(x: Any, /, *, device: Device = None, copy: bool | None = None) -> Tensor:
    """A tensor from any array that speaks DLPack, borrowing its memory where possible.

    An array on a device, of a library that is not a backend, is copied by way of the host.
    """
    if not isinstance(x, Tensor | np.ndarray) and adopt(x) is None:
        # NumPy reads any strides safely, which torch does not.
        on_host = x.__dlpack_device__()[0] == _DLPACK_CPU
        x = np.from_dlpack(x) if on_host else np.from_dlpack(x, device="cpu", copy=copy)
    return xp.asarray(x, device=device, copy=copy)


def synchronize() -> None:
    """Wait until every device has finished its work, and raise any error that one is holding."""
    for context in list(live_contexts):
        context.synchronize()
