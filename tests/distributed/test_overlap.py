"""Where the compiler starts collectives and waits for them. rank_checks.py runs them on ranks."""

import itertools
import random
import threading

import numpy as np
import pytest

import abstract_api as ab
from abstract_api import distributed as d
from abstract_api._compiler.passes.overlap import overlap_collectives
from abstract_api.backend import ir
from abstract_api.distributed._background import Flight, Job, Worker
from abstract_native import explain
from abstract_native._choice import why_unavailable

WIDTH = 128
MATRIX = ab.TensorSpec((WIDTH, WIDTH))


def planned(f, *specs):
    """The products, collectives and waits of `f`, in their order."""
    region = ir.lower(ab.trace(f, *specs))
    overlap_collectives(region)
    return [step.op.name for step in region.steps if step.op.collective or step.op.name == "matmul"]


def loss(weights, x):
    for w in weights:
        x = ab.tanh(x @ w)
    return ab.sum(x)


def step(weights, x):
    grads = ab.tree.map(lambda g: g / 2, ab.grad(loss)(weights, x))
    grads = d.average_gradients(grads, bucket_bytes=2 * 4 * WIDTH * WIDTH)
    return [w - g / 8 for w, g in zip(weights, grads, strict=True)]


def test_each_bucket_starts_once_it_is_full_and_is_awaited_at_the_end():
    found = planned(step, [MATRIX] * 6, MATRIX)
    runs = [(name, len(list(run))) for name, run in itertools.groupby(found)]
    # Six products forward, then two for each layer but the first, whose input needs no gradient.
    assert runs[:6:2] == [("matmul", 10), ("matmul", 4), ("matmul", 3)]
    assert runs[1:6:2] == [("all_reduce", 1)] * 3
    assert runs[6:] == [("wait", 3)]


def test_the_last_bucket_to_fill_is_the_short_one():
    found = planned(step, [MATRIX] * 5, MATRIX)
    runs = [len(list(run)) for name, run in itertools.groupby(found) if name == "matmul"]
    assert runs == [9, 4, 1]


@pytest.mark.parametrize("fetch", [d.all_gather, d.broadcast, d.all_reduce])
def test_weights_are_fetched_just_one_layer_ahead(fetch):
    def f(weights, x):
        for w in weights:
            x = x @ fetch(w)
        return x

    found = planned(f, [MATRIX] * 8, MATRIX)
    alive = itertools.accumulate({"matmul": -1, "wait": 0}.get(name, 1) for name in found)
    assert max(alive) == 2


def test_few_results_are_left_in_flight():
    def f(x):
        pieces = []
        for _ in range(8):
            x = x @ x
            pieces.append(d.reduce_scatter(x))
        return pieces

    found = planned(f, MATRIX)
    in_flight = itertools.accumulate({"matmul": 0, "wait": -1}.get(name, 1) for name in found)
    assert max(in_flight) == 3


def test_nothing_passes_a_barrier_and_small_collectives_stay_whole():
    def f(x):
        y = x @ x
        first = d.broadcast(y)
        d.barrier()
        return first, y @ y, d.reduce_scatter(y)

    expected = ["matmul", "broadcast", "all_reduce", "reduce_scatter", "matmul", "wait"]
    assert planned(f, MATRIX) == expected
    assert "wait" not in planned(lambda x: (d.all_reduce(x @ x), x[0] + 1), MATRIX)
    assert "wait" not in planned(step, [ab.TensorSpec((4, 4))] * 3, ab.TensorSpec((4, 4)))


def test_a_thread_that_cannot_start_leaves_nothing_to_wait_for(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    transport = threading.Event()  # The worker only keeps a weak reference to it.
    worker = Worker(transport)
    monkeypatch.setattr(threading.Thread, "start", refuse)
    with pytest.raises(RuntimeError, match="can't start"):
        worker.submit(Flight([0]), 0, Job(int, None))
    assert worker.drain(timeout=0)


@pytest.mark.parametrize("seed", range(20))
def test_random_programs_keep_their_bits(seed):
    moves = [
        lambda a, b: (a * b + 1) % 5,
        lambda a, b: ab.cumulative_sum(a, axis=0) % 7,
        lambda a, b: a.T,
        lambda a, b: d.all_reduce(a.T) % 11,
        lambda a, b: d.all_gather(d.reduce_scatter(b)) % 7,
        lambda a, b: d.all_to_all(a),
        lambda a, b: a + d.all_reduce(b[0, 0], "max"),
        lambda a, b: a + d.rank(a.device),
        lambda a, b: sum(d.average_gradients([a * 2, b * 2, a], bucket_bytes=0)),
    ]

    def f(x):
        source, values = random.Random(seed), [x]
        for _ in range(16):
            values.append(source.choice(moves)(source.choice(values), source.choice(values[-3:])))
        return ab.stack(values[-3:])

    devices = ab.parallel(["numpy", "numpy"])
    x = devices.pack(np.random.default_rng(seed).integers(0, 4, (2, 64, 64)).astype(float))
    found = ab.jit(f, executor="python")(x)
    np.testing.assert_array_equal(devices.unpack(found), devices.unpack(f(x)))


def test_parts_with_batches_of_different_sizes_get_the_mean():
    devices, source = ab.parallel(["numpy", "numpy"]), np.random.default_rng(0)
    weights = list(source.normal(size=(4, WIDTH, WIDTH)).astype(np.float32) / 10)
    xs = [source.random((rows, WIDTH), np.float32) for rows in (1, 2)]
    own = [ab.grad(loss)(list(map(ab.asarray, weights)), x) for x in xs]
    found = ab.jit(step)(devices.pack([weights] * 2), devices.pack(xs))
    for part in devices.unpack(found):
        for new, w, a, b in zip(part, weights, *own, strict=True):
            np.testing.assert_allclose(new, w - (a + b) / 32, atol=1e-6)


@pytest.mark.skipif(bool(why_unavailable()), reason="needs the native compiler")
def test_the_work_between_collectives_is_machine_code(device):
    weights, x = [ab.ones((256, 256))] * 2, ab.ones((256, 256))
    report = explain(step, weights, x)
    assert report.reason == "it has collectives"
    assert report.plan.count("matmul of") == 5
    assert report.plan.count("subtract") == 2
