from typing import NamedTuple

import numpy as np
import pytest
from optional_packages import torch

import abstract_api as ab

pytestmark = pytest.mark.usefixtures("device")


def d(f, x):
    return ab.grad(lambda x: ab.sum(f(x)))(ab.asarray(x, dtype=ab.float32))


@pytest.mark.parametrize(
    ("f", "x", "expected"),
    [
        (ab.max, [7, 7, 1], [0.5, 0.5, 0]),
        (lambda x: ab.maximum(x, 0), [-1, 0, 1], [0, 0.5, 1]),
        (ab.abs, [0], [0]),
        (ab.std, [1, 1], [0, 0]),
        (ab.prod, [0, 2, 3], [6, 0, 0]),
        (lambda x: x**0.0, [0], [0]),
        (lambda x: d(lambda y: y ** ab.asarray([1.0, 2, 3]), x), 0, 2),
        (lambda x: x[[0, 0, 2]], [1, 2, 3], [2, 0, 1]),
        (lambda x: ab.where([[True, True], [True, False]], x, 0), [1, 2], [2, 1]),
        (lambda x: x * d(lambda y: x + y, 1), 1, 1),
        (lambda x: x * ab.asarray([2], dtype=ab.float64), [1], [2]),
        (lambda x: x * ab.stop_gradient(x), [3], [3]),
        (lambda x: ab.ones(2), [3], [0]),
        (lambda x: ab.astype(ab.astype(x, ab.int32), ab.float32), [3], [0]),
        (ab.logsumexp, [1e4, 1e4], [0.5, 0.5]),
    ],
)
def test_gradients_at_the_edges(f, x, expected, mode):
    gradient = mode(lambda x: d(f, x))(ab.asarray(x, dtype=ab.float32))
    assert (gradient.tolist(), gradient.dtype) == (expected, ab.float32)


def test_a_recurrent_network_matches_torchs_autograd(mode):
    random = np.random.default_rng(0)
    shapes = {"embedding": (7, 3), "w": (7, 16), "b": (16,), "out": (4, 7)}
    params = {name: random.normal(size=shape) for name, shape in shapes.items()}
    tokens = random.integers(7, size=(2, 6))

    def loss(params, tokens, xp):
        h = c = xp.zeros((2, 4), dtype=xp.float64)
        total = 0
        for t in range(5):
            z = (
                xp.concat([params["embedding"][tokens[:, t]], h], axis=1) @ params["w"]
                + params["b"]
            )
            gates = 1 / (1 + xp.exp(-z[:, :12]))
            c = gates[:, :4] * c + gates[:, 4:8] * xp.tanh(z[:, 12:])
            h = gates[:, 8:] * xp.tanh(c)
            logits = h @ params["out"]
            total += xp.mean(xp.logsumexp(logits, axis=1) - logits[xp.arange(2), tokens[:, t + 1]])
        return total

    theirs = {name: torch.tensor(value, requires_grad=True) for name, value in params.items()}
    expected = loss(theirs, torch.tensor(tokens), torch)
    expected.backward()
    value, ours = mode(ab.value_and_grad(loss))(params, ab.asarray(tokens), ab)
    assert value.item() == pytest.approx(expected.item(), rel=1e-13)
    for name in params:
        np.testing.assert_allclose(ours[name], theirs[name].grad, rtol=1e-10, atol=1e-14)


class Pair(NamedTuple):
    a: object
    b: object


def test_gradients_have_the_structure_of_their_arguments(mode):
    def f(scale, tree, y, *, shift):
        return tree["pair"].a * y * scale + shift, {"y": y * 2, "note": "kept"}

    tree = {"pair": Pair(ab.asarray(2.0), None), "unused": [ab.ones(2, dtype=ab.float16)]}
    (value, aux), (dy, dtree) = mode(ab.value_and_grad(f, (-1, 1), has_aux=True))(
        10, tree, 3.0, shift=1
    )
    assert (value.item(), aux["y"].item(), aux["note"], dy.item()) == (61, 6, "kept", 20)
    assert ab.tree.map(ab.Tensor.tolist, dtree) == {"pair": Pair(30, None), "unused": [[0, 0]]}
    assert dtree["unused"][0].dtype is ab.float16


@pytest.mark.parametrize("order", ["ggg", "jggg", "gjgg", "ggjg", "gggj", "jgjgjgj"])
def test_grad_and_jit_nest_in_any_order(order):
    def f(x):
        return ab.sin(x) * x

    for letter in reversed(order):
        f = {"g": ab.grad, "j": ab.jit}[letter](f)
    for x in (0.5, 2.0):
        assert f(ab.asarray(x)).item() == pytest.approx(-3 * np.sin(x) - x * np.cos(x), rel=1e-5)


def test_a_jitted_closure_over_the_variable_is_differentiated():
    state = {}
    scaled = ab.jit(lambda x: x * state["w"] ** 2)

    def f(w):
        state["w"] = w
        return scaled(ab.asarray(5.0))

    assert [ab.grad(f)(w).item() for w in (1.0, 2.0)] == [10, 20]


def test_python_control_flow_works_eagerly():
    assert [ab.grad(lambda x: x * x if x > 0 else -x)(x).item() for x in (3.0, -3.0)] == [6, -1]


def test_the_gradient_flows_back_across_devices():
    def f(x):
        assert ab.ones(1).device is x.device is ab.context("numpy")
        return ab.sum(x.to_device("torch:cpu") ** 3 * 2.0)

    gradient = ab.grad(f)(ab.asarray([2.0], device="numpy"))
    assert (gradient.tolist(), gradient.device.name) == ([24], "numpy")


