"""A compiled step on a Dask worker of this machine, with its result read at every call."""

from __future__ import annotations

import contextlib
import functools
import time
from typing import Any

import numpy as np

import abstract_api as ab
from harness.rows import Contestant, Pair, Row, repeating

STEP_SECONDS = 0.05
WEIGHTS = np.random.default_rng(0).normal(size=(256, 256)).astype(np.float32) / 16
SMALL = np.random.default_rng(0).random(16, dtype=np.float32)
_clusters = contextlib.ExitStack()  # A cluster ends with the process of its row.


@functools.cache
def client() -> Any:
    import abstract_dask

    return _clusters.enter_context(abstract_dask.local_cluster())


def device_for(where: str) -> Any:
    if where == "local":
        return "numpy"
    import abstract_dask

    return abstract_dask.remote(client())


@ab.jit
def layers(w: ab.Tensor, count: ab.Tensor) -> ab.Tensor:
    def layer(carry: Any) -> Any:
        return carry[0] - 1, ab.tanh(carry[1] @ w + w)

    return ab.mean(ab.while_loop(lambda carry: carry[0] > 0, layer, (count, w))[1] ** 2)


@functools.cache
def layer_count() -> int:
    """How many layers take this machine `STEP_SECONDS`."""
    w, count = (ab.asarray(x, device="numpy") for x in (WEIGHTS, 100))

    def seconds() -> float:
        start = time.perf_counter()
        layers(w, count).item()
        return time.perf_counter() - start

    return round(100 * STEP_SECONDS / min(seconds() for _ in range(8)))


def long_step(where: str) -> Contestant:
    w, count = (ab.asarray(x, device=device_for(where)) for x in (WEIGHTS, layer_count()))
    return repeating(lambda: layers(w, count).item())


def sum_of_squares(x: Any) -> Any:
    return (x * x).sum()


def small_step() -> Contestant:
    f, x = ab.jit(sum_of_squares), ab.asarray(SMALL, device=device_for("remote"))
    return repeating(lambda: f(x).item())


def bare_task() -> Contestant:
    x = client().scatter(SMALL)
    return repeating(lambda: client().submit(np.dot, x, x, pure=False).result())


def rows() -> list[Row]:
    return [
        Row(
            "remote-step",
            "A jit step of 50 ms on a Dask worker",
            {"dask": functools.partial(long_step, "remote")},
            {"the same, local": functools.partial(long_step, "local")},
            [Pair("dask", "the same, local", 1.15)],
            rounds=25,
            turn_seconds=0.5,
        ),
        Row(
            "remote-call",
            "A small jit step on a Dask worker",
            {"dask": small_step},
            {"a bare Dask task": bare_task},
            [Pair("dask", "a bare Dask task", 1.5)],
            turn_seconds=0.3,
        ),
    ]
