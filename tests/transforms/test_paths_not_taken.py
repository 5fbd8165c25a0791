"""As in Python, an infinite slope does no harm on a path that a branch or a step did not take."""

import math

import pytest

import abstract_api as ab

pytestmark = pytest.mark.usefixtures("device")


def root_before_its_branch(x):
    root = 3 * ab.sqrt(x)
    return x + ab.cond(x > 0, lambda: root, lambda: 0.0)


def root_of_a_constant_branch(x):
    return x + ab.sqrt(ab.cond(x > 0, lambda: 9 * x, lambda: 0.0))


def root_outside_a_call(x):
    return x + ab.jit(lambda x, root: ab.cond(x > 0, lambda: root, lambda: 0.0))(x, 3 * ab.sqrt(x))


def root_inside_a_call(x):
    root = ab.jit(ab.sqrt)(x)
    return x + ab.cond(x > 0, lambda: 3 * root, lambda: 0.0)


def root_that_no_step_takes(x):
    root = ab.sqrt(x)
    return ab.scan(lambda c, _: (ab.cond(x > 0, lambda: c + root, lambda: c), None), x, length=3)[0]


def unused_last_carry(x):
    rows = ab.stack([x + 4, x])
    return ab.sum(ab.scan(lambda c, row: (ab.sqrt(row), c), x, rows)[1])


def overwritten_first_carry(x):
    return ab.scan(lambda c, row: (ab.sqrt(row), None), x, ab.stack([x * 0, x + 4]))[0]


def constant_first_carry(x):
    return ab.scan(lambda c, _: (ab.sqrt(c) + x + 4, None), 0.0, length=2)[0]


def constant_first_carry_of_a_while_loop(x):
    return ab.while_loop(lambda c: c < 5, lambda c: ab.sqrt(c) + x + 4, 0.0)


def reverse(f):
    return ab.grad(f)


def forward(f):
    return lambda x: ab.jvp(f, (x,), (ab.ones_like(x),))[1]


AT_FIVE = 1 + 3 / (2 * math.sqrt(5))
CASES = [
    (root_before_its_branch, reverse, [1, AT_FIVE]),
    (root_of_a_constant_branch, forward, [1, AT_FIVE]),
    (root_outside_a_call, reverse, [1, AT_FIVE]),
    (root_inside_a_call, reverse, [1, AT_FIVE]),
    (root_that_no_step_takes, reverse, [1, AT_FIVE]),
    (unused_last_carry, reverse, [1 + 1 / 4, 1 + 1 / 6]),
    (overwritten_first_carry, reverse, [1 / 4, 1 / 6]),
    (constant_first_carry, forward, [1 + 1 / 4, 1 + 1 / 6]),
    (constant_first_carry_of_a_while_loop, forward, [1 + 1 / 4, 1]),
]


@pytest.mark.parametrize(("f", "way", "slopes"), CASES, ids=[case[0].__name__ for case in CASES])
def test_a_path_that_is_not_taken_makes_no_nan(f, way, slopes):
    xs = ab.asarray([0.0, 5.0])
    for derivative in way(f), ab.jit(way(f)), way(ab.jit(f)):
        assert [derivative(x).item() for x in xs] == pytest.approx(slopes)
    assert ab.vmap(way(f))(xs).tolist() == pytest.approx(slopes)


def test_an_infinite_slope_on_the_path_that_is_taken_stays_infinite(mode):
    def f(x):
        root = ab.sqrt(x)
        return ab.cond(x >= 0, lambda: root, lambda: 0.0)

    assert mode(ab.grad(f))(ab.zeros(())).item() == math.inf
