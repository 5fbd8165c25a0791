"""What a workload declares: who competes, and which ratios are reported."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

Results = Mapping[str, Any]
"""Values by name, each something that `np.asarray` takes."""
Unit = Literal["seconds", "bytes"]


class Contestant(NamedTuple):
    measure: Callable[[int], float]
    """Does the work this many times, and gives the total cost."""
    results: Callable[[], Results]
    """What the work has computed so far."""


Entry = Callable[[], Contestant]
"""Sets a contestant up. It must be picklable, as it is called in another process."""


class Pair(NamedTuple):
    ours: str
    peer: str
    limit: float | None = None


class Work(NamedTuple):
    """What a call cannot avoid: bytes to move to or from memory, and flops in matrix products."""

    bytes: float = 0
    flops: float = 0


@dataclass(frozen=True)
class Row:
    name: str
    title: str
    ours: Mapping[str, Entry]
    peers: Mapping[str, Entry]
    pairs: Sequence[Pair]
    tolerance: float = 1e-5
    """For the distance between two results, relative to the peer's norm."""
    rounds: int = 9
    turn_seconds: float | None = 0.08
    """How long a batch of calls lasts. With None it is one call, which does its own warming up."""
    unit: Unit = "seconds"
    work: Work | None = None


def repeating(
    call: Callable[[], Any],
    results: Callable[[Any], Results] = lambda last: {"result": last},
    wait: Callable[[], object] = lambda: None,
) -> Contestant:
    """Times `call`. `results` gets its last value, and `wait` blocks until queued work is done."""
    last = None

    def measure(count: int) -> float:
        nonlocal last
        last = None
        start = time.perf_counter()
        for _ in range(count - 1):
            call()
        last = call()
        wait()
        return time.perf_counter() - start

    return Contestant(measure, lambda: results(last))
