"""vjp, jvp, jacobian, hessian, custom_vjp and remat, as users call them."""

import gc
import itertools
import math
import weakref

import numpy as np
import pytest

import abstract_api as ab

pytestmark = pytest.mark.usefixtures("device")


def lists(tree):
    return ab.tree.map(lambda x: x.tolist() if isinstance(x, ab.Tensor) else x, tree)


def f(params, x):
    return {"y": params["w"] * x, "n": ab.argmax(x), "same": x}, ("note", x + 1)


def test_vjp_takes_trees_and_can_be_called_again(mode):
    @mode
    def run(params, x):
        result, pullback, aux = ab.vjp(f, params, x, has_aux=True)
        first = pullback({"y": np.array([1, 10], "f4"), "n": 0, "same": ab.ones(2)})
        return result, first, pullback({"y": None, "n": None, "same": x}), aux

    assert lists(run({"w": ab.asarray(3.0)}, ab.asarray([1.0, 2.0]))) == (
        {"y": [3, 6], "n": 1, "same": [1, 2]},
        ({"w": 21}, [4, 31]),
        ({"w": 0}, [1, 2]),
        ("note", [2, 3]),
    )


def test_an_integer_primal_has_a_cotangent_of_zero_and_no_tangent():
    x, i = ab.asarray([1.0, 2.0]), ab.asarray([1])
    assert lists(ab.vjp(ab.take, x, i)[1](ab.ones(1))) == ([0, 1], [0])
    assert lists(ab.jvp(ab.take, (x, i), (x * 2, None))) == ([2], [4])
    with pytest.raises(ab.errors.DTypeError, match="int64"):
        ab.jvp(ab.take, (x, i), (x, i))


def test_a_pullback_can_be_transformed():
    _, pullback = ab.vjp(lambda x: x * x, ab.asarray([1.0, 3.0]))
    assert lists(ab.jit(ab.vmap(pullback))(ab.eye(2))) == ([[2, 0], [0, 6]],)


def test_jvp_takes_trees(mode):
    @mode
    def run(params, x):
        return ab.jvp(f, (params, x), ({"w": 1}, np.array([10, 0], "f4")), has_aux=True)

    assert lists(run({"w": ab.asarray(3.0)}, ab.asarray([1.0, 2.0])))[1:] == (
        {"y": [31, 2], "n": 0, "same": [10, 0]},
        ("note", [2, 3]),
    )


@pytest.mark.parametrize(
    ("derivative", "error", "cause"),
    [
        (ab.ones(3), ab.errors.ShapeError, r"float32\[2\] got float32\[3\]"),
        (ab.ones(()), ab.errors.ShapeError, r"float32\[2\] got float32\[\]"),
        (np.ones(2), ab.errors.DTypeError, "float64"),
        ({"x": np.ones(2, "f4")}, ab.errors.ArgumentError, "structure"),
    ],
)
def test_a_tangent_or_cotangent_that_does_not_fit_is_refused(derivative, error, cause, device):
    derivative, x = ab.to_device(derivative, device), ab.ones(2)
    with pytest.raises(error, match=cause):
        ab.jvp(ab.sin, (x,), (derivative,))
    with pytest.raises(error, match=cause):
        ab.vjp(ab.sin, x)[1](derivative)
    wrong = ab.custom_vjp(ab.sin)
    wrong.defvjp(lambda x: (wrong(x), None), lambda _, g: (derivative,))
    with pytest.raises(error, match=cause):
        ab.grad(lambda x: ab.sum(wrong(x)))(x)


