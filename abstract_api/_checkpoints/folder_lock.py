"""Making the writers of a folder take turns, by `flock`."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import weakref
from collections.abc import Iterator

if sys.platform != "win32":
    import fcntl


@contextlib.contextmanager
def locked(folder: str) -> Iterator[None]:
    """Keep other threads and processes out of `folder`, where its file system can do that.

    A signal handler that interrupts the block may enter it again.
    """
    key = threading.get_ident(), os.path.realpath(folder)
    # The lock is listed for as long as it may be held, so a thread never waits for itself.
    lock = _locks.get(key) or _locks.setdefault(key, _Lock(folder))
    outermost = not lock.wanted
    try:
        lock.wanted = True
        lock.flock(fcntl.LOCK_EX)
        yield
    finally:
        if outermost:
            lock.wanted = False
            lock.flock(fcntl.LOCK_UN)


class _Lock:
    """A descriptor of a folder. It closes with its last user, as Ctrl-C can skip any `finally`."""

    def __init__(self, folder: str) -> None:
        self.wanted = False
        self._descriptor = -1
        with contextlib.suppress(OSError):
            self._descriptor = os.open(folder, os.O_RDONLY)

    def flock(self, operation: int) -> None:
        if self._descriptor >= 0:
            with contextlib.suppress(OSError):  # Network file systems may have no such lock.
                fcntl.flock(self._descriptor, operation)

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)

    __del__ = close


_locks: weakref.WeakValueDictionary[tuple[int, str], _Lock] = weakref.WeakValueDictionary()


def _forget_locks() -> None:
    """A forked child's copy of a descriptor would keep the lock held after the parent had died."""
    for lock in list(_locks.values()):
        lock.close()
    _locks.clear()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_forget_locks)
