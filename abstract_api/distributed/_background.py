"""Running the collectives of a compiled function in a thread, while the function goes on.

Each rank offers them in the order in which it started them. If the offers differ, all ranks take
the first that is left in the program's order, which is also what a rank does that overlaps nothing.
So they always agree, however each was compiled.
"""

from __future__ import annotations

import atexit
import contextlib
import contextvars
import os
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

_IDLE_SECONDS = 5.0
# How long an error, or an exit, is held back so that what is in flight can end.
_GRACE_SECONDS = 2.0


class OutOfOrder(Exception):
    """The ranks offered different collectives, and one of them was ahead of the program's order."""


class Job(NamedTuple):
    """A collective that has been started."""

    run: Callable[[int], Any]
    """Given how many unfinished ones it would overtake, its result."""
    give_up: Callable[[], NoReturn]
    """Raises on all ranks, in place of the collective that they are waiting for."""


@dataclass(eq=False)
class Flight:
    """The collectives that one call of a compiled function starts, numbered in program order."""

    unfinished: list[int]
    queued: dict[int, Job] = field(default_factory=dict)
    """In the order of their starts."""
    postponed: dict[int, Callable[[], Any]] = field(default_factory=dict)
    """Those that the caller will run itself, as among the parts of a parallel context."""
    results: dict[int, Any] = field(default_factory=dict)
    awaited: int = 0
    error: BaseException | None = None
    is_stalled: bool = False
    """Whether the caller is starting no more of them, for now or for good."""
    is_abandoned: bool = False
    workers: set[Worker] = field(default_factory=set)


class Worker:
    """The thread of one process group. It runs one collective at a time, and ends when idle."""

    def __init__(self, transport: Any) -> None:
        self._transport = weakref.ref(transport)
        self._changed = threading.Condition()
        self._flight: Flight | None = None
        """The one that has a collective queued or running."""
        self._thread: threading.Thread | None = None
        self._process = os.getpid()
        self._has_abandoned = False

    @property
    def is_busy(self) -> bool:
        """Whether a collective is queued or running."""
        return self._flight is not None

    def submit(self, flight: Flight, number: int, job: Job) -> None:
        """Have `job` run in the background."""
        with self._changed:
            if self._flight is not flight:
                self.drain()
            if flight.error is not None:
                raise flight.error
            if self._thread is None:  # First, as a job with no thread would be awaited for ever.
                thread = threading.Thread(
                    target=contextvars.Context().run,
                    args=(self._serve,),
                    name="abstract_api.collectives",
                    daemon=True,
                )
                thread.start()
                self._thread = thread
            flight.workers.add(self)
            flight.queued[number], flight.is_stalled, self._flight = job, False, flight
            self._changed.notify_all()

    def result(self, flight: Flight, number: int) -> Any:
        """Wait for a job. The group's timeout bounds each of its exchanges."""
        with self._changed:
            self._changed.wait_for(lambda: number in flight.results or flight.error)
            if flight.error is not None:
                raise flight.error
            return flight.results.pop(number)

    def drain(self, timeout: float | None = None) -> bool:
        """Wait until nothing is in flight, and say whether that is so."""
        if self._flight is None or os.getpid() != self._process:
            return True
        with self._changed:
            if self._flight is not None:
                self._flight.is_stalled = True
                self._changed.notify_all()
            return self._changed.wait_for(lambda: self._flight is None, timeout)

    def take_abandoned(self) -> bool:
        """Whether a call has been abandoned since the last collective, which the next must say."""
        if self._flight is not None and self._flight.is_abandoned:
            return False
        found, self._has_abandoned = self._has_abandoned, False
        return found

    def abandon(self, flight: Flight, cause: BaseException) -> None:
        """The call has raised, on this rank alone for all that is known."""
        with self._changed:
            flight.is_abandoned = flight.is_stalled = True
            self._changed.notify_all()
        if isinstance(cause, Exception) and flight.error is None:
            # If all ranks have raised, all have started the same collectives, and stay in step.
            self._has_abandoned = True
            self.drain(_GRACE_SECONDS)
        else:
            self._fail(f"a compiled function that {type(cause).__name__} ended")

    def stop(self) -> None:
        """Send nothing more, and give the collective that is running a moment to end."""
        if self._flight is not None:
            self._fail("a compiled function that was still running at shutdown")
            self.drain(_GRACE_SECONDS)

    def _fail(self, where: str) -> None:
        if (transport := self._transport()) is not None:
            transport.fail(where)

    def _serve(self) -> None:
        while True:
            with self._changed:
                if self._thread is not threading.current_thread():
                    return  # Ctrl-C came between its start and the note of it.
                if not self._changed.wait_for(lambda: self._flight, _IDLE_SECONDS):
                    self._thread = None
                    return
            self._run_next()

    def _run_next(self) -> None:
        flight = self._flight
        assert flight is not None
        result = error = None
        with self._changed:
            number = next(iter(flight.queued))
        try:
            number, result = self._agreed(flight, number)
        except BaseException as raised:
            error = raised
        with self._changed:
            if error is None:
                flight.results[number] = result
                flight.unfinished.remove(number)
                del flight.queued[number], result
            else:
                # The other ranks stop at the same collective, so the rest must not be sent.
                flight.error = error
                flight.queued.clear()
                if flight.is_abandoned:  # No one is left to hear of it.
                    self._fail("a collective of a compiled function that had raised")
            if not flight.queued:
                self._flight = None
            self._changed.notify_all()

    def _agreed(self, flight: Flight, number: int) -> tuple[int, Any]:
        """Offer a collective. Gives the number and the result of the one that the ranks run."""
        offered, first = flight.queued[number], flight.unfinished[0]
        with contextlib.suppress(OutOfOrder):
            return number, offered.run(flight.unfinished.index(number))
        with self._changed:
            self._changed.wait_for(lambda: first in flight.queued or flight.is_stalled)
            job = flight.queued.get(first)
        return first, job.run(0) if job else offered.give_up()


_workers: weakref.WeakKeyDictionary[Any, Worker] = weakref.WeakKeyDictionary()


def worker_of(transport: Any) -> Worker:
    """The one worker of a transport."""
    found = _workers.get(transport)
    if found is None:
        found = _workers.setdefault(transport, Worker(transport))
        # Last in, first out: it must precede the exit handler that destroys the group.
        atexit.unregister(stop_workers)
        atexit.register(stop_workers)
    return found


def stop_workers() -> None:
    """A thread that returned from torch while the interpreter shuts down would abort it."""
    for worker in list(_workers.values()):
        worker.stop()
