"""Running samples and programs on a backend's executors, in few graphs, since those may compile."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import abstract_api as ab
from abstract_conformance._checks.compare import compare, require, require_equal
from abstract_conformance._checks.modes import Target, is_gap, raising
from abstract_conformance._samples.sample import Sample

# A compiler may take liberties with a chain that it takes with no op alone.
CHAINS = [
    Sample("x * x < 0", {"x": np.array([50_000, 3], np.int32)}, lambda x: x > 46_340, ab.bool),
    Sample("1 / (x * -0.0)", {"x": np.ones(2, np.float32)}, lambda x: x * -math.inf, ab.float32),
    Sample("x * 0.1 - x", {"x": np.array([1.0, 4.0])}, lambda x: x * (0.1 - 1), ab.float64, ulps=1),
]


def _jit(f: Callable[..., Any], executor: str, target: Target, **options: Any) -> Any:
    """A probe has no executors, and still finds whether a kernel is to blame."""
    return ab.jit(
        f, executor=executor if executor in target.host.executor_names() else "python", **options
    )


def programs(executor: str, target: Target) -> None:
    """Control flow, a view, an index that is out of range, and a donated array that is updated."""

    def f(cache: ab.Tensor, x: ab.Tensor, i: ab.Tensor) -> tuple[ab.Tensor, ...]:
        y = x[i] * x + 1
        y = ab.cond(i > 0, lambda: y * 2 + 1, lambda: y - 2 * x)
        total, rows = ab.scan(lambda total, row: (total + row * 2, total * 3 - row), y[0], y)
        count = ab.while_loop(lambda n: n * n < total, lambda n: n * 2 + 1, i * 0)
        return cache.at[i].set(rows * 2 + count), x[::-1]

    def expected(i: int) -> list[Any]:
        y = [i * x + 1 for x in range(4)]
        y = [v * 2 + 1 for v in y] if i > 0 else [v - 2 * x for x, v in enumerate(y)]
        totals = list(itertools.accumulate(y, lambda total, row: total + row * 2, initial=y[0]))
        count = next(n for n in (2**k - 1 for k in range(9)) if n * n >= totals[-1])
        return [(total * 3 - row) * 2 + count for total, row in zip(totals, y, strict=False)]

    with target.host:
        compiled = _jit(f, executor, target, donate_argnums=0)
        cache, x, wanted = ab.zeros((3, 4), dtype=ab.int64), ab.arange(4), [[0] * 4] * 3
        for i in 2, 0, 1:
            cache, view = compiled(cache, x, ab.asarray(i))
            wanted[i] = expected(i)
            what = f"with executor={executor!r}, what a program with loops and a branch gives"
            require_equal((cache.tolist(), view.tolist()), (wanted, [3, 2, 1, 0]), what)
        with raising(ab.errors.IndexingError):
            compiled(cache, x, ab.asarray(4))[0].tolist()


def why_unusable(executor: str, target: Target) -> str | None:
    """Why the executor cannot run here at all, as when it needs a compiler that is missing."""
    try:
        with target.host:
            ab.jit(lambda x: x * x + x, executor=executor)(ab.arange(3))
    except ab.errors.UnsupportedError as error:
        return None if is_gap(error) else str(error)
    except Exception:  # The check itself will show it.
        pass
    return None


def in_one_graph(executor: str, samples: Sequence[Sample], target: Target) -> None:
    """Run these samples under `jit` with an executor. One graph for all is compiled only once."""

    def evaluate(inputs: list[list[ab.Tensor]]) -> list[ab.Tensor]:
        return [sample.function(*xs) for sample, xs in zip(samples, inputs, strict=True)]

    with target.host:
        inputs = [[ab.asarray(x, copy=True) for x in s.inputs.values()] for s in samples]
        results = _jit(evaluate, executor, target)(inputs)
    for sample, tensors, result in zip(samples, inputs, results, strict=True):
        try:
            compare(result, sample, target.host)
            for (name, array), x in zip(sample.inputs.items(), tensors, strict=True):
                require(np.asarray(x).tobytes() == array.tobytes(), f"the input {name} was changed")
        except AssertionError as error:
            raise AssertionError(f"{sample.code}, with executor={executor!r}: {error}") from None
