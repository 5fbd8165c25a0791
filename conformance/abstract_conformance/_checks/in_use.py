"""What only shows in use: several threads, work that is put off, and memory in a long loop."""

from __future__ import annotations

import ctypes
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import abstract_api as ab
from abstract_conformance._checks.compare import require, require_equal
from abstract_conformance._checks.interfaces import Workbench, rule

_HINT = "If its arrays are lazy, give the context `evaluate`."
_MOST_GROWTH = 16 << 20
_STATM = Path("/proc/self/statm")


def _in_new_thread(f: Callable[[], Any]) -> Any:
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(f).result()


@rule("eager")
def a_tensor_can_be_used_in_any_thread(w: Workbench) -> None:
    def compute(f: Callable[[ab.Tensor], ab.Tensor]) -> ab.Tensor:
        return f(ab.asarray([1, 2], device=w.host))

    for f in (
        (lambda x: (x + x)[::-1]),
        ab.jit(lambda x: (x + x)[::-1] * ab.arange(1, 3) // ab.arange(1, 3)),
    ):
        ours, theirs = compute(f), _in_new_thread(lambda f=f: compute(f))  # type: ignore[misc]
        require_equal(_in_new_thread(ours.tolist), [4, 2], "read in another thread, a tensor")
        require_equal((theirs + ours).tolist(), [8, 4], "a sum of two threads' tensors")


@rule("eager")
def threads_compute_at_the_same_time(w: Workbench) -> None:
    def total(x: ab.Tensor, k: ab.Tensor) -> ab.Tensor:
        return ab.sum(ab.where(x < k, x * k, x)[x[::-1]])

    x, compiled = ab.arange(300, device=w.host), ab.jit(total)

    def run(k: int) -> list[Any]:
        return [f(x, ab.asarray(k, device=w.host)).item() for f in [total, compiled] * 5]

    with ThreadPoolExecutor(4) as pool:
        for k, found in enumerate(pool.map(run, range(8))):
            expected = sum(i * k if i < k else i for i in range(300))
            require_equal(found, [expected] * 10, "with four threads at work, one's results")


@rule("eager")
def all_is_computed_after_synchronize(w: Workbench) -> None:
    def work(x: ab.Tensor) -> ab.Tensor:
        y = x
        for _ in range(12):
            y = y @ x
        return y[0, 0]

    def is_done(f: Callable[[ab.Tensor], ab.Tensor]) -> bool:
        start = time.perf_counter()
        y = f(x)
        w.host.synchronize()
        middle = time.perf_counter()
        require_equal(y.item(), 1 / 256)
        return time.perf_counter() - middle < max(middle - start, 0.0005)

    x = ab.asarray(np.full((256, 256), 1 / 256, np.float32), device=w.host)
    for f in work, ab.jit(work):
        f(x).item()
        message = f"reading a result took longer than computing it and waiting for it. {_HINT}"
        require(any(is_done(f) for _ in range(5)), message)  # Any one may be interrupted.


def _require_no_growth(
    advance: Callable[[ab.Tensor], ab.Tensor], x: ab.Tensor, what: str
) -> ab.Tensor:
    """An allocator may grow once. What keeps its history grows again, as nothing is read."""
    if not _STATM.exists():
        raise ab.errors.UnsupportedError("memory is measured only on Linux", op="memory", dtype="")

    def resident() -> int:
        # Memory that is free but resident could be used again, and would not show.
        getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
        return int(_STATM.read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    for _ in range(3):
        before, x = resident(), advance(x)
        if (growth := resident() - before) < _MOST_GROWTH:
            return x
    raise AssertionError(f"{what} keeps growing, by {growth >> 20} MB at a time. {_HINT}")


@rule("eager")
def a_long_python_loop_takes_no_more_memory(w: Workbench) -> None:
    def advance(x: ab.Tensor) -> ab.Tensor:
        for _ in range(400):
            x = ab.maximum(x, ab.asarray(np.ones(1 << 16, np.int64), device=w.host))
        return x

    x = ab.zeros(1 << 16, dtype=ab.int64, device=w.host)
    require_equal(_require_no_growth(advance, x, "a loop of eager ops")[-1].item(), 1)


@rule("eager")
def a_long_compiled_loop_takes_no_more_memory(w: Workbench) -> None:
    def step(carry: tuple[ab.Tensor, ab.Tensor]) -> tuple[ab.Tensor, ab.Tensor]:
        i, x = carry
        return i - 1, ((x + i) * 3 - x - x - i * 3) | 1

    def by_while(x: ab.Tensor) -> Any:
        return ab.while_loop(lambda carry: carry[0] > 0, step, (turns, x))[1]

    def by_scan(x: ab.Tensor) -> Any:
        return ab.scan(lambda carry, _: (step(carry), None), (turns, x), length=8000)[0][1]

    turns, x = (ab.asarray(n, device=w.host) for n in (8000, [5, 7]))
    for loop, name in (by_while, "while_loop"), (by_scan, "scan"):
        compiled = ab.jit(loop)
        require_equal(_require_no_growth(compiled, x, f"a compiled {name}").tolist(), [5, 7])
