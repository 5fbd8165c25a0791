"""Timing primitives and models on a backend."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import numpy as np

import abstract_api as ab
from abstract_api.backend import OPS, OpRecord
from abstract_conformance._samples.models import MODELS, values
from abstract_conformance.shorthand import run

LARGE, SMALL, SCALE = 512, 2, 6
"""The sides of the primitives' square arrays, and how much the models are widened."""
_SECONDS, _FEWEST_CALLS, _MOST_CALLS = 0.02, 3, 200
_CALLS: dict[str, Callable[..., Any]] = {
    # x is a matrix of floats, and i a vector of its indices.
    "astype": lambda x, i: ab.astype(x, ab.int64),
    "bitcast": lambda x, i: run("bitcast", x, dtype=ab.int32),
    "broadcast_to": lambda x, i: ab.broadcast_to(x, (2, *x.shape)),
    "concat": lambda x, i: ab.concat([x, x]),
    "full": lambda x, i: ab.full(x.shape, 2.0),
    "gather": lambda x, i: x[i],
    "iota": lambda x, i: ab.arange(x.size),
    "matmul": lambda x, i: x @ x,
    "permute_dims": lambda x, i: x.T,
    "reshape": lambda x, i: x.reshape(-1),
    "scatter": lambda x, i: run("scatter", x, x, i),
    "scatter_add": lambda x, i: run("scatter_add", x, x, i),
    "scatter_max": lambda x, i: run("scatter_max", x, x, i),
    "searchsorted": lambda x, i: ab.searchsorted(ab.sort(x[0]), x),
    "slice": lambda x, i: x[1:],
    "update_slice": lambda x, i: x.at[1:].set(x[:1]),
    "where": lambda x, i: ab.where(i < 1, x, x),
}


def seconds(call: Callable[[], Any], context: ab.ImmediateContext) -> float:
    """The least time that it takes, with the work that it leaves on the device."""
    times: list[float] = []
    while len(times) <= _FEWEST_CALLS or (sum(times[1:]) < _SECONDS and len(times) < _MOST_CALLS):
        start, _result = time.perf_counter(), call()
        context.synchronize()
        times.append(time.perf_counter() - start)
    return min(times[1:])


def primitive_seconds(op: OpRecord, side: int, context: ab.ImmediateContext) -> float:
    """One eager call on square arrays: of float32, or if it takes no floats, of int64."""
    floats = 0.5 + values("x", side, side) / 4 + (op is OPS["acosh"])
    with context:
        x, i = ab.asarray(floats), ab.asarray(np.arange(side)[::-1].copy())
        if op.name in _CALLS:
            return seconds(lambda: _CALLS[op.name](x, i), context)
        if not op.elementwise:
            return seconds(lambda: getattr(ab, op.name)(x, axis=-1), context)
        if op.name.startswith("bitwise_"):
            x = ab.asarray((floats * 8).astype(np.int64))
        function, operands = getattr(ab, op.name), [x] * len(op.inputs)
        return seconds(lambda: function(*operands), context)


def model_seconds(name: str, context: ab.ImmediateContext) -> float:
    """One step under `jit`, which is donated its state."""

    with context:
        step, state = MODELS[name](SCALE)
        step = ab.jit(step, donate_argnums=0)

        def call() -> Any:
            nonlocal state
            state, value = step(state)
            return value

        return seconds(call, context)
