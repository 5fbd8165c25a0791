"""Functions of ours inside the caller's `jax.jit`, against the same functions written in JAX."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import abstract_api as ab
from harness.rows import Contestant, Pair, Row, repeating
from workloads.science.calls import OURS, jax_library, numbered
from workloads.science.programs import Library, Program

LIMIT = 1.2


def _draw(*shapes: tuple[int, ...]) -> list[Any]:
    rng = np.random.default_rng(0)
    return [(rng.standard_normal(s) / np.sqrt(s[-1])).astype(np.float32) for s in shapes]


def mlp(lib: Library) -> Program:
    """The loss of a tanh MLP, 256 x 512 x 512 x 10"""

    def loss(first: Any, second: Any, last: Any, x: Any) -> Any:
        return lib.xp.mean((lib.xp.tanh(lib.xp.tanh(x @ first) @ second) @ last - 1) ** 2)

    return loss, _draw((256, 512), (512, 512), (512, 10), (256, 256))


def elementwise(lib: Library) -> Program:
    """A chain of elementwise ops on a million numbers"""

    def chain(x: Any, y: Any) -> Any:
        return lib.xp.exp(-x * x) * (3 * x + y) + lib.xp.tanh(x * y) / (1 + y * y)

    return chain, _draw((1000, 1000), (1000, 1000))


def recurrent(lib: Library) -> Program:
    """A recurrent network of 64 units, scanned over 500 steps"""

    def run(weight: Any, start: Any, xs: Any) -> Any:
        last, _ = lib.scan(lambda h, x: (lib.xp.tanh(h @ weight + x), None), start, xs)
        return lib.xp.sum(last * last)

    return run, _draw((64, 64), (16, 64), (500, 16, 64))


def newton(lib: Library) -> Program:
    """Newton's method on Kepler's equation, which is a JAX callback, for 100,000 orbits"""
    import jax.numpy as jnp

    def solve(g: Callable[[Any], Any], x: Any) -> Any:
        slope = lib.grad(lambda x: lib.xp.sum(g(x)))
        return lib.while_loop(
            lambda x: lib.xp.max(lib.xp.abs(g(x))) > 1e-5, lambda x: x - g(x) / slope(x), x
        )

    solver = ab.interop.native(solve) if lib is OURS else solve

    def anomaly(mean: Any) -> Any:
        return solver(lambda x: x - 0.7 * jnp.sin(x) - mean, mean)

    return anomaly, [np.linspace(0, 6, 100_000, dtype=np.float32)]


def contestant(make: Callable[[Library], Program], is_ours: bool, with_grad: bool) -> Contestant:
    import jax

    f, arrays = make(OURS if is_ours else jax_library())
    f = ab.interop.native(f) if is_ours and make is not newton else f
    with jax.enable_x64(False):
        given = list(map(jax.numpy.asarray, arrays))
        compiled = jax.jit(jax.value_and_grad(f) if with_grad else f).lower(*given).compile()
    return repeating(lambda: jax.block_until_ready(compiled(*given)), numbered)


def rows() -> list[Row]:
    cases = [(make, False) for make in (newton, elementwise, mlp, recurrent)]
    return [
        Row(
            f"native-{make.__name__}{'-grad' * with_grad}",
            f"{make.__doc__}{', with its gradient' * with_grad}",
            {"native in jax.jit": partial(contestant, make, True, with_grad)},
            {"jax.jit": partial(contestant, make, False, with_grad)},
            [Pair("native in jax.jit", "jax.jit", LIMIT)],
            1e-3,
            rounds=5,
        )
        for make, with_grad in [*cases, (mlp, True), (recurrent, True)]
    ]
