"""cond, while_loop and scan. The expected values come from Python's own control flow in torch."""

import itertools
from operator import methodcaller

import numpy as np
import pytest
from optional_packages import torch

import abstract_api as ab

pytestmark = pytest.mark.usefixtures("device")


def f64(value):
    return ab.asarray(value, dtype=ab.float64)


class InPython:
    """What the programs below need, spelled with `if` and `for`."""

    sin, sum, tanh = map(methodcaller, ["sin", "sum", "tanh"])

    @staticmethod
    def remat(f):
        return f

    @staticmethod
    def cond(pred, true_fun, false_fun, *operands):
        return (true_fun if pred else false_fun)(*operands)

    @staticmethod
    def while_loop(cond_fun, body_fun, value):
        while cond_fun(value):
            value = body_fun(value)
        return value

    @staticmethod
    def scan(f, carry, xs, reverse=False):
        ys = [None] * len(xs)
        for i in sorted(range(len(xs)), reverse=reverse):
            carry, ys[i] = f(carry, xs[i])
        return carry, torch.stack(ys)


def branches(m, x, w):
    return m.cond(m.sum(x) > 0, lambda y: m.sin(y * w), lambda y: y * y + w[0], x)


def recurrence(m, x, w):
    carry, ys = m.scan(lambda c, a: (m.tanh(c * w + a), m.sum(c) * a), x, x, reverse=True)
    return carry * ys


def late_dependence(m, x, w):
    # It takes two steps for `x` to reach the last carry.
    def step(c, a):
        return (c[0] * a, m.sin(c[0]), c[1] * c[2] + 1), m.sum(c[2])

    carry, ys = m.scan(step, (x, w, w), w)
    return carry[2] + ys


def nested(m, x, w):
    def outer(c, a):
        def inner(d, b):
            return m.cond(a * b > 0, lambda: m.sin(d) * b, lambda: d + w * a), a * b

        d, products = m.scan(inner, c, x)
        return m.remat(lambda d: m.tanh(d) + x)(d), m.sum(products)

    carry, ys = m.scan(outer, w, x * w)
    return carry + ys


def growth(m, x, w):
    def body(c):
        return c[0] + 1, m.cond(c[0] % 2 == 0, lambda: c[1] * 1.5 + w * w, lambda: c[1] + x * x)

    return m.while_loop(lambda c: m.sum(c[1]) < 9, body, (0, x * x))[1]


def loop_in_scan(m, x, w):
    return m.scan(lambda c, a: (m.sin(growth(m, c * a, w)), a), x, w)[0]


XS = np.array([[0.3, -1.2, 0.5], [1.1, 0.4, -0.2], [-2.5, 2.0, 0.9], [0.1, 0.2, 0.3]])
W = np.array([0.7, -0.4, 1.3])
FIXED = [branches, recurrence, late_dependence, nested]
LOOPING = [growth, loop_in_scan]


def reference(program, x):
    """The value, and the Jacobians by `x` and by `w`."""
    inputs = torch.tensor(x), torch.tensor(W)
    jacobians = torch.autograd.functional.jacobian(lambda *a: program(InPython, *a), inputs)
    return [t.numpy() for t in (program(InPython, *inputs), *jacobians)]


def close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-10, atol=1e-12, strict=True)


def symbolic(f):
    return lambda *xs: ab.trace(f, *(ab.TensorSpec(("b", "n")[-x.ndim :], x.dtype) for x in xs))(
        *xs
    )


def undone(f):
    return ab.disable_jit()(f)


WAYS = {"eager": lambda f: f, "jit": ab.jit, "symbolic": symbolic, "disabled": undone}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("program", FIXED + LOOPING)
def test_values_and_forward_derivatives_by_lane_and_batched(program, way):
    def both(x, w):
        return ab.jvp(lambda x, w: program(ab, x, w), (x, w), (w, ab.ones_like(w)))

    expected = [(y, dx @ W + dw.sum(1)) for y, dx, dw in (reference(program, x) for x in XS)]
    for i in (0, 1):
        close(WAYS[way](both)(f64(XS[i]), f64(W)), np.array(expected[i]))
    close(WAYS[way](ab.vmap(both, (0, None)))(f64(XS), f64(W)), np.stack(expected, 1))


