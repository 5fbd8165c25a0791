"""The call of a compiled function of one op, where the time is all in the call."""

from __future__ import annotations

from typing import Any

import numpy as np

import abstract_api as ab
from harness.rows import Contestant, Pair, Row, repeating

DATA = np.random.default_rng(0).random((2, 16), dtype=np.float32)


def add(x: Any, y: Any) -> Any:
    return x + y


def ours() -> Contestant:
    f, (x, y) = ab.jit(add), (ab.asarray(a, device="numpy") for a in DATA)
    return repeating(lambda: f(x, y))


def with_jax() -> Contestant:
    import jax

    f, (x, y) = jax.jit(add), map(jax.numpy.asarray, DATA)
    # Work is queued in order, so one more call waits for all. Waiting in each would slow jax.
    return repeating(lambda: f(x, y), wait=lambda: f(x, y).block_until_ready())


def row() -> Row:
    title = "Call of a one-op jit function"
    pairs = [Pair("numpy", "jax.jit", 1)]
    return Row("jit-call", title, {"numpy": ours}, {"jax.jit": with_jax}, pairs)
