"""One eager op on 16 floats, where the time is all dispatch."""

from __future__ import annotations

import timeit
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

import abstract_api as ab
from harness.rows import Contestant, Pair, Row

OPS = {
    "add": "x + y",
    "multiply": "xp.multiply(x, y)",
    "scale": "x * 2.0",
    "less": "x < y",
    "tanh": "xp.tanh(x)",
    "matmul": "x @ y",
    "sum": "x.sum()",
    "reshape": "x.reshape(4, 4)",
    "slice": "x[1:5]",
}


def statement(code: str, xp: Any, convert: Callable[[Any], Any]) -> Contestant:
    """The op is compiled into the loop, as a call around it would cost as much as a view."""
    x, y = np.random.default_rng(0).random((2, 16), dtype=np.float32)
    scope = {"xp": xp, "x": convert(x), "y": convert(y)}
    timer = timeit.Timer(code, globals=scope)
    return Contestant(timer.timeit, lambda: {"result": eval(code, scope)})


def ours(code: str, device: str) -> Contestant:
    return statement(code, ab, partial(ab.asarray, device=device))


def raw_numpy(code: str) -> Contestant:
    return statement(code, np, np.asarray)


def raw_torch(code: str) -> Contestant:
    return statement(code, torch, torch.from_numpy)


def rows() -> list[Row]:
    return [
        Row(
            f"eager-{name}",
            f"Eager `{code}`, 16 floats",
            {"numpy": partial(ours, code, "numpy"), "torch": partial(ours, code, "torch:cpu")},
            {"raw numpy": partial(raw_numpy, code), "raw torch": partial(raw_torch, code)},
            # NumPy makes a view in less time than Python takes to call a function.
            [
                Pair("numpy", "raw numpy", None if name in ("reshape", "slice") else 5),
                Pair("torch", "raw torch", 2.5),
            ],
            turn_seconds=0.01,
        )
        for name, code in OPS.items()
    ]
