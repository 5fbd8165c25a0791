"""Sharing the blocks of a chain among threads, as many as NumPy's own products may use."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import os
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from concurrent.futures import Future, ThreadPoolExecutor

# With fewer, waking a thread takes longer than the blocks do.
_BLOCKS_PER_THREAD = 4
# The threads take turns at the interpreter between ops, which more of them would only queue for.
_MAX_THREADS = 8


def share(run: Callable[[Iterable[Any]], None], blocks: Sequence[Any]) -> None:
    """Call `run` here and on other threads. Each takes the next block whenever it is free."""
    count = min(len(blocks) // _BLOCKS_PER_THREAD, _MAX_THREADS)
    if count < 2 or (count := min(count, thread_limit())) < 2:
        run(blocks)
        return
    pending = [*[None] * count, *reversed(blocks)]
    helpers: list[Future[None]] = []
    try:
        with contextlib.suppress(RuntimeError):  # No thread can start while Python shuts down.
            for _ in range(count - 1):
                # The context holds NumPy's error state.
                within = contextvars.copy_context().run
                helpers.append(_pool().submit(within, run, iter(pending.pop, None)))
        run(iter(pending.pop, None))
    finally:
        del pending[count:]
        for helper in helpers:
            if not helper.cancel():
                helper.result()


def thread_limit() -> int:
    """The limit on BLAS, which follows OMP_NUM_THREADS and its like, and threadpoolctl."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [library.num_threads for library in _blas_libraries()]
    if not limits:
        settings = map(os.environ.get, ("OMP_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"))
        limits = [int(text) for text in settings if text and text.isdecimal()]
    return min([cores or 1, *filter(None, limits)])


@functools.cache
def _blas_libraries() -> list[Any]:
    from threadpoolctl import ThreadpoolController

    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


@functools.cache
def _pool() -> ThreadPoolExecutor:
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(_MAX_THREADS - 1, thread_name_prefix="abstract_numpy")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)
