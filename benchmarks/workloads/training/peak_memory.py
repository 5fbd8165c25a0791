"""How far making the transformer and its optimiser, and training it, raise a process's peak RSS."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from harness.processes import fresh, memory
from harness.rows import Contestant, Pair, Results, Row
from workloads.training import transformer
from workloads.training.transformer import Size
from workloads.training.weights import TOLERANCE

STEPS = 4


def probe(entry: Callable[[Size], Contestant], size: Size) -> tuple[float, Results]:
    # A tiny model loads the code first. torch.optim imports more of it than the model has weights.
    entry(transformer.TINY).measure(1)
    before = memory("VmRSS")
    contestant = entry(size)
    contestant.measure(STEPS)
    return memory("VmHWM") - before, contestant.results()


def row(size: Size = transformer.SIZE) -> Row:
    return Row(
        "peak-memory",
        "Peak memory of the transformer step",
        {"torch": partial(fresh, partial(probe, transformer.ours, size))},
        {"torch.nn eager": partial(fresh, partial(probe, transformer.with_torch, size))},
        [Pair("torch", "torch.nn eager", 1)],
        TOLERANCE,
        rounds=3,
        turn_seconds=None,
        unit="bytes",
    )
