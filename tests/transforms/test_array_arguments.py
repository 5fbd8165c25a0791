"""An assignment to an argument that is a NumPy array reaches that array, or is refused."""

import numpy as np
import pytest

import abstract_api as ab

pytestmark = pytest.mark.usefixtures("device")


def bump(x):
    before = x * 1
    x[0] += 1
    return ab.sum(before * x)


@pytest.mark.parametrize("outer", [lambda f: f, ab.jit, ab.disable_jit()])
def test_jit_assigns_to_the_callers_array_at_each_call(outer):
    f, array = outer(ab.jit(bump)), np.ones((2, 2), np.float32)
    assert [f(array[:, 0]).item() for _ in range(3)] == [3, 7, 13]
    assert array.tolist() == [[4, 1], [1, 1]]


def test_a_result_keeps_the_value_from_before_the_assignment():
    def f(state):
        before = state["x"] * 1
        state["x"] += 1
        return before

    array = np.ones(2, np.float32)
    assert (ab.jit(f)({"x": array}).tolist(), array.tolist()) == ([1, 1], [2, 2])


def with_rule(f):
    custom = ab.custom_vjp(f)
    custom.defvjp(lambda x: (f(x), None), lambda _, g: (ab.ones(2) * g,))
    return custom


REFUSING = {
    "read-only": lambda a: ab.jit(bump)(np.broadcast_to(a, 2)),
    "given twice": lambda a: ab.jit(lambda x, y: bump(x) + y)(a, a[:1]),
    "traced value": lambda a: ab.jit(lambda y: ab.jit(lambda x: x.__iadd__(y))(a))(ab.ones(2)),
    "grad": ab.grad(bump),
    "grad of jit": ab.grad(ab.jit(bump)),
    "jvp": lambda a: ab.jvp(bump, (a,), (ab.ones(2),)),
    "vmap": lambda a: ab.vmap(bump)(a[None]),
    "remat": ab.remat(bump),
    "cond": lambda a: ab.cond(ab.asarray(True), bump, ab.sum, a),
    "scan": lambda a: ab.scan(lambda c, _: (c, bump(c)), a, ab.ones(1)),
    "custom_vjp": with_rule(bump),
    "trace": lambda a: ab.trace(bump, ab.TensorSpec((2,)))(a),
}


@pytest.mark.parametrize("way", REFUSING)
def test_an_assignment_that_cannot_reach_the_array_is_refused(way):
    array = np.ones(2, np.float32)
    with pytest.raises(ab.errors.TracingError, match=r"x = x \+ 1"):
        REFUSING[way](array)
    assert array.tolist() == [1, 1]
