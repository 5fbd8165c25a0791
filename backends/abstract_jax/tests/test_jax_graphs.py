"""Whole graphs under XLA: one computation, with our errors, effects and roundings."""

import contextlib
import io

import jax
import numpy as np
import pytest

import abstract_api as ab
from abstract_api.errors import IndexingError, ShapeError

pytestmark = pytest.mark.usefixtures("device")


@pytest.fixture
def compiled(monkeypatch):
    """The text of each computation that XLA is given from here on."""
    ab.jit(ab.negative)(ab.ones(1)).item()  # The first compilations also try out XLA's options.
    texts, compile = [], jax.stages.Lowered.compile

    def recording(lowered, *args):
        texts.append(lowered.as_text())
        return compile(lowered, *args)

    monkeypatch.setattr(jax.stages.Lowered, "compile", recording)
    return texts


def test_a_graph_with_control_flow_is_one_computation(compiled):
    def collatz(n):
        def step(state):
            n, count = state
            return ab.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), count + 1

        return ab.while_loop(lambda state: state[0] > 1, step, (n, ab.sum(ab.arange(1))))[1]

    count = ab.jit(collatz)
    f = ab.jit(lambda ns: ab.scan(lambda total, n: (total + (steps := count(n)), steps), 0, ns))
    with jax.checking_leaks():
        for _ in range(2):
            total, counts = f(ab.asarray([27, 6, 1] * 100))
            assert (total.item(), counts.tolist()) == (11900, [111, 8, 0] * 100)
    (text,) = compiled
    assert text.count("stablehlo.while") == 2
    assert text.count("stablehlo.case") == 1


def in_scan(x, i):
    return ab.scan(lambda total, k: (total + x[k], None), 0.0, ab.stack([0 * i, i, 2 * i]))[0]


def in_endless_loop(x, i):
    return ab.while_loop(lambda k: x[k] > -1, lambda k: k + 1, i)


READS = {
    "input": lambda x, i: x[i],
    "computed": lambda x, i: x[i * 1 + 0 * i],
    "unused": lambda x, i: (x[ab.abs(i)], x)[1],
    "write": lambda x, i: x.at[i].set(1.0),
    "branch": lambda x, i: ab.cond(i > 0, lambda: x[i], lambda: x[0]),
    "scan": in_scan,
    "condition": in_endless_loop,
    "gradient": ab.grad(in_scan),
}


@pytest.mark.parametrize("dtype", [ab.int64, ab.uint8], ids=str)
@pytest.mark.parametrize("read", READS)
def test_the_first_index_out_of_range_raises(read, dtype, mode):
    with pytest.raises(IndexingError, match="index 7 is out of range for an axis of size 3"):
        mode(READS[read])(ab.asarray([1.0, 2, 3]), ab.asarray(7, dtype=dtype))


def test_a_fault_does_not_outlast_its_call():
    f, x = ab.jit(in_scan), ab.asarray([1.0, 2, 4])
    with pytest.raises(IndexingError, match=f"index {2**40} "):
        f(x, ab.asarray(2**40))
    assert f(x, ab.asarray(1)).item() == 7


def test_code_that_is_not_reached_cannot_fail():
    def f(x, i):
        looped = ab.while_loop(lambda y: y < 0, lambda y: x[i], x[0])
        return ab.cond(i < 3, lambda: x[i], lambda: looped)

    assert ab.jit(f)(ab.asarray([5.0, 6, 7]), ab.asarray(9)).item() == 5


def test_a_branch_that_does_not_fit_the_shapes_fails_only_if_taken():
    def f(p, x):
        return ab.cond(p, lambda: ab.max(x), lambda: ab.sum(x))

    traced = ab.trace(f, ab.TensorSpec((), ab.bool), ab.TensorSpec((None,), ab.float32))
    assert traced(ab.asarray(False), ab.zeros(0)).item() == 0
    with pytest.raises(ShapeError):
        traced(ab.asarray(True), ab.zeros(0))


def test_prints_come_in_order_and_stop_at_a_fault(capsys):
    def f(x, indices):
        def step(total, i):
            ab.debug_print("reading {}", i)
            return total + x[i], None

        ab.debug_print("start {}", x)
        total, _ = ab.scan(step, x[0], indices)
        ab.debug_print("end {}", total)

    x, start = ab.asarray([2**40, 1]), f"start {np.array([2**40, 1])}"
    ab.jit(f)(x, ab.asarray([1, 0]))
    lines = capsys.readouterr().out.splitlines()
    assert lines == [start, "reading 1", "reading 0", f"end {2**41 + 1}"]
    with pytest.raises(IndexingError):
        ab.jit(f)(x, ab.asarray([5, 0]))
    assert capsys.readouterr().out.splitlines() == [start, "reading 5"]


def test_an_error_in_printing_reaches_the_caller(mode):
    (closed := io.StringIO()).close()
    with contextlib.redirect_stdout(closed), pytest.raises(ValueError, match="closed file"):
        mode(lambda x: ab.debug_print("{}", x))(ab.ones(1))


