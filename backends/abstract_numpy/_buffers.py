"""How NumPy's arrays are written."""

from __future__ import annotations

from typing import Any

import numpy as np

from abstract_api.backend import Buffers, HostArray, Kernel, Signature, TensorSpec
from abstract_numpy._in_place import IN_PLACE, is_exclusive


class NumpyBuffers(Buffers):
    """Writes with `out=` and by assignment."""

    def empty(self, spec: TensorSpec) -> HostArray:
        return np.empty(spec.shape, spec.dtype.numpy)

    def is_exclusive(self, native: Any) -> bool:
        return is_exclusive(native)

    def into(self, signature: Signature) -> Kernel | None:
        return None

    def in_place(self, signature: Signature) -> Kernel | None:
        return IN_PLACE.find(signature, None)
