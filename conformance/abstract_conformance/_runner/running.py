"""Running a backend's checks in other processes, so that a crash or a hang costs only one."""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import os
import queue
import signal
import threading
from collections import Counter, deque
from collections.abc import Generator, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from abstract_api.errors import BackendError
from abstract_conformance._checks.collection import Check, collect
from abstract_conformance._checks.verdicts import Result, Status, place_of
from abstract_conformance._checks.watch import WATCH, Clue, Suspect
from abstract_conformance._runner.selection import matcher, sampled

# A worker takes seconds to start, and on a GPU takes memory of its own.
_CHECKS_PER_WORKER, _MAX_WORKERS, _BATCH = 500, 4, 25
_DEATHS_BEFORE_DEADLY = 2


class Request(NamedTuple):
    """Which checks to run."""

    backend: str
    expression: str = ""
    sample: int | None = None
    seed: int = 0
    executors: bool = False
    timeout: float = 60
    """The seconds after which a check counts as hung. One that may compile gets ten times that."""


def selected(request: Request, among: frozenset[str] | None = None) -> list[Check]:
    """The checks that were asked for."""
    matches = matcher(request.expression)

    def wanted(name: str) -> bool:
        return matches(name) and (among is None or name in among)

    checks = collect(request.backend, wanted, executors=request.executors)
    return sampled(checks, request.sample, request.seed)


def results_of(request: Request, checks: Sequence[Check]) -> Generator[tuple[Check, Result]]:
    """Each check with its result, as they finish."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    count = max(min(cores or 1, _MAX_WORKERS, len(checks) // _CHECKS_PER_WORKER), 1)
    if count > 1:
        os.environ.setdefault("OMP_NUM_THREADS", "1")  # With more threads than cores, they spin.
    # The supervisors share this iterator. Once they are closed, they raise at their next batch.
    batches = iter([checks[i : i + _BATCH] for i in range(0, len(checks), _BATCH)])
    finished: queue.SimpleQueue[Any] = queue.SimpleQueue()
    deaths = _Deaths()
    supervisors = [_Supervisor(request, deaths) for _ in range(count)]

    def supervise(supervisor: _Supervisor) -> None:
        try:
            while batch := next(batches, None):
                for outcome in supervisor.run(batch):
                    finished.put(outcome)
        except BaseException as error:
            finished.put(error)

    try:
        for supervisor in supervisors:
            threading.Thread(target=supervise, args=[supervisor], daemon=True).start()
        for _ in checks:
            if isinstance(outcome := finished.get(), BaseException):
                raise outcome
            yield outcome
    finally:
        for supervisor in supervisors:
            supervisor.close()


class _Died(Exception):
    """The worker crashed or hung. The message says which."""

    def __init__(self, how: str, clue: Clue, has_hung: bool) -> None:
        super().__init__(how)
        self.clue, self.has_hung = clue, has_hung


class _Deaths:
    """Counts the crashes and hangs of each kernel, so that a repeat offender is not run again."""

    def __init__(self) -> None:
        self._counts: Counter[Suspect] = Counter()
        self._lock = threading.Lock()

    def add(self, suspect: Suspect, has_hung: bool) -> None:
        with self._lock:
            self._counts[suspect] += _DEATHS_BEFORE_DEADLY if has_hung else 1
            self._counts[Suspect(suspect.op, None)] += has_hung

    def deadly(self) -> frozenset[Suspect]:
        with self._lock:
            return frozenset(s for s, n in self._counts.items() if n >= _DEATHS_BEFORE_DEADLY)


class _Supervisor:
    """Has one worker at a time run checks, and starts another if that dies."""

    def __init__(self, request: Request, deaths: _Deaths) -> None:
        self._request, self._deaths = request, deaths
        self._worker: Any = None
        self._lock, self._is_closed = threading.Lock(), False

    def run(self, batch: Sequence[Check]) -> Iterator[tuple[Check, Result]]:
        pending = deque(batch)
        while pending:
            self._give(pending, is_inquest=False)
            try:
                while pending:
                    result = self._result(pending[0])
                    yield pending.popleft(), result
            except _Died as death:
                check = pending.popleft()
                yield check, self._inquest(check, death)

    def _inquest(self, check: Check, first: _Died) -> Result:
        """Run the check again, one kernel at a time, to find the one that it dies in."""
        self._give([check], is_inquest=True)
        try:
            self._result(check)
        except _Died as death:
            program, suspect, where = death.clue
            detail = str(first if first.has_hung and death.has_hung else death)
            if suspect:
                self._deaths.add(suspect, death.has_hung)
                detail += f"\n{place_of(suspect)}: {where}"
            detail += f"\n\n{program}" * bool(program)
            return check.settled(Result(Status.FAILED, detail, culprit=suspect and suspect.op))
        return Result(Status.FAILED, f"{first}, but not when the check was run again by itself")

    def _give(self, checks: Sequence[Check], is_inquest: bool) -> None:
        with self._lock:
            if self._is_closed:
                raise BackendError("the run has ended")
            if self._worker is None:
                context = multiprocessing.get_context("spawn")
                self._pipe, other_end = context.Pipe()
                self._worker = context.Process(target=_work, args=(self._request, other_end))
                self._worker.start()
                other_end.close()
        try:
            self._pipe.send(([check.name for check in checks], self._deaths.deadly(), is_inquest))
            problem = self._pipe.recv()  # It has found the checks.
        except (EOFError, OSError):
            problem = self._end()
        if problem:
            raise BackendError(f"cannot test {self._request.backend} in another process: {problem}")

    def _result(self, check: Check) -> Result:
        clue, patience = Clue(), self._request.timeout * (10 if check.may_compile else 1)
        while True:
            seconds = self._request.timeout / 4 if clue.suspect else patience
            try:
                if not self._pipe.poll(seconds):
                    self._end()
                    raise _Died(f"the process hung, and was ended after {seconds:g} s", clue, True)
                message = self._pipe.recv()
            except (EOFError, OSError):
                raise _Died(self._end(), clue, False) from None
            if isinstance(message, Result):
                return message
            clue = message

    def _end(self) -> str:
        """End the worker if it lives, and say how it ended."""
        with self._lock:
            worker, self._worker = self._worker, None
        if worker is None:
            return "the run has ended"
        self._pipe.close()
        worker.join(1)
        worker.kill()
        worker.join()
        if worker.exitcode >= 0:
            return f"the process exited with status {worker.exitcode}"
        names = {number.value: number.name for number in signal.Signals}
        return f"the process crashed with {names.get(-worker.exitcode, 'a signal')}"

    def close(self) -> None:
        self._is_closed = True
        self._end()


def _work(request: Request, pipe: Connection) -> None:
    """The life of a worker."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    find = functools.partial(collect, request.backend, executors=request.executors)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            names, WATCH.deadly, is_inquest = pipe.recv()
            WATCH.tell = pipe.send if is_inquest else None
            try:
                by_name = {check.name: check for check in find(frozenset(names).__contains__)}
                checks = [by_name[name] for name in names]
            except Exception as error:
                pipe.send(f"{type(error).__name__}: {error}")
                return
            pipe.send(None)
            for check in checks:
                pipe.send(check.run())
