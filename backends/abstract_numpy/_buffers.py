"""How NumPy's arrays are written."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from abstract_api.backend import Buffers, HostArray, HostMemory, Kernel, Signature, TensorSpec
from abstract_numpy._in_place import IN_PLACE, is_exclusive
from abstract_numpy._kernels import INTO, KERNELS
from abstract_numpy._threads import thread_limit


def _allocator(spec: TensorSpec) -> Callable[[], HostArray]:
    return functools.partial(np.empty, spec.shape, spec.dtype.numpy)


class NumpyBuffers(Buffers):
    """Writes with `out=` and by assignment."""

    host_memory = HostMemory(
        _allocator, np.asarray, operator.attrgetter("strides"), True, thread_limit
    )

    def empty(self, spec: TensorSpec) -> HostArray:
        return np.empty(spec.shape, spec.dtype.numpy)

    def is_exclusive(self, native: Any) -> bool:
        return is_exclusive(native)

    def into(self, signature: Signature) -> Kernel | None:
        kernel = KERNELS.find(signature, None) if signature.op.elementwise else None
        if isinstance(kernel, np.ufunc):
            return kernel
        return INTO.find(signature, None)

    def in_place(self, signature: Signature) -> Kernel | None:
        return IN_PLACE.find(signature, None)

    def repeats_one_element(self, native: Any) -> bool:
        return not any(native.strides)
