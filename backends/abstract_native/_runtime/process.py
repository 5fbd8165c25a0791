"""What the programs of one process share: the way into machine code, threads and scratch memory."""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from abstract_api.backend import HostArray, new_lock
from abstract_native._codegen import runtime
from abstract_native._codegen.builder import Symbol
from abstract_native._plan.memory import ALIGNMENT
from abstract_native._runtime import linker

_METH_FASTCALL = 0x80
_LARGEST_KEPT_ARENA = 1 << 28
_POINTER = ctypes.c_void_p


def _python_api(name: str, result: Any, *parameters: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


def _for_good(x: Any) -> Any:
    """Keep `x` even while Python shuts down, as other threads may still be using its memory."""
    _python_api("Py_IncRef", None, ctypes.py_object)(x)
    return x


def _load_for_good(symbol: Symbol) -> int:
    address, library = linker.load(symbol)
    _for_good(library)
    return address


@functools.cache
def entry() -> Callable[..., Any]:
    """`runtime.entry` as a built-in function, which is many times quicker to call than ctypes."""
    name = _for_good(ctypes.create_string_buffer(b"run_native"))
    method = ctypes.addressof(name), _load_for_good(runtime.entry()), _METH_FASTCALL, None
    create = _python_api("PyCFunction_NewEx", ctypes.py_object, _POINTER, _POINTER, _POINTER)
    return create(_for_good((_POINTER * 4)(*method)), None, None)  # type: ignore[no-any-return]


def aligned(size: int) -> tuple[int, HostArray]:
    """The address of new memory that starts on a cache line, and its owner."""
    owner = np.empty(size + ALIGNMENT, np.uint8)
    return -(-owner.ctypes.data // ALIGNMENT) * ALIGNMENT, owner


class _Pool:
    """Threads that Python does not know of. They run only `runtime.worker`."""

    def __init__(self) -> None:
        self._lock = new_lock()
        self.address, owner = aligned(runtime.POOL_BYTES)
        self._memory = _for_good(owner)
        self.forget_threads()

    def forget_threads(self) -> None:
        self._memory[:] = 0
        self._size = 1

    def provide(self, wanted: int) -> int:
        """How many threads a call may use, its own included."""
        if self._size < min(wanted, runtime.MOST_THREADS):
            with self._lock:
                while self._size < min(wanted, runtime.MOST_THREADS) and self._start():
                    self._size += 1
        return min(wanted, self._size)

    def _start(self) -> bool:
        lock = _python_api("PyThread_allocate_lock", _POINTER)()
        if not lock:
            return False
        _python_api("PyThread_acquire_lock", ctypes.c_int, _POINTER, ctypes.c_int)(lock, 1)
        seat = self.address + runtime.SEATS + self._size * runtime.SEAT_BYTES
        words = {runtime.LOCK: lock, runtime.POOL_OF_SEAT: self.address, runtime.NUMBER: self._size}
        for offset, word in words.items():
            _POINTER.from_address(seat + offset).value = word
        start = _python_api("PyThread_start_new_thread", ctypes.c_long, _POINTER, _POINTER)
        return bool(start(_load_for_good(runtime.worker(linker.host_machine())), seat) != -1)


POOL = _Pool()
os.register_at_fork(after_in_child=POOL.forget_threads)

# New memory costs a page fault for each page, so the last arena is kept for the next call.
_spare: list[tuple[int, HostArray]] = []


def take_arena(size: int) -> tuple[int, HostArray]:
    try:
        arena = _spare.pop()
    except IndexError:
        return aligned(size)
    if len(arena[1]) >= size + ALIGNMENT:
        return arena
    del arena  # Free it before the larger one is allocated.
    return aligned(size)


def return_arena(arena: tuple[int, HostArray]) -> None:
    if len(arena[1]) <= _LARGEST_KEPT_ARENA:
        _spare[:] = [arena]
