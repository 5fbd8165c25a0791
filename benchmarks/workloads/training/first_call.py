"""The first call of the transformer step in a process: tracing, compiling and one run.

Each side first compiles a function of one op, so that neither is timed importing its compiler.
"""

from __future__ import annotations

import os
from functools import partial

from harness.processes import fresh
from harness.rows import Entry, Pair, Results, Row
from workloads.overhead import jit_call
from workloads.training import transformer
from workloads.training.weights import TOLERANCE


def probe(one_op: Entry, entry: Entry) -> tuple[float, Results]:
    os.environ["ABSTRACT_API_CACHE"] = ""  # So that nothing is found compiled.
    one_op().measure(1)
    contestant = entry()
    return contestant.measure(1), contestant.results()


def row(size: transformer.Size = transformer.SIZE) -> Row:
    ours = partial(probe, jit_call.ours, partial(transformer.ours, size))
    theirs = partial(probe, jit_call.with_jax, partial(transformer.with_jax, size))
    return Row(
        "first-call",
        "First call of the transformer step",
        {"torch": partial(fresh, ours)},
        {"jax.jit": partial(fresh, theirs)},
        [Pair("torch", "jax.jit", 0.5)],
        TOLERANCE,
        rounds=3,
        turn_seconds=None,
    )
