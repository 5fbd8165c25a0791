"""How many threads compiled code may use: as many as NumPy's own products."""

from __future__ import annotations

import functools
import os
from typing import Any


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