def test_jacobian_and_hessian_have_a_block_for_each_pair(mode):
    x, s = ab.asarray([1.0, 2.0]), ab.asarray(3.0)
    found = mode(ab.jacobian(lambda x, s: ([x * x * s, ab.sum(x)], s), (0, 1), has_aux=True))(x, s)
    assert lists(found) == ([([[6, 0], [0, 12]], [1, 4]), ([1, 1], 0)], 3)
    found = mode(ab.hessian(lambda p: p["x"][0] * p["x"][1] ** 2 * p["s"]))({"x": x, "s": s})
    assert lists(found) == {
        "x": {"x": [[0, 12], [12, 6]], "s": [4, 4]},
        "s": {"x": [4, 4], "s": 0},
    }
    assert mode(ab.jacobian(ab.sin))(ab.ones((2, 0))).shape == (2, 0, 2, 0)
    assert lists(ab.trace(ab.jacobian(ab.square), ab.TensorSpec(("n",)))(x)) == [[2, 0], [0, 4]]


def test_the_gradient_of_a_maximum_norm_serves_an_empty_vector_too():
    slope = ab.trace(ab.grad(lambda x: ab.linalg.vector_norm(x, ord=ab.inf)), ab.TensorSpec(("n",)))
    assert [slope(ab.asarray(x)).tolist() for x in ([], [0.0], [1, -3.0])] == [[], [0], [0, -1]]


def test_stop_gradient_stops_both_modes(mode):
    def g(x):
        return x * ab.stop_gradient(x)

    x = ab.asarray([2.0, 3.0])
    assert lists(mode(lambda x: ab.jvp(ab.vmap(g), (x,), (x,))[1])(x)) == [4, 9]
    assert lists(mode(ab.vmap(ab.grad(ab.remat(g))))(x)) == [2, 3]


@ab.custom_vjp
def opaque_exp(x, scale):
    return ab.stop_gradient(ab.exp(x * scale))


def opaque_fwd(x, scale):
    y = opaque_exp(x, scale)
    return y, (y, x, scale)


opaque_exp.defvjp(opaque_fwd, lambda kept, g: (g * kept[0] * kept[2], g * kept[0] * kept[1]))

AROUND = {
    "jit": ab.jit,
    "remat": ab.remat,
    "vmap": lambda g: lambda x, s: ab.mean(ab.vmap(g, (0, None))(ab.stack([x, x]), s)),
    "cond": lambda g: lambda x, s: ab.cond(x > 0, g, ab.add, x, s),
    "scan": lambda g: lambda x, s: ab.scan(lambda c, a: (g(a, s), None), x, x[None])[0],
    "trace": lambda g: ab.trace(g, *[ab.TensorSpec((), ab.float64)] * 2),
}


@pytest.mark.parametrize("order", list(itertools.product(AROUND, repeat=2)), ids="-".join)
def test_a_custom_rule_survives_every_transform_to_third_order(order):
    g = AROUND[order[0]](AROUND[order[1]](opaque_exp))
    x, s = ab.asarray(np.float64(0.5)), ab.asarray(np.float64(2))
    assert lists(ab.grad(g, (0, 1))(x, s)) == pytest.approx((2 * math.e, 0.5 * math.e))
    assert ab.grad(ab.grad(ab.grad(g)))(x, s).item() == pytest.approx(8 * math.e)


def test_beyond_the_rules_that_a_graph_holds_it_refuses():
    def fourth(g):
        return ab.grad(ab.grad(ab.grad(ab.grad(g))))

    assert ab.jit(fourth(opaque_exp))(ab.asarray(0.0), 2.0).item() == 16
    with pytest.raises(ab.errors.UnsupportedError, match="beyond order 3"):
        fourth(ab.jit(opaque_exp))(ab.asarray(0.0), 2.0)


def test_eager_rules_may_read_values_and_leave_the_library():
    @ab.custom_vjp
    def erf(x):
        return ab.asarray(math.erf(np.asarray(x)))

    erf.defvjp(lambda x: (erf(x), np.asarray(x)), lambda x, g: (float(g) if x > 0 else None,))
    assert lists(ab.value_and_grad(lambda x: 3 * erf(x))(9.0)) == (3, 3)
    assert ab.grad(erf)(-1.0).item() == 0


