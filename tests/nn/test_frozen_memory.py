"""Training a small part of a model spends no memory on the frozen rest."""

import tracemalloc

import numpy as np
import pytest

import abstract_api as ab
from abstract_api import nn

WIDTH = 256
WEIGHT_BYTES = 4 * WIDTH * WIDTH


def frozen_but_the_first(layers):
    square = nn.Linear(1, 1, bias=False, key=ab.random.key(0))
    rest = [square.replace(weight=ab.eye(WIDTH)) for _ in range(layers)]
    return nn.Sequential(square.replace(weight=ab.ones((WIDTH, 1))), *map(nn.freeze, rest))


def loss(model, x):
    return ab.sum(model(x))


def held_bytes(x):
    """The span of the memory that a tensor's elements lie in."""
    low, high = np.lib.array_utils.byte_bounds(np.asarray(x))
    return high - low


def test_frozen_gradients_are_zeros_that_stay_small_through_a_step(device, mode):
    model, x, optimizer = frozen_but_the_first(2), ab.ones((1, 1)), ab.optim.adamw(0.1)

    def averaged(gradient):
        return ab.tree.map(lambda a, b: (a + b) / 2, gradient(model, x), gradient(model, 3 * x))

    for grads in averaged(mode(ab.grad(loss))), mode(lambda: averaged(ab.grad(loss)))():
        assert np.array_equal(grads[0].weight, np.full((WIDTH, 1), 2))
        grads = mode(lambda grads: ab.optim.clip_by_global_norm(grads, 1.0))(grads)
        assert np.array_equal(grads[1].weight, np.zeros((WIDTH, WIDTH)))
        assert held_bytes(grads[1].weight) == 4
    stepped, _ = mode(optimizer.update)(grads, optimizer.init(model), model)
    assert np.shares_memory(stepped[1].weight, model[1].weight)


def test_averaging_over_ranks_leaves_frozen_gradients_small():
    devices = ab.parallel(["numpy", "torch:cpu"])
    model, x = ab.to_device((frozen_but_the_first(1), ab.ones((1, 1))), devices)
    grads = ab.distributed.average_gradients(ab.grad(loss)(model, x))
    assert list(map(held_bytes, devices.unpack(grads[1].weight))) == [4, 4]


def test_a_frozen_gradient_can_be_written_to_like_any_tensor(device, mode):
    model, x, gradient = frozen_but_the_first(2), ab.ones((1, 1)), mode(ab.grad(loss))
    grads = gradient(model, x)
    grads[1].weight[0, 0] = 5
    totals = [ab.sum(g.weight).item() for g in (grads[1], grads[2], gradient(model, x)[1])]
    assert totals == [5, 0, 0]


@pytest.mark.parametrize("inside", [lambda f: f, ab.jit])
def test_nothing_is_kept_for_the_gradients_of_frozen_weights(inside):
    with ab.context("numpy"):
        model, x, f = frozen_but_the_first(8), ab.ones((WIDTH, 1)), inside(loss)
        ab.grad(f)(model, x)
        tracemalloc.start()
        try:
            grads = ab.grad(f)(model, x)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    # Each layer's input and each weight is of this size, and only one or two are in use at a time.
    assert peak < 4 * WEIGHT_BYTES
    assert np.array_equal(grads[0].weight, np.full((WIDTH, 1), WIDTH))
