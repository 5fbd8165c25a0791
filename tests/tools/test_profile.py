"""What a profile shows. Time comes from a clock that only a made-up device advances."""

import contextvars
import json
import sys
import threading

import numpy as np
import pytest

import abstract_api as ab
from abstract_api._support import spans
from abstract_numpy._context import NumpyContext
from abstract_numpy._kernels import KERNELS

COSTS = {"sin": 3000, "exp": 1000}


class Slow(NumpyContext):
    """Queues its work, whose time passes only when it is waited for."""

    buffers = None

    def __init__(self):
        super().__init__("slow", KERNELS)
        self.now = self.queued = 0
        self.executors = {"whole": lambda program: program.run}

    def kernel(self, signature):
        kernel = super().kernel(signature)

        def queue(*arrays):
            self.queued += COSTS[signature.op.name]
            return kernel(*arrays)

        return queue if signature.op.name in COSTS else kernel

    def synchronize(self):
        self.now, self.queued = self.now + self.queued, 0


@pytest.fixture
def slow(monkeypatch):
    with Slow() as context:
        for module in ("_support.spans", "_tools.profiling"):
            monkeypatch.setattr(f"abstract_api.{module}.perf_counter_ns", lambda: context.now)
        yield context


def calls(p, kind="op"):
    return {row.name: row.calls for row in p.rows() if row.kind == kind}


def lines(p, f):
    """The rows by line, numbered from the first line of `f`."""
    assert {row.file for row in p.rows("line")} == {__file__}
    return {row.line - f.__code__.co_firstlineno: row for row in p.rows("line")}


def events(p, folder):
    p.save(folder / "trace.json")
    return json.loads((folder / "trace.json").read_text())["traceEvents"]


def looping(x):
    x = ab.exp(x)
    return ab.scan(lambda c, _: (ab.sin(c), None), x, None, 3)[0]


def test_time_lands_once_on_the_op_and_the_line_that_queued_it(slow, mode):
    f, x = mode(looping), ab.zeros(2)
    f(x)  # It is compiled before the profile, and leaves work in the queue.
    with ab.profile() as p:
        f(x)
    assert p.rows()[:2] == [
        ("sin", "op", "slow", 3, 9e-6, 0.9),
        ("exp", "op", "slow", 1, 1e-6, 0.1),
    ]
    assert not any(row.seconds for row in p.rows()[2:])
    assert [lines(p, looping)[i].seconds for i in (1, 2)] == [1e-6, 9e-6]
    assert p.seconds == 2e-5
    assert p.table(limit=1).splitlines()[1].split() == [
        "sin",
        "slow",
        "3",
        "9.0",
        "us",
        "3.0",
        "us",
        "90.0%",
    ]
    assert "10.0%" in p.table(limit=1).splitlines()[2]
    assert "x = ab.exp(x)" in p.table("line")


def test_a_graph_that_an_executor_runs_is_one_row(slow):
    f, x = ab.jit(looping, executor="whole"), ab.zeros(2)
    f(x)
    with ab.profile() as p:
        f(x)
    assert p.rows() == [("looping", "executor", "slow", 1, 1e-5, 1.0)]


def test_tracing_and_compiling_have_rows_and_a_profile_repeats_neither(device):
    def twice(x):
        return ab.sin(x) + ab.sin(x)

    f, x = ab.jit(twice), ab.ones(2)
    with ab.profile() as first:
        f(x)
    with ab.profile() as second:
        f(x)
    assert calls(first, "trace") == calls(first, "compile") == {"twice": 1}
    assert calls(second, "trace") == calls(second, "compile") == {}
    assert calls(first) == calls(second) == {"sin": 1, "add": 1}


@pytest.mark.parametrize(
    "gradient", [ab.grad, lambda f: ab.jit(ab.grad(f)), lambda f: ab.grad(ab.jit(f))]
)
def test_a_gradient_is_put_down_to_the_line_of_its_op(device, gradient, tmp_path):
    def loss(x):
        y = ab.sin(x)
        return ab.sum(y)

    g, x = gradient(loss), ab.ones(2)
    with ab.profile() as p:
        g(x)
    (source,) = [event["args"]["source"] for event in events(p, tmp_path) if event["name"] == "cos"]
    assert source == f"{__file__}:{loss.__code__.co_firstlineno + 1}, in the gradient of sin"


def test_fused_steps_are_named_for_their_ops():
    def layer(x, w, b):
        y = x @ w
        return y + b

    operands = [ab.ones(shape, device="torch:cpu") for shape in [(4, 4), (4, 4), 4]]
    large = ab.ones(1 << 20)
    with ab.profile() as p:
        ab.jit(layer)(*operands)
        ab.jit(lambda x: ab.abs(-x))(large)
    assert calls(p) == {"matmul+add": 1, "negative+abs": 1}
    assert 1 in lines(p, layer)


def test_a_graph_of_several_functions_is_followed_to_its_end(monkeypatch):
    monkeypatch.setattr("abstract_api._compiler.emit.python._STEPS_PER_FUNCTION", 2)
    f, x = ab.jit(lambda x: ab.exp(ab.sin(ab.cos(ab.sin(ab.tan(x)))))), ab.ones(2)
    with ab.profile() as p:
        y = f(x)
    assert calls(p) == {"tan": 1, "sin": 2, "cos": 1, "exp": 1}
    np.testing.assert_allclose(y, np.exp(np.sin(np.cos(np.sin(np.tan([1, 1]))))), rtol=1e-6)


