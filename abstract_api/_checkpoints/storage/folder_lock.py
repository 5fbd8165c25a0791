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
    # A lock is listed for as long as it may be held, so a thread never waits for itself.
    if (lock := _locks.get(key)) and lock.descriptor >= 0:
        lock.flock(fcntl.LOCK_EX)  # The interrupted save may still be waiting for the lock.
        yield
        return
    with contextlib.closing(_Lock(folder)) as lock:
        _locks[key] = lock
        try:
            lock.flock(fcntl.LOCK_EX)
            yield
        finally:
            lock.flock(fcntl.LOCK_UN)


class _Lock:
    """A descriptor of a folder. It also closes when dropped, as Ctrl-C can skip any `finally`."""

    descriptor = -1

    def __init__(self, folder: str) -> None:
        with contextlib.suppress(OSError):
            self.descriptor = os.open(folder, os.O_RDONLY)

    def flock(self, operation: int) -> None:
        if self.descriptor >= 0:
            with contextlib.suppress(OSError):  # Network file systems may have no such lock.
                fcntl.flock(self.descriptor, operation)

    def close(self) -> None:
        descriptor, self.descriptor = self.descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)

    __del__ = close


_locks: weakref.WeakValueDictionary[tuple[int, str], _Lock] = weakref.WeakValueDictionary()


def _close_locks() -> None:
    """A forked child's copy of a descriptor would keep the lock held after the parent had died."""
    for lock in list(_locks.values()):
        lock.close()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_close_locks)
