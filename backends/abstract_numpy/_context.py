"""The NumPy context. A native value is an array, or for 0-d results a NumPy scalar."""

from __future__ import annotations

import contextvars
from typing import Any

import numpy as np

from abstract_api.backend import (
    EagerContext,
    HostArray,
    ImmediateTensorHandle,
    Kernel,
    TensorSpec,
    read_only,
)
from abstract_numpy import _indexing, _linalg, _neural, _special  # noqa: F401 - they add kernels
from abstract_numpy._buffers import NumpyBuffers
from abstract_numpy._kernels import KERNELS

# NumPy keeps its error state in a context variable. Running in a copy of a prepared context
# silences it at a tenth of the cost of np.errstate, in any thread, and leaves the user's alone.
_quiet = contextvars.Context()
_quiet.run(np.seterr, all="ignore")


class NumpyTensorHandle(ImmediateTensorHandle):
    """A handle that holds a NumPy array."""

    __slots__ = ()


class NumpyContext(EagerContext):
    """Runs ops with NumPy."""

    handle_type = NumpyTensorHandle
    buffers = NumpyBuffers()

    def from_numpy(self, array: HostArray) -> HostArray:
        # A view of our own keeps its shape, even if the owner assigns to `array.shape`.
        return array.view()

    def to_numpy(self, native: Any) -> HostArray:
        return np.asarray(native)

    def to_native(self, native: Any) -> HostArray:
        return read_only(np.asarray(native))

    def unstack(self, native: Any, spec: TensorSpec) -> list[Any]:
        return list(native)

    def guard(self, function: Kernel) -> Kernel:
        quiet = _quiet.copy
        if getattr(function, "nin", None) == 1:
            return lambda x: quiet().run(function, x)
        if getattr(function, "nin", None) == 2:
            return lambda x, y: quiet().run(function, x, y)
        return lambda *arrays: quiet().run(function, *arrays)


CONTEXT = NumpyContext("numpy", KERNELS)
