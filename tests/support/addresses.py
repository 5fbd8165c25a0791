"""Where a tensor's memory is, which tells a write in place from a copy."""

import numpy as np

import abstract_api as ab


def address(x):
    native = ab.to_native(x)
    return native.ctypes.data if isinstance(native, np.ndarray) else native.data_ptr()