def test_the_function_runs_when_nothing_is_differentiated(mode):
    g = ab.custom_vjp(lambda x: x + 1)
    assert mode(g)(ab.ones(())).item() == 2
    with pytest.raises(ab.errors.Error, match="defvjp"):
        ab.grad(mode(g))(1.0)
    g.defvjp(lambda x: (x + 100, x), lambda x, g: (g if x > 0 else -g,))
    assert mode(g)(ab.ones(())).item() == 2
    assert lists(ab.value_and_grad(g)(-1.0)) == (99, -1)


def test_nondiff_arguments_keywords_and_outer_tensors_in_rules(mode):
    def clipped(x, limit):
        def identity(act, x, shift=0.0):
            return act(x) + shift

        g = ab.custom_vjp(identity, nondiff_argnums=(0,))
        g.defvjp(
            lambda act, x, shift: (g(act, x, shift), None),
            lambda act, _, g: (act(ab.clip(g, -limit, limit)), None),
        )
        return 10 * g(ab.negative, x=x)

    x, limits = ab.ones(2), ab.asarray([2.0, 20.0])
    assert lists(mode(ab.vmap(ab.grad(clipped)))(x, limits)) == [-2, -10]
    assert lists(ab.grad(lambda x: ab.sum(mode(ab.vmap(clipped))(x, limits)))(x)) == [-2, -10]


@pytest.mark.parametrize("inside", [lambda g: g, ab.jit])
def test_a_backward_rule_may_close_over_a_differentiated_tensor(inside, mode):
    def outer(w):
        g = ab.custom_vjp(lambda x: x)
        g.defvjp(lambda x: (x, None), lambda _, g: (g * w * w,))
        return g(w)

    first = ab.grad(inside(outer))
    assert [mode(f)(ab.asarray(3.0)).item() for f in (first, ab.grad(first))] == [9, 6]


def test_a_method_may_have_a_custom_rule():
    class Layer:
        slope = 7
        apply = ab.custom_vjp(lambda self, x: x, nondiff_argnums=(0,))
        apply.defvjp(lambda self, x: (x, None), lambda self, _, g: (g * self.slope,))

    assert ab.grad(Layer().apply)(1.0).item() == 7


@pytest.mark.parametrize("inside", [lambda g: g, ab.jit])
def test_what_a_custom_rule_cannot_give_is_refused(inside):
    def outer(w):
        g = ab.custom_vjp(lambda x: x * w)
        g.defvjp(lambda x: (g(x), None), lambda _, g: (g,))
        return g(w)

    with pytest.raises(ab.errors.UnsupportedError, match="Pass it as an argument"):
        ab.grad(inside(outer))(1.0)
    with pytest.raises(ab.errors.UnsupportedError, match="opaque_exp has a custom_vjp"):
        ab.jvp(inside(opaque_exp), (1.0, 1.0), (1.0, 1.0))


def test_remat_keeps_no_value_from_inside(device, monkeypatch):
    made = []
    execute = type(device).execute

    def spy(self, op, inputs, attrs):
        outputs = execute(self, op, inputs, attrs)
        if op.name == "sin":
            made.append(weakref.ref(outputs[0].native))
        return outputs

    def block(x):
        return ab.sin(ab.sin(x)) * 2

    monkeypatch.setattr(type(device), "execute", spy)
    for g, kept in [(block, 2), (ab.remat(block), 0)]:
        made.clear()
        _, pullback = ab.vjp(g, ab.zeros(3))
        gc.collect()
        assert (len(made), sum(ref() is not None for ref in made)) == (2, kept)
        assert lists(pullback(ab.ones(3))) == ([2, 2, 2],)


def test_the_aux_of_a_jit_function_needs_no_gradient():
    no_rules = ab.custom_vjp(lambda x: x * 3)
    f = ab.jit(lambda x: (x * x, no_rules(x)))
    for _ in range(2):
        assert lists(ab.grad(f, has_aux=True)(ab.asarray(2.0))) == (4, 6)
    with pytest.raises(ab.errors.UnsupportedError, match="no gradient"):
        ab.grad(lambda x: sum(f(x)))(ab.asarray(2.0))
