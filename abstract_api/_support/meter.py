"""`Meter`: how compiled code reports to `ab.monitoring` and `ab.profile`."""

from __future__ import annotations

import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from abstract_api._support.call_site import SourceLine
from abstract_api._support.counters import OPS_RUN, Labels
from abstract_api._support.spans import RECORDERS, Device, listeners, span

_KernelInfo = tuple[tuple[str, ...], SourceLine | None]


class _Thread(threading.local):
    remaining: Iterator[_KernelInfo] = iter(())
    """The steps that the innermost timed run has yet to take."""


_thread = _Thread()


@functools.lru_cache(1024)
def _title(ops: tuple[str, ...]) -> str:
    return "+".join(ops if len(ops) <= 4 else dict.fromkeys(ops))


class Meter:
    """For one compiled function. Each of `steps` is the names of a kernel's ops, and their line.

    The code keeps its meter alive, and calls `next(runs)` at each run. If there are `profiles`
    and it `is_watched`, it runs `by_steps`, with each of its kernels `clocked`. Machine code counts
    its own runs, which `count` reads.
    """

    profiles: Sequence[object] = RECORDERS

    def __init__(
        self,
        name: str,
        device: Device,
        steps: Sequence[_KernelInfo],
        count: Callable[[], int] | None = None,
    ) -> None:
        self._name = name
        self._device = device
        shared: dict[_KernelInfo, _KernelInfo] = {}  # A long graph repeats a few lines.
        self._steps = [shared.setdefault(step, step) for step in steps]
        counts = collections.Counter(op for ops, _ in steps for op in ops)
        amounts: dict[Labels, int] = {(device.name, op): n for op, n in counts.items()}
        self.runs = OPS_RUN.bundle(self, amounts, count)

    def is_watched(self) -> bool:
        """Whether a profile follows this thread."""
        return bool(listeners("call"))

    def by_steps(self, run: Callable[[list[Any]], Any], arrays: list[Any]) -> Any:
        """`run(arrays)`, which calls one clocked kernel for each step, in order."""
        outer, _thread.remaining = _thread.remaining, iter(self._steps)
        try:
            with span(self._name, "call", self._device):
                return run(arrays)
        finally:
            _thread.remaining = outer

    def clocked(self, kernel: Callable[..., Any]) -> Callable[..., Any]:
        """`kernel`, timed as the next step of the run. It must leave nothing unevaluated."""

        def timed(*arrays: Any, **options: Any) -> Any:
            ops, source = next(_thread.remaining)
            with span(_title(ops), "op", self._device, source) if ops else contextlib.nullcontext():
                return kernel(*arrays, **options)

        return timed

    @contextlib.contextmanager
    def timeline(self) -> Iterator[Callable[[int], None]]:
        """For machine code: gives `start(i)`, which ends one step's span and begins step `i`'s."""
        with span(self._name, "call", self._device), contextlib.ExitStack() as current:

            def start(i: int) -> None:
                current.close()
                ops, source = self._steps[i]
                current.enter_context(span(_title(ops), "op", self._device, source))

            yield start

    def as_whole(
        self,
        run: Callable[..., Any],
        evaluated: Callable[..., Any],
        check: Callable[[Any], None] | None = None,
    ) -> Callable[[list[Any]], Any]:
        """An executor's function of arrays, as one of a list, counted and timed in one piece.

        `evaluated` is the same, but leaves no lazy array to compute after the clock has stopped.
        Its results go to `check` until they have once passed. If it has a method `profiled`, that
        runs in a profile instead, and times its own steps.
        """
        profiled = getattr(run, "profiled", None)

        def whole(arrays: list[Any]) -> Any:
            nonlocal check
            next(self.runs)
            if not (RECORDERS or check):
                return run(*arrays)
            if profiled and self.is_watched():
                return profiled(*arrays)
            with span(self._name, "executor", self._device):
                results = (evaluated if RECORDERS else run)(*arrays)
            if unchecked := check:
                unchecked(results)
                check = None
            return results

        return whole
