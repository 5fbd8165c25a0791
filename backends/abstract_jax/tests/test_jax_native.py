"""`ab.interop.native` inside JAX's transforms, against the same functions written in JAX."""

import dataclasses
import gc
import importlib
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import abstract_api as ab
from abstract_api.errors import (
    DTypeError,
    IndexingError,
    RangeError,
    TracingError,
    UnsupportedError,
)
from abstract_api.interop import native

X = np.array([0.3, -0.7, 1.1], np.float32)
W = np.arange(9, dtype=np.float32).reshape(3, 3) / 10


def close(found, expected, rtol=2e-5):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert isinstance(a, jax.Array)
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        np.testing.assert_allclose(a, b, rtol=rtol, atol=1e-6)


def program(xp, scan, cond):
    def f(x, w):
        last, rows = scan(lambda h, row: (xp.tanh(w @ h + row), h), x, w)
        return xp.sum(cond(x[0] > 0, xp.sin, xp.exp, last) * rows[-1])

    return f


ours, theirs = native(program(ab, ab.scan, ab.cond)), program(jnp, jax.lax.scan, jax.lax.cond)


def over_rows(f):
    return lambda x, w: jax.vmap(f, (0, None))(jnp.stack([x, -x]), w)


def in_scan(f):
    return lambda x, w: jax.lax.scan(lambda c, _: (c * f(c, w), None), x, length=2)[0].sum()


NESTINGS = {
    "grad": lambda f: jax.grad(f, (0, 1)),
    "jit of vmap of grad": lambda f: jax.jit(over_rows(jax.value_and_grad(f, 1))),
    "grad of jit of vmap": lambda f: jax.grad(jax.jit(lambda *a: over_rows(f)(*a).sum()), (0, 1)),
    "hessian": lambda f: jax.jit(jax.hessian(f)),
    "jacrev of jacfwd": lambda f: jax.jit(jax.jacrev(jax.jacfwd(f), 1)),
    "grad of scan of checkpoint": lambda f: jax.jit(jax.grad(in_scan(jax.checkpoint(f)), (0, 1))),
}


@pytest.mark.parametrize("nesting", NESTINGS.values(), ids=NESTINGS)
def test_transforms_nest(nesting):
    with jax.checking_leaks():
        found = nesting(ours)(jnp.asarray(X), jnp.asarray(W))
    close(found, jax.jit(nesting(theirs))(X, W))


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_results_have_the_dtypes_of_the_callers_mode(x64, transform):
    f = native(lambda x, y: {"at": ab.argmax(x), "sum": x.astype(ab.float64) + y, "name": None})
    with jax.enable_x64(x64):
        x, y = jnp.asarray(X), np.ones(3)
        close(transform(lambda x: f(x, y))(x), {"at": x.argmax(), "sum": x + y, "name": None})
        close(transform(jax.grad(lambda x: f(x, y)["sum"].sum()))(x), jnp.ones_like(x))


def test_it_lowers_to_plain_ops():
    shrink = native(lambda x: ab.while_loop(lambda y: y > 1, lambda y: y / 2, x))
    text = jax.jit(jax.grad(shrink)).lower(5.0).as_text()
    assert "stablehlo.while" in text
    assert "callback" not in text


def test_a_loop_of_unknown_length_is_batched_and_reversed():
    shrink = native(lambda x: ab.while_loop(lambda y: y > 1, lambda y: y / 2, x))
    found = jax.jit(jax.vmap(jax.value_and_grad(shrink)))(jnp.array([0.5, 5.0]))
    close(found, (np.float32([0.5, 5 / 8]), np.float32([1, 1 / 8])))


def test_the_callers_derivatives_use_our_rules():
    reverse, forward = ab.custom_vjp(lambda x: x * x), ab.custom_jvp(lambda x: x * x)
    reverse.defvjp(lambda x: (x * x, x), lambda x, g: (5 * x * g,))
    forward.defjvp(lambda xs, ts: (xs[0] * xs[0], 7 * xs[0] * ts[0]))
    for f, slope in (native(reverse), 5), (native(forward), 7):
        assert jax.grad(f)(2.0) == jax.grad(jax.jit(f))(2.0) == 2 * slope
        assert jax.grad(jax.grad(f))(2.0) == jax.hessian(f)(2.0) == slope
        assert jax.grad(lambda x, f=f: jax.vmap(f)(x).sum())(jnp.ones(2)).tolist() == [slope] * 2
    assert jax.grad(native(lambda x: ab.remat(lambda y: y * ab.stop_gradient(y))(x)))(3.0) == 3
    with pytest.raises(UnsupportedError, match="no forward derivative"):
        jax.jvp(native(reverse), (2.0,), (1.0,))


def test_complex_gradients_follow_jaxs_convention():
    z, through = jnp.complex64(1 + 2j), native(lambda g, z: ab.real(g(z) * ab.exp(z)))
    found = jax.grad(lambda z: through(lambda y: y * y.conj() * z, z))(z)
    close(found, jax.grad(lambda z: jnp.real(z * z.conj() * z * jnp.exp(z)))(z))


