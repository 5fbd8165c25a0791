"""Jitted steps with and without an executor: their results, waits, replays and donations."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

import numpy as np
import torch
from addresses import address
from model_steps import STEPS, assert_steps_agree

import abstract_api as ab
from abstract_conformance._checks.modes import raising
from gpu_check.stages.cases import cases
from gpu_check.worker import Checks

EXECUTORS = None, "cuda_graph", "torch.compile"


def checks(device: str) -> Checks:
    # A step takes long to compile, so those come first, and a rehearsal has only one.
    compiled = STEPS if device == "cuda" else STEPS[:1]
    found: Checks = {}
    for steps, executors in (compiled, EXECUTORS[2:]), (STEPS, EXECUTORS[:2]):
        for check in steps_agree_with_numpy, donating_steps_agree_with_numpy, a_step_never_waits:
            found |= cases(device, check, steps, executors)
    dtypes = ab.bool, ab.uint32, ab.int64, ab.bfloat16, ab.complex64
    return {
        **found,
        **cases(device, a_step_is_replayed, STEPS),
        **cases(device, a_cache_stays_where_it_is, EXECUTORS),
        **cases(device, texts_that_take_turns_keep_their_own_caches, EXECUTORS),
        **cases(device, a_bad_index_is_raised_once_and_leaves_the_device_usable, EXECUTORS),
        **cases(device, a_graph_that_only_makes_a_view_copies_any_dtype, dtypes),
        **cases(device, threads_on_their_own_streams_share_a_graph),
        **cases(device, prefetched_batches_outlast_the_kernels_that_read_them),
    }


def steps_agree_with_numpy(device: str, make: Any, executor: str | None) -> None:
    assert_steps_agree(make, f"torch:{device}", executor)


def donating_steps_agree_with_numpy(device: str, make: Any, executor: str | None) -> None:
    def after_three_steps(wrap: Any) -> list[Any]:
        step, state, batch = make()
        step = wrap(step)
        for _ in range(3):
            state, value = step(state, *batch)
        return [np.asarray(x) for x in ab.tree.leaves((state, value))]

    with ab.context("numpy"):
        expected = after_three_steps(lambda step: step)
    found = after_three_steps(lambda step: ab.jit(step, donate_argnums=0, executor=executor))
    for x, y in zip(found, expected, strict=True):
        np.testing.assert_allclose(x, y, rtol=1e-4, atol=1e-5)


@contextlib.contextmanager
def _waits_forbidden() -> Iterator[None]:
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def a_step_never_waits(device: str, make: Any, executor: str | None) -> None:
    step, state, batch = make()
    step = ab.jit(step, executor=executor)
    state, _ = step(state, *batch)
    with _waits_forbidden() if device == "cuda" else contextlib.nullcontext():
        step(state, *batch)


def a_step_is_replayed(device: str, make: Any) -> None:
    step, state, batch = make()
    step, graph = ab.jit(step, executor="cuda_graph"), torch.cuda.CUDAGraph
    with mock.patch.object(graph, "replay", autospec=True, side_effect=graph.replay) as replay:
        step(step(state, *batch)[0], *batch)
    graphs = [id(call.args[0]) for call in replay.call_args_list]
    assert (len(graphs), len(set(graphs))) == ((2, 1) if device == "cuda" else (0, 0)), graphs


def a_cache_stays_where_it_is(device: str, executor: str | None) -> None:
    def attend(cache: Any, key: ab.Tensor) -> Any:
        cache = cache.append(key, -key)
        return cache, ab.nn.attention(key, cache.keys, cache.values, mask=cache.mask(1))

    step = ab.jit(attend, donate_argnums=0, executor=executor)
    cache, places = ab.nn.KeyValueCache.empty(2, 3, 64, 8), set()
    for i in range(5):
        cache, y = step(cache, ab.full((2, 3, 1, 8), float(i)))
        places.add((address(cache.keys), address(cache.values)))
    np.testing.assert_array_equal(cache.values[1, 2, :6, 0], [0, -1, -2, -3, -4, 0])
    np.testing.assert_allclose(y, -4, rtol=1e-4)
    assert len(places) == 1, f"the cache was in {len(places)} places"


def texts_that_take_turns_keep_their_own_caches(device: str, executor: str | None) -> None:
    step = ab.jit(lambda cache, i, v: cache.at[i].set(v), donate_argnums=0, executor=executor)
    caches = [ab.zeros(12) + 0 for _ in range(6)]
    for i in range(12):
        caches = [step(c, ab.asarray(i), ab.asarray(n + 0.0)) for n, c in enumerate(caches)]
    np.testing.assert_array_equal([c.tolist() for c in caches], [[n] * 12 for n in range(6)])


def a_bad_index_is_raised_once_and_leaves_the_device_usable(
    device: str, executor: str | None
) -> None:
    f, x = ab.jit(lambda x, i: x[i], executor=executor), ab.arange(3)
    assert f(x, ab.asarray([1])).tolist() == [1]
    with raising(ab.errors.IndexingError, "earlier op" if device == "cuda" else ""):
        f(x, ab.asarray([7]))
        f(x, ab.asarray([2])).tolist()
    assert f(x, ab.asarray([0])).tolist() == [0]


def a_graph_that_only_makes_a_view_copies_any_dtype(device: str, dtype: ab.DType) -> None:
    f = ab.jit(lambda x: x.T, executor="cuda_graph")
    first = f(ab.ones((2, 1), dtype=dtype))
    assert f(ab.zeros((2, 1), dtype=dtype)).tolist() == [[0, 0]]
    assert first.tolist() == [[1, 1]]


def threads_on_their_own_streams_share_a_graph(device: str) -> None:
    f = ab.jit(lambda x: x @ ab.eye(256) + 1, executor="cuda_graph")
    module = torch.get_device_module(device)

    def count_from(start: int) -> tuple[Any, Any]:
        with module.stream(module.Stream()):
            x = ab.full((256, 256), float(start), device=f"torch:{device}")
            for _ in range(100):
                x = f(x)
            return ab.min(x).item(), ab.max(x).item()

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(count_from, range(4)))
    np.testing.assert_array_equal(found, [(n + 100, n + 100) for n in range(4)])


def prefetched_batches_outlast_the_kernels_that_read_them(device: str) -> None:
    def batches() -> Iterator[Any]:
        buffer = np.empty(1 << 20, np.float32)
        for i in range(50):
            buffer[:] = i
            yield buffer

    module = torch.get_device_module(device)
    with module.stream(module.Stream()):
        busy, found = ab.eye(2048 if device == "cuda" else 8), []
        for batch in ab.prefetch(batches()):
            busy = busy @ busy  # The stream falls behind, so a batch is freed before it is read.
            found.append((ab.min(batch), ab.max(batch)))
        ends = [(low.item(), high.item()) for low, high in found]
    np.testing.assert_array_equal(ends, [(i, i) for i in range(50)])