def test_results_are_the_same_and_donated_memory_is_still_used(device):
    def step(x):
        def body(state):
            return state[0] + 1, state[1].at[state[0]].set(7.0)

        return ab.while_loop(lambda state: state[0] < 3, body, (0, x))[1]

    f, x = ab.jit(step, donate_argnums=0, executor="python"), ab.zeros(1 << 14)
    address = np.asarray(x).ctypes.data
    with ab.profile() as p:
        y = f(x)
    assert (y[:4].tolist(), np.asarray(y).ctypes.data) == ([7, 7, 7, 0], address)
    assert (calls(p)["while_loop"], calls(p)["scatter"]) == (1, 3)


def test_transfers_have_rows():
    with ab.profile() as p:
        (ab.asarray([1.0, 2.0], device="torch:cpu") * 0.123).tolist()
    assert calls(p, "transfer") == {"from_host": 1, "to_host": 1}


def test_nested_profiles_both_see_the_inner_block_and_one_can_be_entered_again():
    x = ab.ones(2)
    with ab.profile() as outer:
        ab.sin(x)
        with ab.profile() as inner:
            ab.cos(x)
        with pytest.raises(ab.errors.ArgumentError, match="already open"), outer:
            pass
        ab.tan(x)
    ab.exp(x)
    with inner:
        ab.cos(x)
    assert (calls(outer), calls(inner)) == ({"sin": 1, "cos": 1, "tan": 1}, {"cos": 2})


def test_an_error_passes_through_and_the_profile_keeps_what_ran(device, mode):
    f, x, i = mode(lambda x, i: ab.sin(x)[i]), ab.ones(2), ab.asarray([5])
    with pytest.raises(IndexError), ab.profile() as p:
        f(x, i)
    assert calls(p) == {"sin": 1, "gather": 1}
    assert not spans.RECORDERS
    with ab.profile() as later:
        ab.cos(x)
    assert later.rows("line")[0].line == sys._getframe().f_lineno - 1


def test_another_thread_is_seen_only_under_a_copy_of_the_context(device, mode, tmp_path):
    x, cos = ab.ones(2), mode(ab.cos)
    with ab.profile() as p:
        ab.sin(x)
        for target, args in [(mode(ab.tan), ()), (contextvars.copy_context().run, (cos,))]:
            thread = threading.Thread(target=target, args=(*args, x), name="worker")
            thread.start()
            thread.join()
    assert calls(p) == {"sin": 1, "cos": 1}
    found = events(p, tmp_path)
    names = {event["tid"]: event["args"]["name"] for event in found if event["ph"] == "M"}
    assert [names[event["tid"]] for event in found if event["name"] == "cos"] == ["worker"]


def test_every_part_of_a_parallel_context_is_seen(mode):
    x = ab.ones(2, device=ab.parallel(["torch:cpu", "numpy", "numpy"]))
    with ab.profile() as p:
        mode(lambda x: ab.distributed.all_reduce(ab.sin(x), "sum"))(x)
    found = {row.backend: row.calls for row in p.rows() if row.name == "sin"}
    assert found == {"torch:cpu": 1, "numpy": 2}
    assert {row.file for row in p.rows("line")} == {__file__}


def test_the_timeline_nests_in_microseconds(slow, tmp_path):
    f, x = ab.jit(looping), ab.zeros(2)
    f(x)
    slow.synchronize()
    with ab.profile() as p:
        f(x)
    found = [(e["name"], e["ts"], e["dur"]) for e in events(p, tmp_path) if e["ph"] == "X"]
    assert found[:3] == [("looping (call)", 0, 10), ("exp", 0, 1), ("scan", 1, 9)]
    assert [event[1:] for event in found if event[0] == "sin"] == [(1, 3), (4, 3), (7, 3)]


def test_a_long_run_keeps_its_totals_and_only_its_first_events(tmp_path):
    x = ab.ones(2)
    with ab.profile(max_events=5) as p:
        for _ in range(50):
            ab.sin(x)
    assert calls(p) == {"sin": 50}
    *kept, mark = [event["name"] for event in events(p, tmp_path) if event["ph"] != "M"]
    assert (kept, mark[:14]) == (["sin"] * 5, "45 more events")


def test_names_stay_text(tmp_path):
    def f(x):
        return -x

    f.__name__ = '[bold]"\x1b[2J\n:smile:'
    with ab.profile() as p:
        ab.jit(f)(ab.ones(2))
    title = r'[bold]"\x1b[2J\n:smile: (trace)'
    assert title in str(p)
    assert title in [event["name"] for event in events(p, tmp_path)]


def test_an_empty_profile_prints_and_saves(tmp_path):
    with ab.profile() as p:
        pass
    assert (p.rows(), events(p, tmp_path)) == ([], [])
    assert "0.0 us in these rows" in str(p)


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    with ab.profile() as p:
        ab.ones(2)
    (tmp_path / "trace.json").write_text("old")
    monkeypatch.setattr(json, "dumps", lambda entry: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        p.save(tmp_path / "trace.json")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: ab.profile().table("lines"), '"op" or "line", not \'lines\''),
        (lambda: ab.profile().table(limit=-1), "`limit` is an int of 0 or more"),
        (lambda: ab.profile(max_events=1.5), "`max_events` is an int"),
        (lambda: ab.profile().save(None), "takes a path"),
    ],
)
def test_bad_arguments(misuse, message):
    with pytest.raises(ab.errors.ArgumentError, match=message):
        misuse()
