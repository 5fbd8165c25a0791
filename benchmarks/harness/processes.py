"""Running things in processes of their own, and reading their memory."""

from __future__ import annotations

import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Literal, TypeVar

from harness.rows import Contestant, Results

T = TypeVar("T")


def in_process(method: Literal["fork", "spawn"], function: Callable[[], T]) -> T:
    """What `function` returns in a new process. A fork saves importing the libraries again."""
    with ProcessPoolExecutor(1, get_context(method)) as pool:
        return pool.submit(function).result()


def memory(field: str) -> int:
    """The bytes that the kernel counts for this process: "VmRSS" now, and "VmHWM" at its peak."""
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found is not None
    return int(found[1]) * 1024


def probing(probe: Callable[[], tuple[float, Results]]) -> Contestant:
    """A contestant whose `probe` measures its own cost, and gives that with its results."""
    last: Results = {}

    def measure(count: int) -> float:
        nonlocal last
        total = 0.0
        for _ in range(count):
            cost, last = probe()
            total += cost
        return total

    return Contestant(measure, lambda: last)


def fresh(probe: Callable[[], tuple[float, Results]]) -> Contestant:
    """Like `probing`, with a new interpreter for each call."""
    return probing(lambda: in_process("spawn", probe))
