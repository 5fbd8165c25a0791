import collections
import itertools
import operator
import random

import numpy as np
import pytest

import abstract_api as ab
from abstract_api._core.dims import bounds, larger, smaller, substitute

n, m = ab.Dim("n"), ab.Dim("m")


def test_arithmetic_simplifies():
    assert (n + 1) * (n - 1) == n * n - 1
    assert n + 3 - n == 3
    assert (6 * n * m + 3 * m) // (3 * m) == 2 * n + 1
    assert (4 * n + 3) % 2 == 1
    assert (2 * n + 1) // 2 == n
    assert repr(2 * n * m - n + 1) == "2*m*n - n + 1"


def test_comparisons_that_hold_for_every_size_are_decided():
    assert n >= 0
    assert n + 1 > 0
    assert n != n + 1
    assert n % 3 < 3
    assert n + m >= n
    assert n not in (None, "n", -1)


@pytest.mark.parametrize(
    "use",
    [
        int,
        float,
        bool,
        range,
        lambda d: d == 3,
        lambda d: d > 0,
        lambda d: d != m,
        lambda d: d / 2,
        lambda d: d * 0.5,
    ],
)
def test_what_depends_on_the_call_raises_and_names_the_line(use):
    with pytest.raises(ab.errors.TracingError, match=r"test_dims\.py:\d+"):
        use(n)


def test_random_expressions_agree_with_integer_arithmetic():
    source = random.Random(0)
    ops = [
        (f, f) for f in (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod)
    ]
    ops += [(larger, max), (smaller, min)]

    def expression(depth):
        if depth == 0:
            leaf = source.choice([n, m, n, m, -3, -1, 1, 2, 4])
            return leaf, lambda a, b: a if leaf is n else b if leaf is m else leaf
        (x, f), (y, g) = expression(depth - 1), expression(source.randrange(depth))
        symbolic, plain = source.choice(ops)
        return symbolic(x, y), lambda a, b: plain(f(a, b), g(a, b))

    checked = 0
    for _ in range(400):
        try:
            size, evaluate = expression(3)
        except (ZeroDivisionError, ab.errors.ShapeError):
            continue
        low, high = bounds(size)
        for a, b in itertools.product([0, 1, 7], [0, 2, 5]):
            try:
                expected = evaluate(a, b)
            except ZeroDivisionError:
                continue
            assert substitute(size, {n: a, m: b}) == expected
            assert low <= expected <= high
            checked += 1
    assert checked > 2000


def test_the_length_of_any_slice_is_right_for_any_size():
    limits = [None, -4, -1, 0, 2, n - 2, 3 - n, n // 2]
    graph = ab.context("graph")
    x = ab.Tensor(graph.add_parameter(ab.TensorSpec(("n",), ab.float32)))
    for key in itertools.starmap(slice, itertools.product(limits, limits, [None, 2, -1, -3])):
        (length,) = x[key].shape
        for size in range(6):
            assert substitute(length, {n: size}) == len(range(size)[substitute(key, {n: size})])


def test_one_trace_serves_every_size(device):
    def f(x):
        rows = x.shape[0]
        flat = ab.reshape(ab.concat([x, x[::-1]]), (-1,))
        return ab.sum(flat[1:] * ab.arange(flat.shape[0] - 1)) / rows + ab.mean(x[-1])

    function = ab.trace(ab.value_and_grad(f), ab.TensorSpec(("batch", 2), ab.float32))
    for rows in (1, 2, 5):
        x = np.arange(2.0 * rows, dtype=np.float32).reshape(rows, 2)
        flat = np.concatenate([x, x[::-1]]).ravel()
        value, gradient = function(x)
        assert value.item() == pytest.approx(
            flat[1:] @ np.arange(flat.size - 1) / rows + x[-1].mean()
        )
        np.testing.assert_allclose(gradient, ab.grad(f)(x), rtol=1e-6)
    with pytest.raises(ab.errors.IndexingError):
        function(np.zeros((0, 2), np.float32))


def test_each_none_is_a_fresh_symbol():
    graph, spec = ab.context("graph"), ab.TensorSpec((None, None), ab.float32)
    assert len({*graph.add_parameter(spec).shape, *graph.add_parameter(spec).shape}) == 4


def test_a_dimension_that_is_returned_gets_its_size():
    assert ab.trace(lambda x: 2 * x.shape[0], ab.TensorSpec((None,)))(ab.ones(4)) == 8


def test_a_dimension_cannot_be_used_outside_its_graph():
    with pytest.raises(ab.errors.TracingError, match="dimension n"):
        ab.zeros((n, 2))
    with pytest.raises(ab.errors.TracingError, match="dimension n"):
        ab.trace(lambda x: x * n, ab.TensorSpec(("m",)))


def test_an_assumption_survives_differentiation_of_a_call():
    inner = ab.trace(lambda a, b: ab.sum(a), ab.TensorSpec(("n",)), ab.TensorSpec(("n",)))
    outer = ab.trace(ab.grad(inner), ab.TensorSpec((None,)), ab.TensorSpec((None,)))
    assert outer(ab.ones(2), ab.ones(2)).tolist() == [1, 1]
    with pytest.raises(ab.errors.ShapeError, match="2 and 3"):
        outer(ab.ones(2), ab.ones(3))


@pytest.mark.parametrize("shape", [(-1,), (1.5,), (True,), 3, "n", (1,) * 33, (2**40, 2**40)])
def test_a_malformed_spec_is_refused(shape):
    with pytest.raises(ab.errors.ShapeError):
        ab.TensorSpec(shape, ab.float32)


def test_a_sliding_window_stays_cheap_to_trace():
    def f(x):
        for _ in range(60):
            x = ab.concat([x, x[-1:] + 1])[-4:]
        return x

    function = ab.trace(f, ab.TensorSpec(("n",), ab.int64))
    assert len(repr(function)) < 2000
    assert function(ab.arange(2)).tolist() == [58, 59, 60, 61]


def test_a_slice_of_one_element_broadcasts():
    def f(x):
        return ab.sum((x - x[:, :1]) * x[-1:])

    function = ab.trace(ab.value_and_grad(f), ab.TensorSpec(("b", "t")))
    value, gradient = function([[1, 2, 4], [1, 1, 2]])
    assert (value.item(), gradient.tolist()) == (9, [[-3, 1, 2], [-3, 2, 6]])


def test_a_name_means_one_size_only_within_its_own_trace():
    spec = ab.TensorSpec(("n",))
    with pytest.raises(ab.errors.TracingError, match="dimension n"):
        ab.trace(lambda a: ab.trace(lambda b: b * a.shape[0], spec), spec)
    outer = ab.trace(lambda a: ab.trace(lambda b: b * b.shape[0], spec)(a[1:]), spec)
    assert outer([1, 1, 1]).tolist() == [2, 2]


@pytest.mark.parametrize(
    "look_up",
    [
        lambda size: size in {3, 4},
        lambda size: {3: True}.get(size),
        lambda size: (size + 1,) in {(4,)},
        lambda size: len({size, 3}) == 1,
        lambda size: collections.UserDict({3: True}).get(size),
    ],
)
def test_a_traced_function_cannot_look_a_size_up_by_its_hash(look_up):
    spec = ab.TensorSpec(("n",))

    def f(x):
        return x * bool(look_up(x.shape[0]))

    for call in ab.jit(f, specs=[spec]), ab.jit(ab.remat(f), [spec]), lambda _: ab.trace(f, spec):
        with pytest.raises(ab.errors.TracingError, match="a set, a dict"):
            call(ab.ones(3))
