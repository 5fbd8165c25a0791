"""An Adam update of one array that is far larger than the caches."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

import abstract_api as ab
from harness.rows import Contestant, Pair, Results, Row, Work, repeating

RATE, BETA1, BETA2, EPS = 1e-3, 0.9, 0.999, 1e-8


def update(xp: Any, p: Any, m: Any, v: Any, t: Any, g: Any) -> tuple[Any, ...]:
    t = t + 1
    m = BETA1 * m + (1 - BETA1) * g
    v = BETA2 * v + (1 - BETA2) * g * g
    p = p - RATE * (m / (1 - BETA1**t)) / (xp.sqrt(v / (1 - BETA2**t)) + EPS)
    return p, m, v, t


def data(size: int) -> Any:
    """The parameter and its gradient."""
    return np.random.default_rng(0).standard_normal((2, size), dtype=np.float32)


def outcome(p: Any, m: Any, v: Any) -> Results:
    return {"change": np.asarray(p) - data(p.shape[0])[0], "m": m, "v": v}


def updating(
    size: int,
    step: Callable[..., Any],
    convert: Callable[[Any], Any],
    wait: Callable[[Any], object] = lambda state: None,
) -> Contestant:
    p, g = map(convert, data(size))
    state = p, *(convert(np.zeros(shape, np.float32)) for shape in (size, size, ()))

    def call() -> None:
        nonlocal state
        state = step(*state, g)
        wait(state)

    return repeating(call, lambda _: outcome(*state[:3]))


def ours(size: int, device: str) -> Contestant:
    step = ab.jit(lambda *arrays: update(ab, *arrays), donate_argnums=(0, 1, 2, 3))
    return updating(size, step, partial(ab.asarray, device=device, copy=True))


def with_numpy(size: int) -> Contestant:
    return updating(size, partial(update, np), np.array)


def numpy_in_place(size: int) -> Contestant:
    scratch = np.empty(size, np.float32)

    def step(p: Any, m: Any, v: Any, t: Any, g: Any) -> tuple[Any, ...]:
        t = t + 1
        m *= BETA1
        m += np.multiply(g, 1 - BETA1, out=scratch)
        v *= BETA2
        v += np.multiply(np.square(g, out=scratch), 1 - BETA2, out=scratch)
        correction = np.sqrt(1 - BETA2**t)
        np.add(np.sqrt(v, out=scratch), EPS * correction, out=scratch)
        np.divide(m, scratch, out=scratch)
        p -= np.multiply(scratch, RATE * correction / (1 - BETA1**t), out=scratch)
        return p, m, v, t

    return updating(size, step, np.array)


def with_torch(size: int, compiled: bool = False) -> Contestant:
    step = torch.compile(update) if compiled else update
    return updating(size, partial(step, torch), torch.tensor)


def torch_optim(size: int, fused: bool) -> Contestant:
    p, p.grad = map(torch.tensor, data(size))
    optimizer = torch.optim.Adam([p], RATE, (BETA1, BETA2), EPS, fused=fused)
    slots = optimizer.state[p]
    return repeating(optimizer.step, lambda _: outcome(p, slots["exp_avg"], slots["exp_avg_sq"]))


def with_jax(size: int) -> Contestant:
    import jax

    step = jax.jit(partial(update, jax.numpy))
    return updating(size, step, jax.numpy.array, jax.block_until_ready)


def row(size: int = 8_000_000) -> Row:
    return Row(
        "adam",
        f"Adam update on {size / 1e6:g}M floats, jit",
        {"numpy": partial(ours, size, "numpy"), "torch": partial(ours, size, "torch:cpu")},
        {
            "numpy": partial(with_numpy, size),
            "numpy in place": partial(numpy_in_place, size),
            "torch eager": partial(with_torch, size),
            "torch.optim.Adam": partial(torch_optim, size, fused=False),
            "torch.optim.Adam, fused": partial(torch_optim, size, fused=True),
            "torch.compile": partial(with_torch, size, compiled=True),
            "jax.jit": partial(with_jax, size),
        },
        [
            Pair("numpy", "numpy", 0.5),
            Pair("numpy", "numpy in place"),
            Pair("numpy", "jax.jit"),
            Pair("numpy", "torch.optim.Adam, fused", 1.15),
            Pair("torch", "torch eager", 0.5),
            Pair("torch", "torch.optim.Adam"),
            Pair("torch", "torch.optim.Adam, fused", 1.15),
            Pair("torch", "torch.compile"),
        ],
        # The change is a thousandth of the parameter, and so has three digits fewer.
        tolerance=1e-3,
        work=Work(bytes=7 * 4 * size),  # Four arrays are read, and three written.
    )
