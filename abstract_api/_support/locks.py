"""Locks that neither a forked child nor a signal handler waits on for ever."""

from __future__ import annotations

import functools
import os
import threading
import weakref
from _thread import RLock
from collections.abc import Callable
from typing import Any, TypeVar

_T = TypeVar("_T")
_locks: weakref.WeakSet[RLock] = weakref.WeakSet()


def new_lock() -> RLock:
    """A re-entrant lock. In a forked child it is free, unless the thread that forked holds it."""
    lock = threading.RLock()
    _locks.add(lock)
    return lock


def cached_property(compute: Callable[[Any], _T]) -> functools.cached_property[_T]:
    """`functools.cached_property`, which on Python 3.11 holds a lock while it computes."""
    cached = functools.cached_property(compute)
    vars(cached)["lock"] = new_lock()
    return cached


def _free_orphans() -> None:
    # Only the thread that forked lives on in the child, so no other will ever release a lock.
    for lock in list(_locks):
        if lock.acquire(blocking=False):
            lock.release()
        else:
            lock._at_fork_reinit()  # type: ignore[attr-defined]


def finish_before_fork(lock: RLock) -> None:
    """Make a fork wait for `lock`, because a child could not finish the work that it guards."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_free_orphans)
