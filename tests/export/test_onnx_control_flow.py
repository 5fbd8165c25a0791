"""Control flow and transforms in exported models, against loops written in Python."""

import numpy as np
import onnx
import pytest

import abstract_api as ab
from abstract_api.errors import UnsupportedError
from onnx_coverage import ModelFailed, load


def spec(*shape, dtype=ab.float64):
    return ab.TensorSpec(shape, dtype)


def exported(f, *specs):
    return load(ab.trace(f, *specs).to_onnx())


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def assert_close(found, expected):
    assert len(found) == len(expected)
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, np.asarray(b), rtol=1e-12, atol=1e-14, strict=True)


def test_cond_runs_only_the_branch_that_is_chosen():
    def f(x, i):
        size = x.shape[0]
        return ab.cond(i < size, lambda: (x[i], x), lambda: (ab.sum(x) * size, -x))

    model = ab.trace(f, spec("n"), spec(dtype=ab.int64)).to_onnx()
    assert [node.op_type for node in model.graph.node].count("If") == 1
    run, x = load(model), normal(3)
    assert_close(run(x, np.int64(1)), [x[1], x])
    assert_close(run(x, np.int64(7)), [x.sum() * 3, -x])
    assert_close(run(x[:0], np.int64(0)), [0.0, x[:0]])
    with pytest.raises(ModelFailed, match="gather at test_onnx_control_flow"):
        run(x, np.int64(-4))


def test_a_branch_that_would_fail_does_not_stop_the_model_loading():
    run = exported(
        lambda p: ab.cond(p, lambda: ab.arange(3)[ab.asarray(5)], lambda: ab.asarray(1)),
        spec(dtype=ab.bool),
    )
    assert run(np.False_) == [1]
    with pytest.raises(ModelFailed):
        run(np.True_)


@pytest.mark.parametrize("dtype", ["int64", "uint16"])
def test_while_loop_takes_as_many_steps_as_the_data_need(dtype):
    def collatz(n):
        def step(state):
            n, count = state
            return ab.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), count + 1

        return ab.while_loop(lambda state: state[0] != 1, step, (n, 0))[1]

    run = exported(collatz, spec(dtype=dtype))
    assert [run(np.array(n, dtype))[0] for n in (1, 6, 27)] == [0, 8, 111]


def recurrence(w, h, xs, reverse=False):
    ys = np.zeros((len(xs), *h.shape), h.dtype)
    for t in sorted(range(len(xs)), reverse=reverse):
        ys[t] = h = np.tanh(h @ w + xs[t])
    return h, ys


def rnn(w, h, xs, reverse=False):
    return ab.scan(lambda h, x: (ab.tanh(h @ w + x),) * 2, h, xs, reverse=reverse)


RNN_SPECS = spec(2, 2), spec("batch", 2), spec("time", "batch", 2)


@pytest.mark.parametrize("reverse", [False, True])
def test_scan_serves_every_length_and_batch(reverse):
    named = exported(lambda *arrays: rnn(*arrays, reverse), *RNN_SPECS)
    for time, batch in [(5, 3), (1, 1), (0, 3), (4, 0), (0, 0)]:
        arrays = normal(2, 2), normal(batch, 2), normal(time, batch, 2)
        fixed = exported(lambda *arrays: rnn(*arrays, reverse), *arrays)
        for run in (named, fixed):
            assert_close(run(*arrays), recurrence(*arrays, reverse))


