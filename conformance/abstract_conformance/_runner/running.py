"""Running a backend's checks, in several processes if there are many."""

from __future__ import annotations

import functools
import multiprocessing
import os
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import NamedTuple

from abstract_api.errors import BackendError
from abstract_conformance._checks.collection import Check, collect
from abstract_conformance._checks.verdicts import Result
from abstract_conformance._runner.selection import matcher, sampled

# A worker takes seconds to start, and on a GPU takes memory of its own.
_CHECKS_PER_WORKER, _MAX_WORKERS = 1000, 4


class Request(NamedTuple):
    """Which checks to run."""

    backend: str
    expression: str = ""
    sample: int | None = None
    seed: int = 0
    executors: bool = False


@functools.cache
def selected(request: Request) -> list[Check]:
    """The checks that were asked for. Every process finds the same ones."""
    checks = collect(request.backend, matcher(request.expression), executors=request.executors)
    return sampled(checks, request.sample, request.seed)


def _run_one(request: Request, position: int) -> Result:
    return selected(request)[position].run()


def results_of(request: Request) -> Iterator[Result]:
    """The result of each selected check, in order."""
    count, run = len(selected(request)), functools.partial(_run_one, request)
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
        raise BackendError(
            f"{request.backend} crashed during a check. Find out which with -k."
        ) from None
