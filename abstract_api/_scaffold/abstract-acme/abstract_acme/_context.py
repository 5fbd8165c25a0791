"""The context: how arrays enter and leave the backend, and what it supports."""

from typing import Any

import numpy as np
from abstract_api.backend import EagerContext, HostArray, ImmediateTensorHandle, dtypes, read_only

from ._kernels import KERNELS


class AcmeTensorHandle(ImmediateTensorHandle):
    """Holds one of the framework's arrays as `native`. As a subclass, it has its own RTTI kind."""

    __slots__ = ()


class AcmeContext(EagerContext):
    """Runs ops with `KERNELS`. Start here: convert to and from your framework's arrays."""

    handle_type = AcmeTensorHandle

    def from_numpy(self, array: HostArray) -> Any:
        return read_only(array)

    def to_numpy(self, native: Any) -> HostArray:
        return np.asarray(native)


# Declare any set of dtypes that has bool and int64.
CONTEXT = AcmeContext("acme", KERNELS, dtypes.ALL_DTYPES)
