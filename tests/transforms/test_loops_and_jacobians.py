"""The transforms that are built on others, and the gradient of a traced `while_loop`."""

import numpy as np
import pytest
from under_transforms import assert_agrees, assert_trees_close

import abstract_api as ab
from abstract_api import errors
from abstract_api.backend import dtypes, ops


def decayed(x, w, n):
    """After `n` steps, `x * w ** n`; and the sum of the squares on the way."""
    body = lambda s: (s[0] + 1, s[1] * w, s[2] + s[1] ** 2)  # noqa: E731
    return ab.add(*ab.while_loop(lambda s: s[0] < n, body, (0, x, x * 0))[1:])


def expected_slopes(x, w, n):
    k = np.arange(n)
    return w**n + 2 * x * np.sum(w ** (2 * k)), n * x * w ** (n - 1) + x * x * np.sum(
        2 * k * w ** (2 * k - 1)
    )


def test_a_traced_loop_of_any_length_has_its_gradient(device):
    f, x, w = ab.jit(ab.grad(decayed, (0, 1))), np.array(1.5), np.array(0.9999)
    for n in (0, 1, 2, 30, 31, 32, 33, 34, 100, 1000, 20_000):
        assert_trees_close(f(ab.asarray(x), w, ab.asarray(n)), expected_slopes(x, w, n))


def test_that_gradient_is_batched_and_differentiated_again():
    x, w, counts = np.array(1.5), np.array(0.9), [0, 3, 40]
    slopes = ab.jit(ab.vmap(ab.grad(decayed, 1), (None, None, 0)), executor="python")(
        x, w, ab.asarray(counts)
    )
    assert_trees_close(slopes, np.array([expected_slopes(x, w, n)[1] for n in counts]))
    second = ab.jit(ab.grad(ab.grad(decayed)), executor="python")(x, w, ab.asarray(3))
    assert second.item() == pytest.approx(2 * (1 + w**2 + w**4))


def test_a_loop_that_never_runs_hides_an_infinite_slope_and_prints_once(capsys):
    def f(x, n):
        root = ab.sqrt(x)
        return ab.fori_loop(0, n, lambda i, y: ab.debug_print("{}", i) or y + root, x)

    slope = ab.jit(ab.grad(f))
    assert slope(ab.asarray(0.0), ab.asarray(0)).item() == 1
    assert slope(ab.asarray(1.0), ab.asarray(40)).item() == 21
    assert capsys.readouterr().out.split() == list(map(str, range(40)))


def test_fori_loop_counts_as_range_does(mode):
    for bounds in [(2, 5), (5, 2), (ab.asarray(2), 5), (np.int32(2), ab.asarray(5, dtype=ab.int8))]:
        found = mode(lambda a, b: ab.fori_loop(a, b, lambda i, s: s * 10 + i, 0))(*bounds)
        assert found.item() == (234 if bounds[0] < bounds[1] else 0)
    with pytest.raises(errors.DTypeError, match="`upper` must be an integer"):
        ab.fori_loop(0, 2.0, lambda i, s: s, 0)


def test_switch_takes_one_branch_and_clamps(device):
    branches, x = [ab.sin, ab.cos, ab.exp, ab.square, ab.negative], np.array(0.5)
    expected = [np.sin(x), np.sin(x), np.cos(x), np.exp(x), x * x, -x, -x]
    assert_agrees(
        lambda i, x: ab.vmap(lambda i: ab.switch(i, branches, x))(i),
        np.array(expected),
        np.arange(-1, 6),
        x,
    )
    assert ab.switch(3, [lambda: 1.0]).item() == 1
    with pytest.raises(errors.ShapeError, match="switch: the branches"):
        ab.switch(0, [lambda: ab.ones(1), lambda: ab.ones(2)])


@pytest.mark.parametrize("length", [0, 1, 2, 3, 6, 13])
@pytest.mark.parametrize("reverse", [False, True])
def test_an_associative_scan_keeps_the_order_of_its_operands(length, reverse):
    x, step = np.random.default_rng(0).normal(size=(3, length, 2, 2)), -1 if reverse else 1
    expected = x[:, ::step].copy()
    for i in range(1, length):
        expected[:, i] = expected[:, i - 1] @ expected[:, i]
    assert_agrees(
        lambda x: ab.associative_scan(ab.matmul, x, reverse, 1),
        expected[:, ::step],
        x,
        smooth=length == 6,
    )


def test_jacfwd_has_a_block_for_each_result_and_argument(device, mode):
    def f(p, s):
        return {"y": p["a"] @ p["b"] * s}, "aux"

    a, b = np.arange(6.0).reshape(2, 3), np.array([1.0, 2, 3])
    found, aux = mode(ab.jacfwd(f, (0, 1), has_aux=True))(
        {"a": ab.asarray(a), "b": b}, np.array(2.0)
    )
    assert aux == "aux"
    assert_trees_close(found, {"y": ({"a": 2 * np.eye(2)[..., None] * b, "b": 2 * a}, a @ b)})


def test_linearize_runs_the_function_once(device):
    calls, x = [], np.array([0.5, 1.0])
    y, f_jvp = ab.linearize(
        lambda x, z: calls.append(1) or (ab.sin(x) * z, x.argmax()), x, np.array(2j)
    )
    assert_trees_close(y, (2j * np.sin(x), 1))
    for f in (f_jvp, ab.jit(f_jvp)):
        assert_trees_close(
            f(x * 3, np.array(1 + 1j)), (6j * np.cos(x) * x + np.sin(x) * (1 + 1j), 0)
        )
    assert len(calls) == 1


def test_a_plugin_op_s_jvp_serves_grad(monkeypatch):
    monkeypatch.setattr("abstract_api._core.op_record._registry", dict(ab.backend.OPS))
    floats = ops.promoting(dtypes.FLOATING)
    same = {"dtype": floats, "shape": lambda x: x.shape, "decomposition": ab.round}
    straight = ops.define(
        "acme.straight", "x", jvp=lambda step, t: [3 * step.inputs[0] * t], **same
    )
    assert ab.value_and_grad(straight)(1.25) == (1, 3.75)
    assert ab.jit(ab.grad(ab.grad(straight)))(ab.asarray(1.25)) == 3
    linear = ops.define(
        "acme.linear", "x", jvp=lambda step, t: [linear(t)], **same | {"decomposition": ab.negative}
    )
    assert ab.grad(linear)(1.0) == -1


def test_static_arguments_are_accepted_and_checked():
    f = ab.jit(
        lambda x, n, *, how="sum": getattr(x[:n], how)(), static_argnums=1, static_argnames="how"
    )
    assert [f(ab.arange(5), 3).item(), f(ab.arange(5), n=4, how="max").item()] == [3, 3]
    with pytest.raises(errors.ArgumentError, match="'n' is declared static"):
        f(ab.arange(5), n=ab.asarray(3))
    for wrong in ({"static_argnums": 2}, {"static_argnames": ["y"]}, {"static_argnums": "x"}):
        with pytest.raises(errors.ArgumentError, match="static"):
            ab.jit(lambda x: x, **wrong)


def test_errors_name_what_the_user_called():
    x = ab.ones(3)
    with pytest.raises(ab.errors.ShapeError, match=r"switch: .* branch 1 returns \{'second'"):
        ab.switch(0, [lambda x: {"second": x}, lambda x: {"second": x[:2]}], x)
    for upper in 3, ab.asarray(3):
        with pytest.raises(ab.errors.ShapeError, match=r"fori_loop: the pairs \(i, value\)"):
            ab.fori_loop(0, upper, lambda i, x: x[:2], x, unroll=2)
