"""What the library does for a backend with lazy arrays, or with a compiler that traces."""

import time

import numpy as np
import pytest
from faulty_backend import backend_with
from lazy_backend import TABLE, Evaluating, Lazy

import abstract_api as ab
from abstract_api.backend import DeferredIndexErrors, PartialExecutor, TracingExecutor
from abstract_api.errors import IndexingError


@pytest.fixture
def lazy():
    with Evaluating() as context:
        yield context


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x,
        lambda x: x[::-1],
        ab.nn.softmax,
        ab.jit(lambda x: x * ab.exp(ab.arange(3.0))),
        lambda x: ab.trace(ab.tanh, x)(x),
        ab.grad(lambda x: ab.sum(x * x)),
        lambda x: ab.scan(lambda c, row: (c + row, c), x[0], x)[1],
        lambda x: ab.ones(2, device="numpy").to_device(x.device),
    ],
)
def test_a_tensor_is_evaluated(f, lazy):
    assert f(ab.asarray([1.0, 2.0, 3.0])).handle.native.compute is None


@pytest.mark.parametrize("mode", [lambda f: f, ab.jit])
def test_a_long_loop_is_evaluated_as_it_goes(mode, lazy):
    def f(x, xs):
        x, ys = ab.scan(lambda c, row: (c + row, c), x, xs)
        return ab.while_loop(lambda c: c[0] < 500, lambda c: (c[0] + 1, c[1] + 1), (0, x))[1], ys

    total, ys = mode(f)(ab.asarray(0), ab.arange(5000))
    assert (total.item(), ys[-1].item()) == (sum(range(5000)) + 500, sum(range(4999)))
    assert lazy.deepest < 50


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("length", [0, 2048, 4097])
def test_a_scan_in_python_goes_by_chunks(length, reverse, device):
    def f(xs):
        return ab.scan(lambda c, x: (c + x, c + x), 0, xs, reverse=reverse)[1]

    xs, order = np.arange(length), -1 if reverse else 1
    found = ab.jit(f, executor="python")(ab.asarray(xs))
    np.testing.assert_array_equal(found, np.cumsum(xs[::order])[::order])


@pytest.mark.parametrize("mode", [lambda f: f, ab.jit])
def test_a_profile_charges_the_op_that_takes_the_time(mode, lazy, monkeypatch):
    def slow(x):
        return Lazy(lambda x: time.sleep(0.05) or x, x)

    monkeypatch.setitem(TABLE._specializers, "tanh", [(lazy.dtypes, lambda *_: slow)])
    f, x = mode(lambda x: ab.tanh(x) + 1), ab.ones(3)
    with ab.profile() as profile:
        f(x)
    assert {row.name: row.seconds for row in profile.rows("op")}["tanh"] >= 0.05


@pytest.mark.parametrize(
    ("index", "from_end", "wrong"),
    [
        ([0, 5, -9], True, 5),
        ([-5, -6], True, -6),
        ([4, -1], False, -1),
        ([-(2**63)], False, -(2**63)),
    ],
)
def test_a_deferred_error_names_the_first_wrong_index(index, from_end, wrong):
    errors = DeferredIndexErrors(np)
    for good in range(100):
        assert errors.in_range(np.array([good, -1]), 100).tolist() == [good, -1]
    safe = errors.in_range(np.array(index), 5, from_end=from_end)
    assert ((-5 * from_end <= safe) & (safe < 5)).all()
    for _ in range(100):
        errors.in_range(np.array(7), 3)
    with pytest.raises(
        IndexingError, match=f"^index {wrong} is out of range for an axis of size 5$"
    ):
        errors.check(errors.take())
    assert errors.take() is None


def test_a_tracing_compiler_gets_the_runs_between_what_it_lacks_and_raises_afterwards():
    programs, events = [], []

    def compile(function):
        def run(*arrays):
            results = function(*arrays)
            events.append("finished")
            return results

        programs.append(function)
        return run

    def gather(x, *indices):
        return x[tuple(executor.in_range(x.shape, indices))]

    def f(x, i):
        y = ab.argsort(x * 2 + 1) * 3 + 1
        y = ab.scan(lambda c, row: (c * 2 + row, None), y, y)[0]
        return y[i * 2] + 1

    executor = TracingExecutor(compile, np, lambda step: step.op.name == "argsort")
    context = backend_with(gather=gather)
    context.executors = {"traced": executor}
    x, compiled = ab.asarray([3, 1, 2], device=context), ab.jit(f, executor="traced")
    with context:
        assert compiled(x, ab.asarray(1)).item() == f(x, ab.asarray(1)).item() == 40
        assert len(programs) == 4  # Three runs, and the body.
        events.clear()
        with pytest.raises(IndexingError, match="index 4 is out of range for an axis of size 3"):
            compiled(x, ab.asarray(2))
        assert len(events) == 6
        with pytest.raises(IndexingError, match="index 4"):
            f(x, ab.asarray(2))


def test_a_part_is_donated_what_dies_in_it():
    donated = []

    def executor(program):
        donated.append(dict(program.donated))

    context = backend_with()
    context.executors = {"some": PartialExecutor(executor, lambda step: step.op.name == "argsort")}
    f = ab.jit(lambda w, x: w * 2 + ab.argsort(x) * 3 * w, donate_argnums=0, executor="some")
    assert f(ab.arange(3, device=context) + 1, ab.arange(3, device=context)).tolist() == [2, 10, 24]
    assert list(donated[-1].values()) == [0]