@pytest.mark.parametrize(
    ("program", "way"),
    [*itertools.product(FIXED, WAYS), *itertools.product(LOOPING, ["eager", "disabled"])],
)
def test_gradients_inside_and_outside_vmap(program, way):
    def total(x, w):
        return ab.sum(program(ab, x, w))

    by_x, by_w = (np.stack([reference(program, x)[i].sum(0) for x in XS]) for i in (1, 2))
    close(WAYS[way](ab.grad(total, (0, 1)))(f64(XS[0]), f64(W)), np.stack([by_x[0], by_w[0]]))
    outside = ab.grad(lambda xs, w: ab.sum(ab.vmap(total, (0, None))(xs, w)), (0, 1))
    found = WAYS[way](outside)(f64(XS), f64(W))
    close(found[0], by_x)
    close(found[1], by_w.sum(0))
    inside = ab.vmap(ab.grad(total, (0, 1)), (0, None))
    close(WAYS[way](inside)(f64(XS), f64(W)), np.stack([by_x, by_w]))


@pytest.mark.parametrize("program", FIXED + LOOPING)
def test_second_derivatives_through_a_compiled_function(program):
    expected = torch.autograd.functional.hessian(
        lambda x: program(InPython, x, torch.tensor(W)).sum(), torch.tensor(XS[1])
    )
    f = ab.jit(lambda x: ab.sum(program(ab, x, f64(W))))
    close(ab.hessian(f)(f64(XS[1])), expected.numpy())
    close(ab.jvp(ab.grad(f), (f64(XS[1]),), (f64(W),))[1], expected.numpy() @ W)


def test_a_gradient_passes_through_a_traced_while_loop_or_around_it():
    def halve(x):
        return ab.while_loop(lambda c: c[0] > 1, lambda c: (c[0] / 2, c[1] + 1), (x, 0))

    assert ab.jit(ab.grad(lambda x: halve(x)[0]))(f64(5)).item() == 1 / 8
    assert ab.jit(ab.grad(lambda x: x * halve(x)[1]))(f64(5)).item() == 3


@pytest.mark.parametrize("transform", [lambda f: f, ab.vmap, ab.jacobian])
def test_a_graph_does_not_grow_with_the_number_of_steps(transform):
    def f(xs):
        return ab.scan(lambda c, x: (ab.cond(c > 0, ab.sin, ab.cos, c + x.sum()), None), 1.0, xs)[0]

    short, long = (ab.trace(transform(f), ab.TensorSpec((n, n))) for n in (2, 500))
    assert len(short.operations) == len(long.operations)
    assert {"scan", "cond"} <= long.op_types


def test_a_size_that_no_operand_shows_reaches_a_subgraph():
    def f(x):
        n = x.shape[0]
        ramp = ab.cond(ab.asarray(n) > 2, lambda: ab.arange(n), lambda: ab.full(n, n))
        count, doubled = ab.scan(lambda c, _: (c + n, ab.ones(2 * n)), 0, length=n + 1)
        return ramp, count, ab.sum(doubled)

    traced = ab.trace(f, ab.TensorSpec((None,)))
    for n, ramp in [(0, []), (2, [2, 2]), (3, [0, 1, 2])]:
        found = [y.tolist() for y in traced(ab.ones(n))]
        assert found == [ramp, n * (n + 1), 2 * n * (n + 1)]


def test_a_branch_that_is_not_taken_need_not_fit_the_shapes():
    def third(x):
        return ab.cond(ab.asarray(x.shape[0]) > 2, lambda: x[2], lambda: -1.0)

    traced = ab.trace(third, ab.TensorSpec(("n",)))
    assert [traced(ab.arange(n, dtype=ab.float32)).item() for n in (1, 4)] == [-1, 2]


@pytest.mark.parametrize("way", ["eager", "jit", "disabled"])
def test_trees_empty_loops_and_python_numbers(way):
    @WAYS[way]
    def f(xs):
        def step(c, x):
            return {"n": c["n"] + 1, "total": c["total"] + x["a"]}, (c["total"], None)

        return ab.scan(step, {"total": 0, "n": 0}, {"a": xs, "b": None})

    for values, before in [([], []), ([0.1, 0.2], [0, 0.1])]:
        carry, (ys, nothing) = f(f64(values))
        assert (carry["total"].item(), carry["n"].item()) == (sum(values), len(values))
        assert (ys.tolist(), ys.dtype, nothing) == (before, ab.float64, None)
    assert WAYS[way](ab.while_loop)(lambda i: i < 0, lambda i: i + 1, 7).item() == 7
    assert WAYS[way](ab.cond)(2, lambda: 1, lambda: 0).item() == 1


