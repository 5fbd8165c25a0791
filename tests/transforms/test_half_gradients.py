"""Derivatives of 16-bit floats are computed and added up in float32, and rounded once."""

import numpy as np
import pytest
from optional_packages import torch

import abstract_api as ab
from abstract_api import nn

pytestmark = pytest.mark.usefixtures("device")

# In either dtype, adding 1 to 4096 changes nothing.
LARGE, USES = 4096, 32


def repeated(step, w):
    """The sum of what `step` gives, which hands `w` on, and at last of `w` times LARGE."""
    total = 0.0
    for _ in range(USES):
        w, y = step(w)
        total = total + y
    return total + LARGE * wide(w)


def wide(w):
    return ab.sum(ab.astype(w, ab.float32))


def used(w):
    return w[...], wide(w)


@ab.custom_vjp
def doubled(w):
    return 2 * w


doubled.defvjp(lambda w: (2 * w, None), lambda _, g: (2 * g,))
compiled = ab.jit(used)


def in_while_loop(w):
    def body(state):
        return state[0] + 1, state[1] * 1, state[2] + wide(state[1])

    _, w, total = ab.while_loop(lambda state: state[0] < USES, body, (0, w, 0.0))
    return total + LARGE * wide(w)


def as_carry(w):
    w, ys = ab.scan(lambda w, _: used(w), w, length=USES)
    return ab.sum(ys) + LARGE * wide(w)


def by_lane(w):
    scales = ab.asarray([LARGE + 0.0, 1, -LARGE, USES - 1], dtype=w.dtype)
    return wide(ab.vmap(lambda scale: w * scale)(scales)) + LARGE * wide(w)


PROGRAMS = {
    "directly": lambda w: repeated(lambda w: (w, wide(w)), w),
    "handed on": lambda w: repeated(lambda w: used(ab.reshape(w * 1, w.shape) + 0), w),
    "product": lambda w: repeated(lambda w: (w, wide(w @ ab.ones_like(w))), w),
    "slices": lambda w: repeated(lambda w: (w, wide(w[0]) + wide(w[1:])), w),
    "gathers": lambda w: repeated(lambda w: (w, wide(w[ab.asarray([1, 0])])), w),
    "call": lambda w: repeated(compiled, w),
    "cond": lambda w: repeated(lambda w: ab.cond(w[0] > 0, used, used, w), w),
    "custom_vjp": lambda w: repeated(lambda w: (w, wide(doubled(w)) / 2), w),
    "scan": as_carry,
    "while_loop": in_while_loop,
    "vmap": by_lane,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_small_cotangents_add_up_beside_a_large_one(name, device):
    w = ab.ones(2, dtype=ab.bfloat16 if device.name == "numpy" else ab.float16)
    f = PROGRAMS[name]
    gradient = ab.grad(f)(w)
    assert (gradient.dtype, gradient.tolist()) == (w.dtype, [LARGE + USES] * 2)
    if name in ("directly", "scan", "vmap"):
        for way in ab.jit(ab.grad(f)), ab.grad(ab.jit(f)), lambda w: ab.vmap(ab.grad(f))(w[None]):
            assert ab.reshape(way(w), 2).tolist() == [LARGE + USES] * 2


def test_a_custom_rule_gets_a_cotangent_of_its_own_dtype(mode):
    seen = []
    f = ab.custom_vjp(lambda w: w)
    f.defvjp(lambda w: (w, None), lambda _, g: (seen.append(g.dtype) or g,))
    ab.grad(mode(lambda w: wide(f(w))))(ab.ones(2, dtype=ab.bfloat16))
    assert set(seen) == {ab.bfloat16}


def test_a_float16_cotangent_does_not_underflow_between_elementwise_ops(mode):
    gradient = mode(ab.grad(lambda x: ab.mean(x * 2.0**14 * 2.0**-14) * 2.0**-10))
    assert gradient(ab.ones(16, dtype=ab.float16)).tolist() == [2.0**-14] * 16


FUNCTIONS = {
    **{
        name: (getattr(ab, name), getattr(torch, name)) for name in ["exp", "sqrt", "asinh", "erfc"]
    },
    **{
        name: (getattr(nn, name), getattr(torch.nn.functional, name))
        for name in ["silu", "gelu", "elu", "softplus"]
    },
    "prod": (ab.prod, torch.prod),
    "asin": (lambda x: ab.asin(x / 8), lambda x: torch.asin(x / 8)),
    "pow": (lambda x: abs(x) ** 2.5, lambda x: abs(x) ** 2.5),
    "std": (ab.std, lambda x: torch.std(x, correction=0)),
    "logsumexp": (ab.logsumexp, lambda x: torch.logsumexp(x, 0)),
    "cumulative_prod": (lambda x: ab.cumulative_prod(x)[-1], lambda x: torch.cumprod(x, 0)[-1]),
    "norm": (ab.linalg.vector_norm, torch.linalg.vector_norm),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_slope_is_the_rounded_one_of_float64(name):
    ours, theirs = FUNCTIONS[name]
    for dtype in ab.bfloat16, ab.float16:
        x = ab.asarray([-7.9, -2.3, 0.3, 1.01, 2.7, 7.7], dtype=dtype)
        exact = torch.tensor(x.tolist(), dtype=torch.float64, requires_grad=True)
        (expected,) = torch.autograd.grad(theirs(exact).sum(), exact)
        found, limits = ab.grad(lambda x: ab.sum(ours(x)))(x).tolist(), ab.finfo(dtype)
        smallest = limits.smallest_normal * limits.eps
        np.testing.assert_allclose(found, expected, rtol=0.51 * limits.eps, atol=smallest)


def test_the_slope_of_a_complex_tanh_keeps_its_tail():
    z = np.array([12 + 1j, -12 + 2j, 1.5j, 0], np.complex64)
    found = ab.jvp(ab.tanh, (ab.asarray(z),), (ab.ones(4, dtype=ab.complex64),))[1]
    np.testing.assert_allclose(found, np.cosh(z.astype(complex)) ** -2, rtol=1e-5)


def test_a_float16_cotangent_does_not_underflow_on_its_way_to_a_weight(mode):
    def loss(w, x):
        return wide(nn.relu(x @ ab.astype(w, ab.float16))) * 2.0**-30

    gradient = mode(ab.grad(loss))(ab.ones((2, 1)), ab.ones((4, 2), dtype=ab.float16))
    assert gradient.tolist() == [[2.0**-28]] * 2
