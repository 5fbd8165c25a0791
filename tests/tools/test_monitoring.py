"""What each counter counts."""

import contextlib
import gc
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import abstract_api as ab
from abstract_api import monitoring
from abstract_api._support import counters


@contextlib.contextmanager
def growth(name, by, **labels):
    """A dict that is filled, at the end of the block, with what has grown."""
    before, grown = monitoring.breakdown(name, by, **labels), {}
    yield grown
    for key, count in monitoring.breakdown(name, by, **labels).items():
        if count != before.get(key, 0):
            grown[key] = count - before.get(key, 0)


def test_ops_are_counted_on_their_own_backend(device, mode):
    x, other = ab.ones(3), ab.ones(3, device="torch:cpu" if device.name == "numpy" else "numpy")
    f = mode(lambda x: ab.where(x > 0, ab.sin(x), ab.sin(x + x)))
    with growth("ops", "op", backend=device) as ops, growth("ops", "backend") as backends:
        for _ in range(3):
            f(x)
        ab.cos(other)
    assert ops == {"greater": 3, "sin": 6, "add": 3, "where": 3}
    assert backends == {device.name: 15, other.device.name: 1}


def test_a_backend_covers_its_devices():
    before = [monitoring.read("ops", backend=name) for name in ("torch", "torch:cpu", "numpy")]
    ab.ones(2, device="torch:cpu")
    after = [monitoring.read("ops", backend=name) for name in ("torch", "torch:cpu", "numpy")]
    assert np.subtract(after, before).tolist() == [1, 1, 0]


def test_a_loop_counts_each_turn_and_a_cond_the_branch_taken(device, mode):
    def f(x):
        x = ab.scan(lambda c, _: (ab.sin(c), None), x, None, 5)[0]
        return ab.cond(x[0] > 0, ab.exp, ab.tanh, x)

    x = ab.ones(2)
    with growth("ops", "op") as ops:
        mode(f)(x)
    assert (ops["sin"], ops["exp"], ops.get("tanh")) == (5, 1, None)


def test_each_op_of_a_fused_step_counts(device):
    x, w = ab.ones((1 << 16, 16)), ab.ones((16, 16))
    with growth("ops", "op") as ops:
        ab.jit(lambda x, w: -ab.abs(-(x @ w + w[0])))(x, w)
    assert ops == {"matmul": 1, "slice": 1, "add": 1, "negative": 2, "abs": 1}


def test_counts_outlive_their_plans_and_their_code():
    x = ab.ones(2)
    with growth("ops", "op") as ops:
        ab.jit(ab.cos)(x), ab.cos(x)
        gc.collect(1)
        counters.OPS_RUN._sweep()
        x.device._plans.clear()
        x.device._shortcuts.clear()
        ab.cos(x)
    assert ops == {"cos": 3}


def test_the_counts_of_dead_code_are_settled_and_do_not_pile_up(monkeypatch):
    class Code:
        pass

    monkeypatch.setattr(counters, "COUNTERS", {})
    counter, living = counters.Counter("made_up", "op"), Code()
    runs = counter.bundle(living, {("sin",): 3})
    for _ in range(2000):
        code = Code()
        next(counter.bundle(code, {("cos",): 2}))
        next(runs)
    assert monitoring.breakdown("made_up", "op") == {"sin": 6000, "cos": 4000}
    assert len(counter._bundles) < 300


def test_counts_are_exact_under_threads():
    x, f = ab.ones(2), ab.jit(lambda x: ab.cos(x))

    def work(_):
        for _ in range(500):
            np.asarray(f(ab.sin(x)))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with (
            growth("ops", "op") as ops,
            growth("cache_hits", "function") as hits,
            growth("bytes_moved", "target") as moved,
            ThreadPoolExecutor(4) as pool,
        ):
            list(pool.map(work, range(4)))
    finally:
        sys.setswitchinterval(interval)
    assert (ops, hits, moved) == ({"sin": 2000, "cos": 2000}, {"<lambda>": 1999}, {"host": 16000})


def test_a_call_is_a_trace_or_a_hit():
    @ab.jit
    def counted(x):
        return x * 2

    def found():
        names = "traces", "cache_hits", "compilations"
        return np.array([monitoring.read(name, function=counted) for name in names])

    before = found()  # Functions of one name share a count, across tests too.
    for size in (2, 2, 3, 2):
        counted(ab.ones(size))
    assert (found() - before).tolist() == [2, 2, 2]
    ab.grad(lambda x: counted(x).sum())(ab.ones(2))
    with ab.disable_jit():
        counted(ab.ones(2))
    assert (found() - before).tolist()[:2] == [2, 3]


