import math

import numpy as np
import pytest

import abstract_api as ab
from abstract_api import errors


@ab.custom_jvp
def sine(x):
    """Python computes it, so every derivative must come from the rule."""
    return ab.pure_callback(np.sin, x, x)


@sine.defjvp
def _(primals, tangents):
    return sine(*primals), sine(primals[0] + math.pi / 2) * tangents[0]


def forward(f):
    return lambda x: ab.jvp(f, (x,), (ab.ones_like(x),))[1]


def lanes(f):
    return lambda x: ab.vmap(f)(ab.stack([x, x]))[0]


def looped(f):
    return lambda x: ab.fori_loop(0, 1, lambda i, y: f(y), x)


@pytest.mark.parametrize("inner", [lambda f: f, ab.jit, lanes, looped, ab.remat])
@pytest.mark.parametrize("first", [ab.grad, forward])
def test_the_rule_serves_both_modes_and_higher_orders(first, inner, device, mode):
    x, slope = ab.asarray(0.5), first(inner(sine))
    found = mode(lambda x: [slope(x), ab.grad(slope)(x), forward(slope)(x)])(x)
    np.testing.assert_allclose(found, [math.cos(0.5), -math.sin(0.5), -math.sin(0.5)], rtol=1e-6)


def test_trees_and_arguments_without_derivatives(mode):
    f = ab.custom_jvp(lambda g, p, k=2.0: {"y": g(p["x"]) * k, "n": p["n"]}, nondiff_argnums=(0,))
    f.defjvp(lambda g, xs, ts: (f(g, *xs), {"y": 7 * ts[0]["x"] + ts[1], "n": None}))
    slope = ab.grad(lambda x: f(ab.exp, {"x": x, "n": ab.asarray(3)})["y"])
    assert mode(slope)(ab.asarray(0.0)).item() == 7


def test_a_saved_graph_keeps_the_rule(tmp_path):
    f = ab.custom_jvp(ab.round)
    f.defjvp(lambda xs, ts: (f(*xs), ts[0]))
    ab.trace(f, ab.asarray(0.0)).save(tmp_path / "f.abf")
    assert ab.value_and_grad(ab.load_function(tmp_path / "f.abf"))(ab.asarray(1.25)) == (1, 1)


def test_a_missing_or_wrong_rule_and_a_closure_are_refused():
    f = ab.custom_jvp(ab.exp)
    with pytest.raises(errors.ArgumentError, match="defjvp"):
        ab.grad(f)(1.0)
    f.defjvp(lambda xs, ts: (f(*xs), ab.ones(2)))
    with pytest.raises(errors.ShapeError, match="tangents"):
        ab.grad(f)(1.0)

    def closing(w):
        g = ab.custom_jvp(lambda x: x * w)
        g.defjvp(lambda xs, ts: (g(*xs), ts[0] * w))
        return g(w)

    for derivative in (ab.grad, forward):
        with pytest.raises(errors.UnsupportedError, match="outer tensor"):
            derivative(closing)(ab.asarray(1.0))


def test_an_effect_happens_once_and_in_order_even_under_grad(device, mode):
    seen = []

    def step(i, x):
        ab.io_callback(lambda i, tag: seen.append((int(i), tag)), None, i, tag="a")
        return x * x

    f = mode(ab.grad(lambda x: ab.fori_loop(0, 3, step, x)))
    assert [f(ab.asarray(1.0)).item() for _ in range(2)] == [8, 8]
    assert seen == [(0, "a"), (1, "a"), (2, "a")] * 2


def test_only_the_lanes_that_take_a_branch_call_back():
    seen = []

    def f(x):
        return ab.cond(
            x > 0, lambda: ab.io_callback(lambda v: seen.append(v) or v * 2, x, x), lambda: x
        )

    assert ab.jit(ab.vmap(f))(ab.asarray([-1, 2, 3])).tolist() == [-1, 4, 6]
    assert seen == [2, 3]


def test_a_callback_may_keep_and_change_what_it_gets(mode):
    def spoil(x):
        x[:] = 0
        return {"sum": 5}

    x = ab.ones(2)
    found = mode(
        lambda x: (ab.pure_callback(spoil, {"sum": ab.TensorSpec((), ab.int8)}, x), x + 1)
    )(x)
    assert (found[0]["sum"].dtype, found[1].tolist(), x.tolist()) == (ab.int8, [2, 2], [1, 1])


@pytest.mark.parametrize(
    ("result", "error"),
    [
        (lambda: 1 / 0, ZeroDivisionError),
        (lambda: np.ones(2, int), errors.ShapeError),
        (lambda: 0.5, errors.DTypeError),
        (lambda: 300, errors.RangeError),
        (lambda: None, errors.DTypeError),
    ],
)
def test_a_callback_s_error_or_misfit_arrives(result, error):
    def f(x):
        return ab.fori_loop(0, 2, lambda i, y: ab.pure_callback(lambda _: result(), y, y), x)

    with pytest.raises(error):
        ab.jit(f)(ab.asarray(0, dtype=ab.int8))


def test_what_a_callback_cannot_do_is_refused(tmp_path):
    x = ab.asarray(1.0)
    with pytest.raises(errors.UnsupportedError, match="custom_jvp"):
        ab.grad(lambda x: ab.pure_callback(np.sin, x, x))(x)
    with pytest.raises(errors.UnsupportedError, match="repeat its io_callback"):
        ab.grad(looped(lambda x: x * ab.io_callback(lambda: 2.0, x)))(x)
    with pytest.raises(errors.FormatError, match="without code"):
        ab.trace(sine, x).save(tmp_path / "f.abf")


@pytest.mark.parametrize(
    "rule", [lambda t: ab.clip(t, -1, 1), lambda t: t * t, abs, lambda t: 1 / t, ab.max]
)
def test_a_gradient_refuses_a_rule_that_is_not_linear(rule, mode):
    f = ab.custom_jvp(lambda x: x)
    f.defjvp(lambda p, t: (p[0], rule(t[0])))
    with pytest.raises(ab.errors.UnsupportedError, match="linear in its tangents"):
        mode(ab.grad(f))(ab.asarray(1.0))


def test_a_callback_keeps_the_default_dtype_and_is_not_given_vmap_method(mode):
    def tenth(x):
        return ab.pure_callback(lambda _: ab.asarray(0.1), x, x, vmap_method="sequential")

    with ab.default_dtype(ab.float64):
        assert mode(ab.vmap(tenth))(ab.ones(2)).tolist() == [0.1, 0.1]


@pytest.mark.parametrize(
    "f", [lambda x: ab.nn.attention(x, x, x), ab.linalg.inv, ab.sort, ab.nn.layer_norm, ab.std]
)
def test_a_rule_may_be_the_library_s_own_jvp(f):
    wrapped, x = ab.custom_jvp(f), ab.asarray([[[2.0, 1], [0.5, 3]]], dtype=ab.float64)
    wrapped.defjvp(lambda primals, tangents: ab.jvp(f, primals, tangents))
    ab.check_grads(wrapped, [x], order=1)
