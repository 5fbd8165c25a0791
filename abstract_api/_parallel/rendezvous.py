"""Running the parts of a parallel context in threads, which synchronise at collectives."""

from __future__ import annotations

import contextvars
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, TypeVar

from abstract_api._core.op_record import Signature
from abstract_api._parallel.handles import Parts
from abstract_api._support.call_site import on_behalf_of, user_line
from abstract_api._support.locks import new_lock
from abstract_api.errors import BackendError

_T = TypeVar("_T")
RunCollective = Callable[[Signature, Sequence[Parts]], Sequence[Any]]
"""From a collective and the inputs of each part, the result of each part."""


class _ThreadState(threading.local):
    # Not a context variable: a backend may run its kernels in a context of its own.
    rendezvous: Callable[[Signature, Parts], Any] | None = None
    """If this thread is running a part, waits for the others and gives a collective's result."""


this_thread = _ThreadState()


class _Rendezvous:
    """A barrier for the parts of one call. The last to arrive runs the collective."""

    def __init__(self, size: int, run_collective: RunCollective) -> None:
        self._size = size
        self._run_collective = run_collective
        self._changed = threading.Condition()
        self._waiting: dict[int, tuple[Signature, Parts]] = {}
        self._results: dict[int, Any] = {}
        self._finished: list[int] = []
        self.abandoned: set[int] = set()
        """The parts that failed only because they waited for one that did not come."""

    def run_part(self, rank: int, task: Callable[[int], _T]) -> _T:
        this_thread.rendezvous = lambda signature, inputs: self._arrive(rank, signature, inputs)
        try:
            return task(rank)
        finally:
            this_thread.rendezvous = None
            self.leave(rank)

    def leave(self, rank: int) -> None:
        with self._changed:
            self._finished.append(rank)
            self._changed.notify_all()

    def _arrive(self, rank: int, signature: Signature, inputs: Parts) -> Any:
        with self._changed:
            self._waiting[rank] = signature, inputs
            if len(self._waiting) == self._size:
                self._complete()
            self._changed.wait_for(lambda: rank in self._results or self._finished)
            if rank not in self._results:
                self.abandoned.add(rank)
                raise BackendError(
                    f"part {rank} reached {signature.op.name}, and part {self._finished[0]} "
                    "finished without it. Every part must run the same collectives, in the same "
                    "order."
                )
            return self._results.pop(rank)

    def _complete(self) -> None:
        signatures, inputs = zip(*map(self._waiting.pop, range(self._size)), strict=True)
        first = signatures[0]
        for rank, other in enumerate(signatures):
            if (other.op, other.attrs) != (first.op, first.attrs):
                raise BackendError(
                    f"part 0 reached {first.op.name}{first.attrs}, but part {rank} reached "
                    f"{other.op.name}{other.attrs}. Every part must run the same collectives, in "
                    "the same order."
                )
        # This thread now acts for all the parts.
        own, this_thread.rendezvous = this_thread.rendezvous, None
        try:
            self._results = dict(enumerate(self._run_collective(first, inputs)))
        finally:
            this_thread.rendezvous = own
        self._changed.notify_all()


class PartThreads:
    """A thread for each part but the first, which runs in the caller's."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._lock = new_lock()
        self._pools: dict[int, ThreadPoolExecutor] = {}

    def run(self, task: Callable[[int], _T], run_collective: RunCollective) -> list[_T]:
        """`task(rank)` for every rank. Once all have ended, raises the root cause, if any."""
        rendezvous = _Rendezvous(self._size, run_collective)
        # Two calls that shared the threads could each hold some, and wait for the rest for ever.
        with self._lock:
            others = []
            errors: list[BaseException | None] = [None]
            try:
                with on_behalf_of(user_line()):  # That line is not on the workers' stacks.
                    for rank in range(1, self._size):
                        within = contextvars.copy_context().run
                        others.append(self._pool().submit(within, rendezvous.run_part, rank, task))
                first = rendezvous.run_part(0, task)
            except BaseException as error:
                rendezvous.leave(0)
                errors = [error]
            wait(others)
        errors += [other.exception() for other in others]
        for rank in sorted(range(len(errors)), key=rendezvous.abandoned.__contains__):
            if (cause := errors[rank]) is not None:
                raise cause
        return [first, *(other.result() for other in others)]

    def _pool(self) -> ThreadPoolExecutor:
        process = os.getpid()  # A fork leaves the threads behind.
        if process not in self._pools:
            self._pools[process] = ThreadPoolExecutor(self._size - 1, "abstract_api.parallel")
        return self._pools[process]
