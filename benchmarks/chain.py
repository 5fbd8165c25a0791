"""Shows that a long chain of ops costs time and memory in proportion to its length."""

from __future__ import annotations

import gc
import itertools
import math
import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

from rich.console import Console
from rich.table import Table

import abstract_api as ab

SHORT, LONG = 10_000, 100_000
LIMIT = 15
"""For ten times the length. Quadratic growth would give 100."""
ROUNDS = 3
STAGES = "trace", "trace the gradient", "compile and run", "run again", "eager gradient"


def _peak_megabytes() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (2**20 if sys.platform == "darwin" else 2**10)


class _Clock:
    """It stands still while the garbage collector runs.

    Python walks the whole heap whenever that has grown by a quarter. That is linear in the long
    run, but a short chain ends before the first walk, and so is no measure for a long one.
    """

    def __init__(self) -> None:
        self.collecting = 0.0
        gc.callbacks.append(self._note)

    def _note(self, phase: str, details: object) -> None:
        self.collecting += time.perf_counter() * (-1 if phase == "start" else 1)

    def now(self) -> float:
        return time.perf_counter() - self.collecting


def measure(length: int) -> list[float]:
    """The seconds that each stage takes, and then the growth of the process's peak memory."""

    def chain(x: ab.Tensor, steps: int = length // 2) -> ab.Tensor:
        for _ in range(steps):
            x = ab.sin(x) * 1.00001
        return x

    x = ab.asarray(1.0, dtype=ab.float64)
    ab.jit(ab.grad(chain))(x, 1)
    clock = _Clock()
    before, marks = _peak_megabytes(), [clock.now()]
    function = ab.trace(chain, x)
    marks.append(clock.now())
    gradient = ab.trace(ab.grad(function), x)
    marks.append(clock.now())
    found = []
    for f in (gradient, gradient, ab.grad(chain)):
        found.append(f(x).item())
        marks.append(clock.now())

    value, slope = 1.0, 1.0
    for _ in range(length // 2):
        value, slope = math.sin(value) * 1.00001, slope * math.cos(value) * 1.00001
    if not all(math.isclose(y, slope, rel_tol=1e-9) for y in found):
        raise AssertionError(f"the gradients are {found}, not {slope}")
    return [*(b - a for a, b in itertools.pairwise(marks)), _peak_megabytes() - before]


def main() -> int:
    # Peak memory never falls, so each measurement has a process of its own.
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        runs = list(pool.map(measure, [SHORT, LONG] * ROUNDS))
    short, long = (
        [statistics.fmean(column) for column in zip(*runs[i::2], strict=True)] for i in (0, 1)
    )
    table = Table("", f"{SHORT:,} ops", f"{LONG:,} ops", f"ratio (limit {LIMIT})", box=None)
    labels = [*(f"{stage}, s" for stage in STAGES), "peak memory, MB"]
    for label, a, b in zip(labels, short, long, strict=True):
        table.add_row(label, f"{a:.3g}", f"{b:.3g}", f"{b / a:.1f}")
    Console().print(table)
    return int(any(b / a > LIMIT for a, b in zip(short, long, strict=True)))


if __name__ == "__main__":
    sys.exit(main())