def test_scan_needs_neither_sequences_nor_a_carry():
    def f(x):
        size = x.shape[0]
        _, counts = ab.scan(lambda c, _: (c + 1, c * ab.arange(size)), 0, length=size // 2)
        return counts, ab.scan(lambda _, item: (None, item > 0), None, x)[1]

    run = exported(f, spec("n"))
    for n in (0, 1, 5):
        counts, positive = run(x := normal(n))
        assert_close([counts, positive], [np.outer(np.arange(n // 2), np.arange(n)), x > 0])


@pytest.mark.parametrize("dtype", ["float16", "int8", "bool"])
def test_a_carry_is_rounded_at_each_step_and_may_pass_through(dtype):
    xs = np.array([100, 0.3, 101, 0.7, 77]).astype(dtype)

    def f(xs):
        return ab.scan(lambda c, x: ((c[0] + x, c[1]), (c[0], xs[0])), (xs[0], xs[1]), xs)

    total, before = xs[:1], []
    for x in xs:
        total, before = total + x, [*before, total[0]]
    assert_close(exported(f, xs)(xs), [total[0], xs[1], before, [xs[0]] * 5])


def test_sequences_of_different_lengths_make_the_model_fail():
    run = exported(
        lambda a, b: ab.scan(lambda c, x: (c, x[0] + x[1]), 0, (a, b)), spec("n"), spec("m")
    )
    with pytest.raises(ModelFailed, match=r"needs . == ."):
        run(normal(2), normal(3))


def nested(depth):
    def level(k, x):
        if k == depth:
            return ab.negative(x)
        if k % 3 == 0:
            return ab.cond(x < 1000, lambda: level(k + 1, x + 1), lambda: x)
        if k % 3 == 1:
            return ab.scan(lambda c, _: (level(k + 1, c + 1), None), x, length=1)[0]
        return ab.while_loop(lambda c: c >= 0, lambda c: level(k + 1, c + 1), x)

    return ab.trace(lambda x: level(0, x), spec())


def test_control_flow_nests_as_deep_as_protobuf_parses():
    model = onnx.load_from_string(nested(30).to_onnx().SerializeToString())
    assert load(model)(np.float64(2)) == [-32]
    with pytest.raises(UnsupportedError, match=r"test_onnx_control_flow.py:\d+ is nested more"):
        nested(31).to_onnx()


def test_an_op_inside_control_flow_is_refused_by_name():
    def f(x):
        return ab.cond(x[0, 0] > 0, ab.linalg.cholesky, ab.negative, x)

    with pytest.raises(UnsupportedError, match="cholesky on float64, traced at"):
        ab.trace(f, spec(2, 2)).to_onnx()


def test_remat_and_custom_vjp_are_inlined_and_debug_print_is_dropped():
    @ab.custom_vjp
    def double(x):
        return 2 * x

    double.defvjp(lambda x: (double(x), None), lambda _, g: (7 * g,))

    def f(x):
        ab.debug_print("{}", ab.fft.fft(x))
        ab.cond(x[0] > 0, lambda: ab.debug_print("positive"), lambda: None)
        return ab.sum(double(ab.remat(ab.sin)(x)))

    x = normal(4)
    assert_close(exported(f, spec("n"))(x), [2 * np.sin(x).sum()])
    assert_close(exported(ab.grad(f), spec("n"))(x), [7 * np.cos(x)])


@pytest.mark.parametrize("time", [0, 1, 4])
def test_derivatives_of_scan_agree_with_complex_steps(time):
    def loss(w, h, xs):
        return ab.sum(rnn(w, h, xs)[1] ** 2)

    def f(w, h, xs):
        slope = ab.jvp(lambda w: loss(w, h, xs), (w,), (ab.ones_like(w),))[1]
        return ab.grad(loss)(w, h, xs), slope

    w, h, xs = normal(2, 2), normal(3, 2), normal(time, 3, 2)
    steps = 1e-30j * np.eye(4).reshape(4, 2, 2)
    slopes = np.array([(recurrence(w + step, h + 0j, xs)[1] ** 2).sum().imag for step in steps])
    expected = slopes.reshape(2, 2) * 1e30
    assert_close(exported(f, *RNN_SPECS)(w, h, xs), [expected, expected.sum()])


def test_lanes_of_vmap_branch_and_loop_on_their_own():
    def root_or_square(x):
        return ab.cond(x > 0, ab.sqrt, ab.square, x)

    def halvings(x):
        return ab.while_loop(lambda c: c[0] > 1, lambda c: (c[0] / 2, c[1] + 1), (x, 0))[1]

    run = exported(
        lambda x: (ab.vmap(ab.grad(root_or_square))(x), ab.vmap(halvings)(x)), spec("lanes")
    )
    assert_close(run(np.array([4.0, -3, 0, 100])), [[0.25, -6, 0, 0.05], [2, 0, 0, 7]])
    assert_close(run(np.zeros(0)), [np.zeros(0), np.zeros(0, int)])