@pytest.mark.parametrize("name", ["numpy", "torch:cpu"])
def test_with_no_tensor_operand_a_captured_one_decides_the_device(name):
    w = ab.ones((), device=name)
    results = [
        ab.cond(False, lambda: 0.0, lambda: w),
        ab.while_loop(lambda c: c < w, lambda c: c + 1, 0.0),
        ab.scan(lambda c, _: (c + w, None), 0.0, length=1)[0],
    ]
    assert [(y.item(), y.device) for y in results] == [(1, w.device)] * 3


def test_a_lane_that_is_elsewhere_never_raises(mode):
    table = ab.asarray([10, 20, 30])
    lookup = ab.vmap(lambda i: ab.cond(i < 3, lambda: table[i], lambda: -1))
    for indices, expected in [([5, 1, 9], [-1, 20, -1]), ([7, 8], [-1, -1]), ([], [])]:
        assert mode(lookup)(ab.asarray(indices, dtype=ab.int64)).tolist() == expected
    assert mode(ab.vmap(lookup))(ab.asarray([[9, 9], [9, 0]])).tolist() == [[-1, -1], [-1, 10]]
    with pytest.raises(ab.errors.IndexingError):
        mode(lookup)(ab.asarray([5, -4]))

    def rest(i):
        return ab.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] + table[c[0]]), (i, 0))[
            1
        ]

    assert mode(ab.vmap(rest))(ab.asarray([99, 2, 0])).tolist() == [0, 30, 60]


