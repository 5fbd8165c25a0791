"""Running a backend's checks, in several processes if there are many."""

from __future__ import annotations

import functools
import multiprocessing
import os
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from abstract_api.errors import BackendError
from abstract_conformance._checks import Check, Result, collect
from abstract_conformance._selection import matcher

# A worker takes seconds to start, and on a GPU takes memory of its own.
_CHECKS_PER_WORKER, _MAX_WORKERS = 1000, 4


@functools.cache
def selected(backend: str, expression: str) -> list[Check]:
    """The checks whose names match. Every process finds the same ones."""
    return collect(backend, matcher(expression))


def _run_one(backend: str, expression: str, position: int) -> Result:
    return selected(backend, expression)[position].run()


def results_of(backend: str, expression: str) -> Iterator[Result]:
    """The result of each selected check, in order."""
    count, run = (
        len(selected(backend, expression)),
        functools.partial(_run_one, backend, expression),
    )
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    workers = min(cores or 1, _MAX_WORKERS, count // _CHECKS_PER_WORKER)
    if workers < 2:
        yield from map(run, range(count))
        return
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # With more threads than cores, they spin.
    try:
        with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
            yield from pool.map(run, range(count), chunksize=50)
    except BrokenProcessPool:
        raise BackendError(f"{backend} crashed during a check. Find out which with -k.") from None