def test_assignments_are_differentiated_and_written_back(mode):
    total = ab.zeros(())

    def f(x):
        nonlocal total
        x[0] = x[1] * 3
        total += ab.sum(x)
        return total * 1

    x = ab.asarray([1.0, 2.0])
    assert mode(ab.grad(f))(x).tolist() == [0, 4]
    assert (x.tolist(), (total + 0).item()) == ([6, 2], 8)


@pytest.mark.parametrize(
    ("call", "error", "phrase"),
    [
        (lambda: ab.grad(ab.sum)(ab.arange(2)), ab.errors.DTypeError, "int64"),
        (lambda: ab.grad(ab.sum)(object()), ab.errors.DTypeError, "tree.register"),
        (lambda: ab.grad(ab.exp)(ab.ones(2)), ab.errors.ShapeError, "scalar"),
        (lambda: ab.grad(ab.argmax)(ab.ones(2)), ab.errors.DTypeError, "real float"),
        (lambda: ab.grad(lambda x: (x, x))(1.0), ab.errors.DTypeError, "has_aux"),
        (lambda: ab.grad(ab.Tensor.item)(1.0), ab.errors.DTypeError, "float"),
        (lambda: ab.grad(ab.exp, has_aux=True)(1.0), ab.errors.ArgumentError, "pair"),
        (lambda: ab.grad(ab.exp, 1)(1.0), ab.errors.ArgumentError, "argnums"),
        (lambda: ab.grad(ab.add, (0, -2))(1.0, 1.0), ab.errors.ArgumentError, "twice"),
        (lambda: ab.grad(np.exp)(1.0), ab.errors.TracingError, "stop_gradient"),
    ],
)
def test_misuse_is_refused_and_leaves_no_transform_active(call, error, phrase):
    with pytest.raises(error, match=phrase):
        call()
    assert ab.rtti.isa((ab.ones(1) + 1).handle, ab.ImmediateTensorHandle)


@pytest.mark.parametrize("transform", [ab.grad, ab.jit])
def test_a_tensor_that_escaped_cannot_be_used(transform):
    leaked = []
    transform(lambda x: leaked.append(x * 2) or x)(ab.asarray(1.0))
    x, one = leaked[0], ab.asarray(1.0)
    uses = [
        x.item,
        lambda: x + 1,
        lambda: one + x,
        lambda: ab.grad(lambda y: x * y)(one),
        lambda: ab.jit(lambda y: x * y)(one),
    ]
    for use in uses:
        with pytest.raises(ab.errors.TracingError, match="closed"):
            use()


def test_check_grads_catches_a_wrong_derivative_of_each_order():
    x = ab.asarray([0.5, 1.0])
    ab.check_grads(lambda x, n: ab.sin(x) * n, (x, 3), order=3)
    with pytest.raises(AssertionError, match="order 1"):
        ab.check_grads(lambda x: x * ab.stop_gradient(x), (x,))

    def tangent_line(x):
        at = ab.stop_gradient(x)
        return at * at + 2 * at * (x - at)

    with pytest.raises(AssertionError, match="order 2"):
        ab.check_grads(tangent_line, (x,))


def test_a_numpy_operand_may_be_reused(mode):
    scale, index = np.zeros(3, np.float32), np.zeros(1, int)

    def f(w):
        total = 0
        for k in range(3):
            scale[:], index[:] = k + 1, k
            total = total + ab.sum(w * scale) + ab.sum(w[index])
        return total

    assert mode(ab.grad(f))(ab.ones(3)).tolist() == [7, 7, 7]


def test_an_assignment_shows_through_every_name_of_an_argument():
    def f(a, b):
        a += 1
        b *= 2
        return ab.sum(a + b)

    x = ab.ones(1)
    value, gradient = ab.value_and_grad(f)(x, x)
    assert (value.item(), gradient.item(), x.item()) == (8, 4, 4)
    with pytest.raises(ab.errors.ArgumentError, match="twice"):
        ab.grad(f, (0, 1))(x, x)


def test_a_gradient_needs_the_rank():
    with pytest.raises(ab.errors.TracingError, match="rank"):
        ab.trace(ab.grad(ab.sum), ab.TensorSpec(None))


def test_a_bound_of_arange_does_not_lose_its_gradient_silently():
    with pytest.raises(ab.errors.TracingError, match="stop_gradient"):
        ab.grad(lambda x: ab.sum(ab.arange(x, 5.0)))(1.0)


def test_check_grads_adapts_to_small_inputs_and_small_results():
    ab.check_grads(ab.log, (ab.asarray([1e-4, 1.0]),))
    with pytest.raises(AssertionError, match="order 1"):
        ab.check_grads(lambda x: 1e-12 * x * ab.stop_gradient(x), (ab.ones(2),))


@pytest.mark.parametrize("f", [ab.logsumexp, ab.linalg.vector_norm])
def test_a_traced_gradient_takes_an_empty_input(f):
    assert ab.trace(ab.grad(f), ab.TensorSpec((None,)))(ab.zeros(0)).tolist() == []


def test_the_gradient_of_singular_vectors_does_not_depend_on_the_scale():
    x = ab.asarray([[2.0, 1], [0, 1]])
    plain, tiny = (ab.grad(lambda x, s=s: ab.linalg.svd(x * s).U[0, 1])(x) for s in (1, 1e-25))
    np.testing.assert_allclose(tiny, plain, atol=1e-6)


def test_an_array_of_argnums_gives_a_gradient_for_each():
    assert [g.item() for g in ab.grad(lambda a, b: a * b, np.arange(2))(2.0, 3.0)] == [3, 2]