def test_a_lane_that_is_elsewhere_never_loops_for_ever(mode):
    def halvings(x):
        return ab.while_loop(lambda c: c[0] != 1, lambda c: (c[0] // 2, c[1] + 1), (x, 0))[1]

    f = ab.vmap(lambda x: ab.cond(x > 0, halvings, lambda x: x, x))
    assert mode(f)(ab.asarray([0, 8, -3])).tolist() == [0, 3, -3]


def test_a_lane_that_is_elsewhere_leaks_no_nan(mode):
    def f(x, w):
        return ab.cond(x > 0, lambda: w * ab.sqrt(x), lambda: w * ab.log(1 - x))

    xs, w = f64([4, -1, 0, 1]), f64(2)
    by_x, by_w = mode(ab.grad(lambda xs, w: ab.sum(ab.vmap(f, (0, None))(xs, w)), (0, 1)))(xs, w)
    close(by_x, np.array([0.5, -1, -2, 1]))
    close(by_w, np.array(3 + np.log(2)))
    close(mode(ab.vmap(ab.grad(f), (0, None)))(xs, w), np.array([0.5, -1, -2, 1]))

    def roots(x):
        return ab.while_loop(lambda y: y > 2, lambda y: ab.sqrt(y) - 2, x)

    xs, expected = f64([-1, 36, 0]), np.array([1, 1 / 48, 1])
    close(ab.grad(lambda xs: ab.sum(ab.vmap(roots)(xs)))(xs), expected)
    close(ab.vmap(ab.grad(roots))(xs), expected)
    close(mode(lambda xs: ab.jvp(ab.vmap(roots), (xs,), (ab.ones_like(xs),))[1])(xs), expected)


def test_a_lane_that_is_elsewhere_gets_nothing_from_a_custom_rule(mode):
    decayed = ab.custom_vjp(lambda w, a: w * a)
    decayed.defvjp(lambda w, a: (w * a, a), lambda a, g: (g / abs(g) * a + 0.5, None))
    f = ab.vmap(lambda w, a: ab.cond(a > 0, lambda: decayed(w, a), lambda: a), (None, 0))
    assert mode(ab.grad(lambda w: ab.sum(f(w, f64([-1, 2, -3])))))(f64(1)).item() == 2.5


@pytest.mark.parametrize("way", ["eager", "jit", "disabled"])
def test_a_dtype_spreads_from_number_to_number_in_the_carry(way):
    def f(xs):
        return ab.scan(lambda c, x: ((c[0] + x, c[0] + c[1]), None), (0.1, 0.1), xs)[0]

    assert [y.item() for y in WAYS[way](f)(f64([1, 2]))] == [0.1 + 1 + 2, 0.1 + 1 + 0.2]
    with pytest.raises(ab.errors.DTypeError, match="carries"):
        WAYS[way](ab.scan)(
            lambda c, _: (c.astype("int8" if c.dtype is ab.int64 else "int64"), c), 5, None, 9
        )


def test_the_16_bit_gradients_of_the_steps_are_added_in_float32():
    def f(w):
        return ab.sum(ab.scan(lambda c, _: (c, w), 0, length=2100)[1])

    gradient = ab.grad(f)(ab.ones((), dtype=ab.float16))
    assert (gradient.item(), gradient.dtype) == (2100, ab.float16)


HOLDERS = {
    "jit": lambda f, x: ab.jit(f)(x),
    "remat": lambda f, x: ab.remat(f)(x),
    "cond": lambda f, x: ab.cond(x >= 0, f, f, x),
    "scan": lambda f, x: ab.scan(lambda c, _: (f(c[0]), None), (x, x), length=1)[0],
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_an_unused_result_with_an_infinite_slope_makes_no_nan(holder, mode):
    def first(x):
        return HOLDERS[holder](lambda y: (2 * y, ab.sqrt(y)), x)[0]

    def unrelated(x):
        return x + ab.sqrt(HOLDERS[holder](lambda y: (y * 0, ab.zeros_like(y)), x)[1] * 0)

    assert mode(ab.grad(first))(f64(0)).item() == 2
    if holder != "scan":  # There the second carry starts as x.
        assert mode(lambda x: ab.jvp(unrelated, (x,), (1,))[1])(f64(0)).item() == 1


@pytest.mark.parametrize(
    ("other", "error", "shown"),
    [
        (lambda x: x[:1], ab.errors.ShapeError, r"float32\[2\].*float32\[1\]"),
        (lambda x: x > 0, ab.errors.DTypeError, r"float32\[2\].*bool\[2\]"),
        (lambda x: {"x": x}, ab.errors.ArgumentError, r"float32\[2\].*\{'x': float32\[2\]\}"),
    ],
)
def test_a_disagreement_shows_both_sides(other, error, shown, mode):
    for f in [
        lambda x: ab.cond(True, lambda x: x, other, x),
        lambda x: ab.while_loop(lambda x: False, other, x),
        lambda x: ab.scan(lambda c, _: (other(c), None), x, length=2),
    ]:
        with pytest.raises(error, match=shown):
            mode(f)(ab.ones(2))


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda x: ab.cond(x > 0, ab.sin, ab.cos, x), ab.errors.ShapeError, "ab.any"),
        (lambda x: ab.cond(None, ab.sin, ab.cos, x), ab.errors.DTypeError, "scalar"),
        (lambda x: ab.cond(True, x, x), ab.errors.ArgumentError, "expected a function"),
        (lambda x: ab.cond(True, lambda: "a", lambda: "b"), ab.errors.ArgumentError, "'a'"),
        (lambda x: ab.while_loop(lambda x: x > 0, ab.sin, x), ab.errors.ShapeError, "cond_fun"),
        (lambda x: ab.scan(lambda c, x: c, 0, x), ab.errors.ArgumentError, "pair"),
        (lambda x: ab.scan(divmod, 0), ab.errors.ArgumentError, "length"),
        (lambda x: ab.scan(divmod, 0, x, length=3), ab.errors.ShapeError, r"\[2\].*3"),
        (lambda x: ab.scan(divmod, 0, x[0]), ab.errors.ShapeError, "first axis"),
    ],
)
def test_bad_input_names_its_cause(call, error, cause):
    with pytest.raises(error, match=cause):
        call(ab.ones(2))


def test_control_flow_works_in_a_graph_built_by_hand():
    with ab.context("graph") as graph:
        x = ab.Tensor(graph.add_parameter(ab.TensorSpec((None,), ab.int64)))
        total = ab.scan(lambda c, a: (c + a * x.shape[0], None), 0, x)[0]
    assert graph.finalize([total.handle])(ab.arange(4)).item() == 24