def test_a_linear_function_can_be_transposed():
    (found,) = jax.linear_transpose(native(lambda x: ab.asarray(W) @ x), X)(jnp.asarray(X))
    close(found, W.T @ X)


def test_python_reads_values_only_where_the_caller_is_eager():
    f = native(lambda x: x**2 if x > 0 else -(x**3))
    assert (f(jnp.float32(3)), jax.grad(f)(3.0), jax.grad(jax.grad(f))(-1.0)) == (9, 6, 6)
    for transform in jax.jit, jax.vmap:
        with pytest.raises(TracingError, match=r"ab\.cond"):
            transform(f)(jnp.ones(1))


def test_an_index_out_of_range_raises():
    pick, x = native(lambda x, i: x[i]), jnp.asarray(X)
    assert jax.jit(pick)(x, -1) == X[-1]
    with pytest.raises(IndexingError):
        jax.grad(pick)(x, jnp.asarray(3))
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="index 3 is out of range"):
        jax.jit(pick)(x, 3).block_until_ready()


def test_products_with_a_transposed_matrix():
    close(jax.jit(native(lambda w, x: (w.T @ x, x @ w.T)))(W, X), (W.T @ X, X @ W.T))


def test_a_maximum_keeps_nan():
    x = np.ones((512, 512), np.float32)
    x[3, 500] = np.nan
    assert np.isnan(jax.jit(native(lambda x: (ab.max(x), ab.sum(ab.nn.relu(x)))))(x)).all()


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp", "var", "std", "sum"])
def test_jaxs_own_kernels_have_our_meaning(name):
    f = getattr(ab, name, None) or getattr(ab.nn, name)
    options = {"axis": 1, **({"correction": 1} if name in ("var", "std") else {})}
    x = np.float32([[0.5, -1, 2], [-np.inf, 0, 1], [-np.inf] * 3, [np.nan, 0, 1]])
    close(jax.jit(native(lambda x: f(x, **options)))(x), np.asarray(f(ab.asarray(x), **options)))


def test_a_print_runs_once_though_no_result_is_used(capsys):
    f = native(lambda x: (ab.debug_print("at {}", x), x * x)[1])
    jax.jit(lambda x: (f(x), x)[1])(2.0)
    assert jax.jit(jax.grad(f))(3.0) == 6
    jax.effects_barrier()
    assert [line[:4] for line in capsys.readouterr().out.splitlines()] == ["at 2", "at 3"]


def test_modules_on_another_backend_serve():
    layer = ab.nn.Linear(3, 3, key=ab.random.key(0))
    expected = X @ np.asarray(layer.weight).T + np.asarray(layer.bias)
    closing, given = native(lambda x: layer(x)), native(lambda model, x: model(x))
    for f in closing, jax.jit(closing), jax.jit(lambda x: given(layer, x)):
        close(f(jnp.asarray(X)), expected)


def test_a_tracer_that_is_not_an_argument_points_to_native():
    with pytest.raises(TracingError, match=r"ab\.interop\.native"):
        jax.jit(ab.sin)(1.0)
    with pytest.raises(TracingError, match="as an argument"):
        jax.grad(lambda a: native(lambda x: x * a)(jnp.ones(())))(1.0)


def test_no_tracer_is_kept():
    twice = native(ab.jit(lambda g, x: g(g(x))))
    with jax.checking_leaks():
        for a in 2.0, 3.0:
            assert jax.jit(jax.grad(lambda a: twice(lambda x: a * x, jnp.ones(()))))(a) == 2 * a
    gc.collect()
    assert not [x for x in gc.get_objects() if issubclass(type(x), jax.core.Tracer)]


@pytest.fixture
def solvers(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "examples")
    return importlib.import_module("solvers")


def test_derivatives_reach_what_a_callback_closes_over(solvers):
    def root(a):
        return solvers.newton(lambda x: x**3 - a, np.ones(1, np.float32))[0]

    close(root(jnp.float32(8)), np.float32(2))
    close(jax.jit(jax.hessian(root))(8.0), np.float32(-2 / 9 * 8 ** (-5 / 3)))


def test_the_example_runs(solvers, capsys):
    importlib.import_module("use_solvers").main(["--caller", "jax"])
    # Dottie's number, and -x / (sin(x) + a).
    assert "1x at x = 0.7391, and dx/da = -0.4416" in capsys.readouterr().out


def test_a_callback_may_close_over_a_key_and_be_called_in_a_rule():
    @native
    def apply(g, x):
        f = ab.custom_jvp(lambda x: x)
        f.defjvp(lambda xs, ts: (xs[0], ab.jvp(g, xs, ts)[1]))
        return f(x)

    def slope(key):
        return jax.grad(lambda x: apply(lambda y: jax.random.normal(key) * y * y, x))(2.0)

    key = jax.random.key(0)
    close(jax.jit(slope)(key), 4 * jax.random.normal(key))


