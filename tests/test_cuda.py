"""The tests that need a GPU. `make gpu-check` runs them."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from model_steps import STEPS, assert_steps_agree

import abstract_api as ab

pytestmark = pytest.mark.cuda
executors = pytest.mark.parametrize("executor", [None, "cuda_graph", "torch.compile"])


@pytest.fixture(autouse=True)
def _on_the_gpu():
    with ab.context("torch:cuda"):
        yield


@executors
@pytest.mark.parametrize("make", STEPS)
def test_steps_agree_with_numpy(make, executor):
    assert_steps_agree(make, "torch:cuda", executor)


@executors
@pytest.mark.parametrize("make", STEPS)
@pytest.mark.filterwarnings("ignore:Synchronization debug mode is a prototype")
def test_a_step_never_waits_for_the_device(make, executor):
    step, state, batch = make()
    step = ab.jit(step, executor=executor)
    state, _ = step(state, *batch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        step(state, *batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("make", STEPS)
def test_a_step_is_replayed(make, monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: (replays.append(g), replay(g)))
    step, state, batch = make()
    step = ab.jit(step, executor="cuda_graph")
    step(step(state, *batch)[0], *batch)
    assert len(replays) == 2
    assert replays[0] is replays[1]


@executors
def test_a_bad_index_is_raised_once_and_leaves_the_device_usable(executor):
    f, x = ab.jit(lambda x, i: x[i], executor=executor), ab.arange(3)
    assert f(x, ab.asarray([1])).tolist() == [1]
    f(x, ab.asarray([7]))
    with pytest.raises(ab.errors.IndexingError, match="earlier op"):
        f(x, ab.asarray([2])).tolist()
    assert f(x, ab.asarray([0])).tolist() == [0]


@pytest.mark.parametrize("dtype", [ab.bool, ab.uint32, ab.int64, ab.bfloat16, ab.complex64])
def test_a_graph_that_only_makes_a_view_copies_any_dtype(dtype):
    f = ab.jit(lambda x: x.T, executor="cuda_graph")
    first = f(ab.ones((2, 1), dtype=dtype))
    assert f(ab.zeros((2, 1), dtype=dtype)).tolist() == [[0, 0]]
    assert first.tolist() == [[1, 1]]


def test_threads_on_their_own_streams_share_a_graph():
    f = ab.jit(lambda x: x @ ab.eye(256) + 1, executor="cuda_graph")

    def count_from(start):
        with torch.cuda.stream(torch.cuda.Stream()):
            x = ab.full((256, 256), float(start), device="torch:cuda")
            for _ in range(100):
                x = f(x)
            return ab.min(x).item(), ab.max(x).item()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(count_from, range(4))) == [(n + 100, n + 100) for n in range(4)]


def test_prefetched_batches_outlast_the_kernels_that_read_them():
    def batches():
        buffer = np.empty(1 << 20, np.float32)
        for i in range(50):
            buffer[:] = i
            yield buffer

    with torch.cuda.stream(torch.cuda.Stream()):
        busy, found = ab.eye(2048), []
        for batch in ab.prefetch(batches()):
            busy = busy @ busy  # The stream falls behind, so a batch is freed before it is read.
            found.append((ab.min(batch), ab.max(batch)))
        assert [(low.item(), high.item()) for low, high in found] == [(i, i) for i in range(50)]