def test_one_trace_is_compiled_for_each_shape():
    def symbolic(x):
        return -x

    with growth("traces", "function") as traces:
        fn = ab.trace(symbolic, ab.TensorSpec((None,)))
        with growth("compilations", "backend", function=fn) as compilations:
            for size in (1, 2, 2):
                fn(ab.ones(size))
    assert (traces, compilations) == ({"symbolic": 1}, {"numpy": 2})


def test_a_decomposition_counts_at_each_eager_op_and_once_in_compiled_code():
    context = ab.context("numpy").decomposing()
    x, f = ab.ones(3, device=context), ab.jit(ab.remat(ab.nn.softmax))
    with growth("decompositions", "op", backend=context) as eager, growth("ops", "op") as ops:
        ab.nn.softmax(x), ab.nn.softmax(x)
    with growth("decompositions", "op", backend=context) as compiled:
        f(x), f(x), f(x)
    assert (eager["softmax"], compiled["softmax"], ops["exp"]) == (2, 1, 2)
    assert "softmax" not in ops
    assert "remat" not in compiled


@pytest.mark.parametrize(
    ("action", "source", "target", "size"),
    [
        (lambda x: ab.asarray(np.zeros(5), device="torch:cpu"), "host", "torch:cpu", 40),
        (lambda x: x.to_device("numpy"), "torch:cpu", "numpy", 24),
        (lambda x: ab.to_device([x, x], "numpy"), "torch:cpu", "numpy", 48),
        (lambda x: list(ab.prefetch([x], device="numpy")), "torch:cpu", "numpy", 24),
        (lambda x: list(ab.prefetch([np.zeros(5)], device="numpy")), "host", "numpy", 40),
        (np.asarray, "torch:cpu", "host", 24),
        (lambda x: x.tolist(), "torch:cpu", "host", 24),
        (lambda x: x.to_device("torch:cpu").sum().item(), "torch:cpu", "host", 4),
    ],
)
def test_bytes_are_counted_once_from_their_source_to_their_target(action, source, target, size):
    x = ab.ones((2, 3), device="torch:cpu")
    with growth("bytes_moved", "source") as sources, growth("bytes_moved", "target") as targets:
        action(x)
    assert (sources, targets) == ({source: size}, {target: size})


def test_a_move_to_a_parallel_context_counts_each_part():
    x, devices = ab.ones(6), ab.parallel(["torch:cpu", "torch:cpu"])
    with growth("bytes_moved", "target") as targets:
        devices.unpack(x.to_device(devices))
    assert targets == {"torch:cpu": 48}


def test_made_up_names_do_not_grow_a_counter_without_end(monkeypatch):
    monkeypatch.setattr(counters, "COUNTERS", {})
    monkeypatch.setattr(counters, "_MAX_SERIES", 2)
    counter = counters.Counter("made_up", "function")
    for name in "abcda":
        counter.add(1, name)
    assert monitoring.breakdown("made_up", "function") == {"a": 2, "b": 1, "<other>": 2}


@pytest.mark.parametrize(
    ("name", "labels", "message"),
    [
        ("cache_hit", {}, "no counter 'cache_hit'. Did you mean 'cache_hits'"),
        (["ops"], {}, "no counter"),
        ("ops", {"backnd": "numpy"}, "no label 'backnd'. Did you mean 'backend'"),
        ("ops", {"op": "matmull"}, "no op 'matmull'. Did you mean 'matmul'"),
        ("ops", {"backend": "pytorch"}, "no backend 'pytorch'. Did you mean 'torch'"),
        ("bytes_moved", {"target": "hots"}, "Did you mean 'host'"),
        ("ops", {"op": 3}, "`op` takes a name, not 3"),
    ],
)
def test_a_wrong_name_is_an_error(name, labels, message):
    with pytest.raises(ab.errors.ArgumentError, match=message):
        monitoring.read(name, **labels)


def test_what_has_not_happened_reads_as_zero():
    assert monitoring.read("ops", backend="torch:cuda:99", op="eigh") == 0
    assert monitoring.breakdown("traces", "function", function="never traced") == {}