@pytest.mark.parametrize("body", [lambda g, x: g(x), lambda g, x: ab.where(g(x) > 0, x, -x)])
def test_a_rule_that_has_no_gradient_for_a_closure_raises(body):
    f = ab.custom_vjp(body, nondiff_argnums=(0,))
    f.defvjp(lambda g, x: (body(g, x), None), lambda g, _, cotangent: (cotangent,))
    with pytest.raises(UnsupportedError, match="callback closes over"):
        jax.grad(lambda a: native(f)(lambda x: a * x, jnp.ones(())))(2.0)


def bisect(g, low, *extra):
    def halve(_, ends):
        middle = (ends[0] + ends[1]) / 2
        is_above = g(middle, *extra) > 0
        return ab.where(is_above, ends[0], middle), ab.where(is_above, middle, ends[1])

    return ab.fori_loop(0, 30, halve, (low, low + 4))[0]


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_rule_gives_the_derivatives_of_a_converted_closure(is_wrapped):
    search = ab.custom_jvp(lambda g, low, extra: bisect(g, low, *extra), nondiff_argnums=(0,))

    @search.defjvp
    def _(g, primals, tangents):
        x, extra = search(g, *primals), primals[1]
        shift = ab.jvp(lambda extra: g(x, *extra), (extra,), (tangents[1],))[1]
        return x, -shift / ab.grad(g)(x, *extra)

    @native
    def root(g, low):
        h, extra = ab.interop.closure_convert((lambda x: 2 * g(x)) if is_wrapped else g, low)
        return search(h, low, extra)

    def cube_root(a):
        return root(lambda x: x**3 - a, jnp.zeros(()))

    close(jax.grad(cube_root)(8.0), np.float32(1 / 12))
    found = jax.jit(jax.vmap(jax.hessian(cube_root)))(jnp.array([8.0, 1.0]))
    close(found, np.float32([-2 / 9 / 32, -2 / 9]))


def test_an_integer_that_does_not_fit_32_bits_raises():
    total, small, large = native(ab.sum), jnp.array([[1, 2]]), jnp.array([[2**30, 2**30]])
    assert total(small) == jax.jit(total)(small) == 3
    for attempt in (
        lambda: total(large),
        lambda: jax.vmap(total)(large),
        lambda: native(ab.add)(small, np.array(2**40)),
        lambda: native(lambda g, x: g(ab.sum(x)))(lambda n: n > 0, large),
    ):
        with pytest.raises(RangeError, match="jax_enable_x64"):
            attempt()
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="out of range for int32"):
        jax.jit(total)(large).block_until_ready()
    assert "callback" not in jax.jit(native(ab.argmax)).lower(X).as_text()


def test_a_class_that_is_a_tree_to_jax_is_one_here():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class State:
        x: object
        power: int = dataclasses.field(metadata={"static": True})

    @native
    def twice(state):
        return ab.fori_loop(0, 2, lambda _, s: State(s.x**s.power, s.power), state)

    found = jax.jit(jax.grad(lambda state: twice(state).x.sum()))(State(jnp.asarray(X), 2))
    close(found, State(4 * X**3, 2))


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_typed_keys_serve_as_ours(transform):
    key = jax.random.key(3)
    draw = native(lambda g, key: (ab.random.uniform(key, (2,)), g(key)))
    found = transform(lambda key: draw(lambda k: jax.random.uniform(k, (2,)), key))(key)
    close(found, (jax.random.uniform(key, (2,)),) * 2)
    with pytest.raises(DTypeError, match="rbg"):
        transform(lambda key: draw(None, key))(jax.random.key(3, impl="rbg"))


def test_gradients_under_shard_map():
    def gradient(f):
        mapped = jax.shard_map(
            lambda x, w: jax.lax.psum(f(x, w), "data"),
            mesh=jax.sharding.Mesh(jax.devices()[:1], ("data",)),
            in_specs=(jax.P("data"), jax.P()),
            out_specs=jax.P(),
        )
        return jax.jit(jax.grad(mapped, (0, 1)))(X, W)

    close(gradient(ours), jax.jit(jax.grad(theirs, (0, 1)))(X, W))


def test_symbolic_sizes_are_refused():
    like = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), np.float32)
    with pytest.raises(UnsupportedError, match="symbolic sizes"):
        jax.export.export(jax.jit(native(ab.sin)))(like)


def test_a_gradient_is_on_the_device_of_the_argument():
    program = """
import jax, abstract_api as ab
jax.config.update("jax_num_cpu_devices", 2)
x = jax.device_put(1.0, jax.devices("cpu")[1])
assert jax.grad(ab.interop.native(ab.sin))(x).devices() == x.devices()
"""
    subprocess.run([sys.executable, "-c", program], check=True)
