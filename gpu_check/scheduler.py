"""Running stages side by side, with a worker for each core."""

from __future__ import annotations

import itertools
import os
import threading
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait

from gpu_check.plan import Stage
from gpu_check.report import Report
from gpu_check.supervisor import Launch, Lost, Worker
from gpu_check.worker import Outcome

_START_SECONDS = 120
_SECONDS_BETWEEN_WRITES = 5


def run_stages(stages: Sequence[Stage], launch: Launch, report: Report, deadline: float) -> None:
    """Run these until they are done, or until `time.monotonic()` reaches `deadline`."""
    runs = [_Run(stage, launch, report, deadline) for stage in stages]
    # Every stage gets a core before any gets a second.
    turns = itertools.zip_longest(*([run] * run.stage.processes for run in runs))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        try:
            lanes = [pool.submit(run.work) for turn in turns for run in turn if run]
            while wait(lanes, _SECONDS_BETWEEN_WRITES).not_done:
                report.write()
        except KeyboardInterrupt:
            launch.stopping.set()
            raise
    for lane in lanes:
        lane.result()


class _Run:
    """The checks that one stage has left, which its workers take in batches."""

    def __init__(self, stage: Stage, launch: Launch, report: Report, deadline: float) -> None:
        self.stage, self._launch, self._report, self._deadline = stage, launch, report, deadline
        self._batches: deque[list[str]] | None = None
        self._lock = threading.Lock()
        self._lanes = 0

    def _seconds_left(self) -> float:
        return 0 if self._launch.stopping.is_set() else max(self._deadline - time.monotonic(), 0)

    def work(self) -> None:
        """Keep one worker busy, and replace it whenever it is lost."""
        with self._lock:
            if (self._batches is not None and not self._batches) or not self._seconds_left():
                return
            self._lanes += 1
        self._report.begin(self.stage.name)
        batch: deque[str] = deque()
        try:
            while (batch or self._batches is None or self._batches) and self._seconds_left():
                self._use_a_worker(batch)
        except Lost as lost:
            self._report.add(self.stage.name, None, Outcome("failed", str(lost)), 0)
        with self._lock:
            self._lanes -= 1
            if not self._lanes:
                self._report.end(self.stage.name)

    def _use_a_worker(self, batch: deque[str]) -> None:
        worker = Worker(self.stage.source, self._launch)
        try:
            self._expect(worker.names(min(_START_SECONDS, self._seconds_left())))
            while (left := self._seconds_left()) and self._refill(batch):
                name, start = batch.popleft(), time.monotonic()
                outcome = worker.run(name, min(self.stage.check_seconds, left))
                self._report.add(self.stage.name, name, outcome, time.monotonic() - start)
                if outcome.is_fatal or self.stage.is_isolated:
                    return
        finally:
            worker.close()

    def _expect(self, names: list[str]) -> None:
        with self._lock:
            if self._batches is None:
                names = [name for name in names if self.stage.only in name]
                self._report.expect(self.stage.name, names)
                # The checks of one op stay together, so that one process compiles its kernels.
                by_op = itertools.groupby(names, lambda name: name.partition("-")[0])
                self._batches = deque(list(batch) for _, batch in by_op)

    def _refill(self, batch: deque[str]) -> bool:
        with self._lock:
            if not batch and self._batches:
                batch.extend(self._batches.popleft())
        return bool(batch)
