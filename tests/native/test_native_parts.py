"""Graphs that are compiled in parts, and arrays that machine code must not copy or overwrite."""

import tracemalloc

import numpy as np
import pytest
from addresses import address

import abstract_api as ab
import abstract_native
from abstract_api import monitoring

SHAPE = 300, 500


def state():
    return ab.ones(SHAPE) + 0


def test_the_runs_between_the_backends_kernels_are_compiled(device):
    def f(x, xp=ab):
        return xp.sum(xp.tanh(xp.fft.irfft(xp.fft.rfft(xp.exp(x) * 2) * 3)) * x, axis=0)

    x = np.random.default_rng(0).normal(size=SHAPE)
    report = abstract_native.explain(f, ab.asarray(x))
    assert "backend's kernels" in report.reason
    assert "exp, multiply" in report.plan
    assert "tanh, multiply, reduce by add" in report.plan
    jitted = ab.jit(f)
    np.testing.assert_allclose(jitted(ab.asarray(x)), f(x, np), atol=1e-11)
    before = [monitoring.read("ops", op=op) for op in ("exp", "rfft", "call")]
    jitted(ab.asarray(x))
    after = [monitoring.read("ops", op=op) for op in ("exp", "rfft", "call")]
    assert np.subtract(after, before).tolist() == [1, 1, 0]


def test_a_part_keeps_what_remat_computes_again():
    def loss(x):
        return ab.sum(ab.remat(lambda x: ab.sin(ab.exp(x)))(x) ** 2)

    def f(x):
        return ab.real(ab.fft.fft(ab.fft.fft(ab.grad(loss)(x))) * 2 + 1)

    report = abstract_native.explain(f, state())
    assert report.reason
    assert report.plan.count("exp") == 2


@pytest.mark.parametrize(
    "then",
    [
        lambda x, i: ab.sort(x[1])[i],
        lambda x, i: x[ab.argmax(x[:, 0]), i],
        lambda x, i: ab.cond(i > 0, lambda: x[0], lambda: x[1])[i],
        lambda x, i: ab.scan(lambda c, _: (c + 1, None), x[0], length=2)[0][i],
    ],
)
def test_a_donated_array_is_updated_in_place_before_a_step_that_may_fail(then, device):
    def step(x, i):
        x = x.at[3].set(ab.exp(x[2] * 0) * 5)
        return x, then(x, i) + ab.sum(x * 2)

    f, x = ab.jit(step, donate_argnums=0), state()
    before = address(x)
    with pytest.raises(IndexError):
        f(x, ab.asarray(10**6))
    assert (np.array(x) == 1).all()
    x, _ = f(x, ab.asarray(1))
    assert address(x) == before
    assert x[2:5, 0].tolist() == [1, 5, 1]


def test_donated_state_is_stepped_in_place_after_a_loop(device):
    def step(w, h):
        h = ab.scan(lambda h, _: (h + w[0], None), h, length=3)[0]
        return w * 2 - h

    w = state()
    before = address(w)
    w = ab.jit(step, donate_argnums=0)(w, ab.zeros(SHAPE[1]))
    assert address(w) == before
    assert (np.asarray(w) == -1).all()


@pytest.mark.parametrize("executor", [None, "native"])
def test_a_returned_slice_of_a_donated_array_has_its_old_values(executor, device):
    f = ab.jit(lambda x: (x.at[0].set(x[1] * 3), x[0]), donate_argnums=0, executor=executor)
    new, old = f(state())
    assert (new[0, 0].item(), old[0].item()) == (3, 1)


def test_explain_uses_up_nothing():
    x = state()
    assert abstract_native.explain(lambda x: x * 2 + 1, x, donate_argnums=0).reason is None
    assert (np.asarray(x) == 1).all()


@pytest.mark.parametrize(
    "turn",
    [
        lambda a, b, i: (ab.cond(i > 5, lambda: a.at[i].set(2), lambda: a), b),
        lambda a, b, i: (b, a.at[i].set(2)),
        lambda a, b, i: (a.at[i].set(a[i - 1] * 2), b.at[0, 0].set(a[i, 0])),
        lambda a, b, i: (a.at[ab.arange(300) * i % 7, ab.arange(300)].add(1), b),
        lambda a, b, i: (a.at[0, ab.searchsorted(b.reshape(-1), a[0, :2]) % 9].add(1), b),
    ],
)
def test_a_turn_that_changes_little_passes_over_no_whole_array(turn):
    def f(a, b):
        return ab.scan(lambda c, i: (turn(*c, i), None), (a, b), ab.arange(9))[0]

    a, b = ab.ones((600, 500)), ab.zeros((600, 500))
    body = abstract_native.explain(f, a, b).plan.partition("scan:")[2].splitlines()[1:]
    assert not [line for line in body if line[0] == " " and ("300000" in line or "600" in line)]
    for found, wanted in zip(ab.jit(f)(a, b), f(a, b), strict=True):
        np.testing.assert_array_equal(found, wanted)


def test_a_long_chain_allocates_only_its_result():
    def f(x, xp=ab):
        return (xp.tanh(x * 2 + 1) * x - xp.exp(-x)) * (x + 3)

    x, jitted = np.linspace(-2, 2, 2_000_003, dtype=np.float32), ab.jit(f)
    np.testing.assert_allclose(jitted(x), f(x.astype(float), np), atol=1e-5)
    tracemalloc.start()
    jitted(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.1 * x.nbytes
