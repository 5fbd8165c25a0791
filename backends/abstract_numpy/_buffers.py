"""How NumPy's arrays are written."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from abstract_api.backend import Buffers, HostArray, HostMemory, Kernel, Signature, TensorSpec
from abstract_numpy._in_place import IN_PLACE, is_exclusive
from abstract_numpy._kernels import INTO, KERNELS
from abstract_numpy._threads import share, thread_limit


class NumpyBuffers(Buffers):
    """Writes with `out=` and by assignment."""

    host_memory = HostMemory(np.asarray, operator.attrgetter("strides"), True, thread_limit)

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

    def block_bytes(self) -> int:
        # Smaller blocks would stay in a nearer cache, but the threads would queue for the GIL.
        return 1 << 19

    def run_blocks(self, run: Callable[[Iterable[Any]], None], blocks: Sequence[Any]) -> None:
        share(run, blocks)
