"""The Python work of eager gradients and of modules, and what shortcuts must get right."""

import sys

import autograd
import autograd.numpy as anp
import numpy as np
import pytest

import abstract_api as ab
from abstract_api import nn


def python_calls(f, *args):
    """How many Python functions run in a call that has been made before."""
    f(*args)
    events = []
    before = sys.getprofile()
    sys.setprofile(lambda frame, event, _: events.append(event))
    try:
        f(*args)
    finally:
        sys.setprofile(before)
    return events.count("call")


def test_an_eager_gradient_makes_under_half_the_calls_of_autograd():
    def loss(xp, layers, x):
        for w, b in layers:
            x = xp.tanh(x @ w + b)
        return xp.sum(x * x)

    source = np.random.default_rng(0)
    layers = [(source.normal(size=(4, 4)), source.normal(size=4)) for _ in range(6)]
    theirs = anp, layers, source.normal(size=(2, 4))
    ours = ab, *ab.tree.map(ab.asarray, theirs[1:])
    our_grad, their_grad = ab.grad(loss, 1), autograd.grad(loss, 1)
    assert python_calls(our_grad, *ours) < 0.5 * python_calls(their_grad, *theirs)
    found, expected = ab.tree.leaves(our_grad(*ours)), ab.tree.leaves(their_grad(*theirs))
    for g, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(g, wanted, rtol=1e-12)


def test_an_op_that_was_recorded_before_is_still_put_down_to_its_own_line():
    escaped = []

    def f(x):
        y = ab.sqrt(x)
        escaped.append(y)
        return ab.sum(y * 0.0)

    place = f"test_python_overhead.py:{f.__code__.co_firstlineno + 1}"
    for _ in range(2):
        with ab.debug_nans(), pytest.raises(ab.errors.Error, match=f"{place}, in the gradient of"):
            ab.grad(f)(ab.zeros(7))
        with pytest.raises(ab.errors.TracingError, match=f"{place} was used after"):
            ab.sqrt(escaped[-1])


def test_attributes_that_are_cached_keep_the_sign_of_zero():
    filled = [ab.full(2, value) for value in (0.0, -0.0, 0.0)]
    assert [np.signbit(x).all() for x in filled] == [False, True, False]


def linear_layers(count):
    return nn.Sequential(*(nn.Linear(2, 2, key=ab.random.key(0)) for _ in range(count)))


def test_a_module_is_rebuilt_with_one_call_for_each_submodule():
    def calls(count):
        leaves, structure = ab.tree.flatten(linear_layers(count))
        return python_calls(structure.unflatten, leaves)

    assert calls(12) - calls(2) == 10


def test_flattening_and_comparing_equal_modules_does_not_grow_with_their_size():
    def calls(count):
        known = {ab.tree.structure(linear_layers(count)): None}
        return python_calls(lambda model: known[ab.tree.structure(model)], linear_layers(count))

    assert calls(12) == calls(2)
