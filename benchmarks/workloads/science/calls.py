"""The scientific programs against jax.jit: a call, and the first call in a fresh process."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Sequence
from functools import partial
from typing import Any

import abstract_api as ab
from harness.processes import fresh
from harness.rows import Contestant, Entry, Pair, Results, Row, repeating
from workloads.science.programs import PROGRAMS, Library

OURS = Library(ab, ab.scan, ab.while_loop, ab.cond, ab.grad, ab.vmap, ab.logsumexp)
TOLERANCE = 1e-6
"""The Lorenz system magnifies each rounding."""
MEAN_LIMIT = 0.7


def jax_library() -> Library:
    import jax

    flow = jax.lax.scan, jax.lax.while_loop, jax.lax.cond
    return Library(jax.numpy, *flow, jax.grad, jax.vmap, jax.nn.logsumexp)


def numbered(results: Any) -> Results:
    return {
        f"result {i}": x for i, x in enumerate(results if isinstance(results, tuple) else [results])
    }


def ours(name: str, device: str) -> Contestant:
    f, arrays = PROGRAMS[name](OURS)
    return repeating(
        partial(ab.jit(f), *(ab.asarray(x, device=device, copy=True) for x in arrays)), numbered
    )


def with_jax(name: str) -> Contestant:
    import jax

    jax.config.update("jax_enable_x64", True)
    f, arrays = PROGRAMS[name](jax_library())
    call = partial(jax.jit(f), *map(jax.numpy.asarray, arrays))
    return repeating(lambda: jax.block_until_ready(call()), numbered)


def first_calls(entries: Sequence[Entry], cache: str) -> tuple[float, Results]:
    """The total for all programs but the first, which leaves out importing the compiler."""
    os.environ["ABSTRACT_API_CACHE"] = cache
    contestants = [entry() for entry in entries]
    seconds = [contestant.measure(1) for contestant in contestants]
    results = {f"{i} {k}": x for i, c in enumerate(contestants) for k, x in c.results().items()}
    return sum(seconds[1:]), results


def with_warm_cache(entries: Sequence[Entry]) -> Contestant:
    folder = tempfile.TemporaryDirectory()
    contestant = fresh(partial(first_calls, entries, folder.name))
    contestant.measure(1)
    return contestant._replace(results=lambda: (folder, contestant.results())[1])


def rows() -> list[Row]:
    programs = [
        Row(
            f"science-{name}",
            str(make.__doc__),
            {"numpy": partial(ours, name, "numpy"), "torch": partial(ours, name, "torch:cpu")},
            {"jax.jit": partial(with_jax, name)},
            [Pair("numpy", "jax.jit", 1.25), Pair("torch", "jax.jit", 1.25)],
            TOLERANCE,
            rounds=5,
        )
        for name, make in PROGRAMS.items()
    ]
    mine = [partial(ours, name, "numpy") for name in PROGRAMS]
    theirs = [partial(with_jax, name) for name in PROGRAMS]
    first = Row(
        "first-calls-of-science",
        "First calls of the twelve programs, in total",
        {
            "numpy, cold cache": partial(fresh, partial(first_calls, mine, "")),
            "numpy, warm cache": partial(with_warm_cache, mine),
        },
        {"jax.jit": partial(fresh, partial(first_calls, theirs, ""))},
        [Pair("numpy, cold cache", "jax.jit", 0.5), Pair("numpy, warm cache", "jax.jit", 0.25)],
        TOLERANCE,
        rounds=3,
        turn_seconds=None,
    )
    return [*programs, first]
