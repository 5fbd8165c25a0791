"""Arrays that touch an unreadable page, so that a step beyond them ends the process."""

import ctypes
import mmap

import numpy as np

_PAGE = mmap.PAGESIZE


def guarded_bytes(size, at_end):
    """Memory that starts right after such a page, or ends right before one."""
    pages = -(-size // _PAGE) + 2
    memory = np.frombuffer(mmap.mmap(-1, pages * _PAGE), np.uint8)
    memory[:] = 0xFF
    protect = ctypes.CDLL(None).mprotect
    for page in 0, pages - 1:
        assert not protect(ctypes.c_void_p(memory.ctypes.data + page * _PAGE), _PAGE, 0)
    start = (pages - 1) * _PAGE - size if at_end else _PAGE
    return memory[start : start + size]


def guarded(array, at_end, layout="contiguous"):
    """A copy of `array` in such memory, with strides of one of the `LAYOUTS`."""
    array = np.asarray(array)
    if layout == "transposed":
        return guarded(array.T, at_end).T
    if layout == "reversed":
        return np.flip(guarded(np.flip(array), at_end))
    spacing = {"strided": 3 * array.itemsize, "uneven": array.itemsize + 1}
    step = spacing.get(layout, array.itemsize)
    memory = guarded_bytes(max(array.size - 1, 0) * step + array.itemsize, at_end)
    strides = [step * int(np.prod(array.shape[i + 1 :])) for i in range(array.ndim)]
    copy = np.ndarray(array.shape, array.dtype, memory, strides=strides)
    copy[...] = array
    return copy


LAYOUTS = "contiguous", "transposed", "reversed", "strided", "uneven"