ROUNDINGS = {
    "division": lambda x, y: x / 3,
    "division by a scalar": lambda x, y: x / y[3],
    "fused multiply-add": lambda x, y: x * y - y,
    "square": lambda x, y: x * x - y,
    "reassociation": lambda x, y: (x + 1000) - 1000,
    "two quotients": lambda x, y: x / y / y,
    "zero added": lambda x, y: x + 0,
    "zeros added": lambda x, y: x + x.__array_namespace__().zeros_like(x),
    "times zero": lambda x, y: x * 0,
    "16 bits": lambda x, y: (x.astype("float16") * y.astype("float16")).astype("float32") + y,
}


@pytest.mark.parametrize("name", ROUNDINGS)
def test_xla_rounds_as_the_program_is_written(name):
    x, y = np.random.default_rng(0).uniform(0.5, 2, (2, 200)).astype(np.float32)
    x[:2] = -0.0, np.inf
    with np.errstate(invalid="ignore"):
        expected = ROUNDINGS[name](x, y)
    found = np.asarray(ab.jit(ROUNDINGS[name])(ab.asarray(x), ab.asarray(y)))
    np.testing.assert_array_equal(found, expected)
    assert np.signbit(found[0]) == np.signbit(expected[0])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["log1p", "expm1", "sinh", "cosh", "asinh", "acosh", "atanh"])
def test_functions_are_accurate_between_the_suites_samples(name, dtype):
    source = np.random.default_rng(0)
    x = np.concatenate([source.uniform(-3, 3, 2000), 10 ** source.uniform(-20, 1.9, 2000)])
    x = x.astype(dtype)
    with np.errstate(invalid="ignore"):
        expected = getattr(np, name)(x.astype(np.longdouble)).astype(dtype)
    found = np.asarray(getattr(ab, name)(ab.asarray(x)))
    np.testing.assert_allclose(found, expected, rtol=4 * np.finfo(dtype).eps)


def test_donation_leaves_other_names_for_the_array_whole():
    x = ab.asarray([1.0, 2.0])
    native = ab.to_native(x)
    assert ab.jit(lambda x: x + 1, donate_argnums=0)(x).tolist() == [2, 3]
    assert native.tolist() == [1, 2]


def test_a_profile_shows_a_graph_as_one_row_and_its_compiling_as_another():
    def looping(x):
        return ab.scan(lambda c, _: (ab.sin(c), None), x, None, 3)[0]

    f, x = ab.jit(looping), ab.ones(2)
    with ab.profile() as p:
        f(x), f(x)
    rows = {row.kind: row.calls for row in p.rows() if row.name == "looping"}
    assert rows == {"trace": 1, "compile": 2, "executor": 2}  # Our compiler, and then XLA.
    assert not any(row.kind == "op" for row in p.rows())


def test_collectives_join_jax_to_another_backend_also_inside_a_loop():
    def f(x):
        def step(c, _):
            return ab.distributed.all_reduce(c * c), None

        return ab.scan(step, x, None, length=2)[0]

    devices = ab.parallel(["numpy", "jax"])
    x = devices.pack([1.0, 2.0])
    assert [y.item() for y in devices.unpack(ab.jit(f)(x))] == [50, 50]
    # The two losses add up to 4 * (a * a + b * b) ** 2.
    assert [g.item() for g in devices.unpack(ab.jit(ab.grad(f))(x))] == [80, 160]


@pytest.mark.parametrize("width", [4, 1 << 14])
@pytest.mark.parametrize("around", ["nothing", "scan", "while_loop", "cond"])
def test_the_work_between_collectives_stays_compiled(around, width):
    def body(x):
        total = ab.distributed.all_reduce(ab.sin(x) * 2 + 1)
        return ab.cos(x * 3) * total - 1

    def f(x):
        if around == "scan":
            return ab.scan(lambda x, _: (body(x), None), x, None, length=1)[0]
        if around == "while_loop":
            return ab.while_loop(lambda c: c[0] * 2 < 1, lambda c: (c[0] + 1, body(c[1])), (0, x))[
                1
            ]
        return ab.cond(x[0] > 0, body, lambda x: x, x) if around == "cond" else body(x)

    x, compiled = ab.ones(width, device="jax:cpu"), ab.jit(f)
    np.testing.assert_allclose(compiled(x), np.cos(3) * (np.sin(1) * 2 + 1) - 1, rtol=1e-6)
    with ab.profile() as p:
        compiled(x)
    one_by_one = {row.name for row in p.rows() if row.kind == "op"}
    assert "all_reduce" in one_by_one
    assert not one_by_one & {"sin", "cos", "multiply", "subtract"}
    assert sum(row.calls for row in p.rows() if row.kind == "executor") >= 2


def test_a_callback_and_a_check_of_values_run_inside_a_compiled_loop():
    def step(total, x):
        return total + ab.pure_callback(np.exp2, x, x), ab.nanargmax(ab.stack([x, x]))

    run = ab.jit(lambda xs: ab.scan(step, ab.zeros_like(xs[0]), xs)[0])
    assert run(ab.asarray([1.0, 3], dtype=ab.float64, device="jax:cpu")).item() == 10
    with pytest.raises(IndexingError, match="a slice is all NaN"):
        run(ab.asarray([1.0, np.nan], dtype=ab.float64, device="jax:cpu"))
