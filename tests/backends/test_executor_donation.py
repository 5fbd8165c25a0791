"""Executors write into donated arguments, and into nothing that anyone else can see."""

import copy

import numpy as np
import pytest
import torch
from addresses import address
from model_steps import STEPS
from test_cuda_graphs import cuda, gpu  # noqa: F401 - fixtures

import abstract_api as ab


@pytest.fixture(
    params=[
        "cuda_graph",
        "traced",
        pytest.param("torch.compile", marks=pytest.mark.compiler),
    ]
)
def jit(request, monkeypatch):
    """`ab.jit` with an executor. "traced" runs what Inductor would be given, and is quick."""
    if request.param == "traced":
        monkeypatch.setattr("torch._inductor.compile", lambda graph, *_: graph)
    is_replayed = request.param == "cuda_graph"
    with request.getfixturevalue("gpu") if is_replayed else ab.context("torch:cpu"):
        executor = "cuda_graph" if is_replayed else "torch.compile"
        yield lambda f, donated=0: ab.jit(f, donate_argnums=donated, executor=executor)


def test_a_cache_stays_where_it_is(jit):
    def step(cache, key):
        cache = cache.append(key, -key)
        return cache, ab.nn.attention(key, cache.keys, cache.values, mask=cache.mask(1))

    step, cache = jit(step), ab.nn.KeyValueCache.empty(2, 3, 64, 8)
    places = set()
    for i in range(5):
        cache, y = step(cache, ab.full((2, 3, 1, 8), float(i)))
        places.add((address(cache.keys), address(cache.values)))
    assert cache.values[1, 2, :6, 0].tolist() == [0, -1, -2, -3, -4, 0]
    assert (len(places), round(y[0, 0, 0, 0].item(), 3)) == (1, -4)


def test_a_step_makes_no_copy_of_a_cache(jit):
    step, cache = jit(lambda c, i: c.at[i].set(1).at[i + 1].add(2)), ab.zeros((1000, 64)) + 0
    cache = step(cache, ab.asarray(0))
    with torch.profiler.profile(profile_memory=True, acc_events=True) as seen:
        cache = step(cache, ab.asarray(5))
    assert max(e.cpu_memory_usage for e in seen.events()) < 10_000
    assert cache[:8, 0].tolist() == [1, 2, 0, 0, 0, 1, 2, 0]


PROGRAMS = {
    "elementwise": lambda a, b, i: (a - b, a * b),
    "swapped": lambda a, b, i: (b, a),
    "crossed": lambda a, b, i: (b + 1, a.T + 2),
    "passed on": lambda a, b, i: (a, b + a),
    "a view": lambda a, b, i: (a.T, a + b),
    "twice": lambda a, b, i: (c := a.at[i].set(7), c),
    "read after": lambda a, b, i: (a.at[i].set(7), a[i] + a * b),
    "viewed after": lambda a, b, i: ((view := a.T) * 1 + b, a.at[i].set(7) + view)[::-1],
    "from itself": lambda a, b, i: (a.at[1:].set(a[:-1]), b.at[i].add(b[i + 1])),
    "written, then scaled": lambda a, b, i: (a.at[i].set(7) * 2, b.at[0].set(a[i])),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_results_are_those_of_eager_calls(jit, name):
    f, data = PROGRAMS[name], np.arange(18, dtype=np.float32).reshape(2, 3, 3)
    step, expected = jit(f, (0, 1)), [ab.asarray(x, device="numpy") for x in data]
    found = [ab.asarray(x) + 0 for x in data]
    for i in (0, 1, 0):
        found, expected = step(*found, ab.asarray(i)), f(*expected, i)
        assert [x.tolist() for x in found] == [x.tolist() for x in expected]


def test_a_key_may_be_donated(jit):
    step = jit(lambda key: ab.random.split(key)[0])
    found, expected = ab.random.key(0), ab.random.key(0, device="numpy")
    for _ in range(2):
        found, expected = step(found), ab.random.split(expected)[0]
    assert found.tolist() == expected.tolist()


def test_what_is_shared_or_not_donated_is_left_alone(jit):
    step = jit(lambda a, b: (a.at[0].set(5), b.at[0].set(6)))
    b = ab.zeros(4) + 0
    for _ in range(12):
        seen = copy.copy(a := ab.zeros(4) + 0)
        assert [y[0].item() for y in step(a, b)] == [5, 6]
        assert seen.tolist() == b.tolist() == [0] * 4


def test_texts_that_take_turns_keep_their_own_caches(jit):
    step = jit(lambda cache, i, v: cache.at[i].set(v))
    caches = [ab.zeros(12) + 0 for _ in range(6)]
    for i in range(12):
        caches = [step(c, ab.asarray(i), ab.asarray(n + 0.0)) for n, c in enumerate(caches)]
    assert [c.tolist() for c in caches] == [[n] * 12 for n in range(6)]


def test_a_bad_label_costs_nothing(jit, request):
    def step(state, i, label):
        cache, count = state
        cache = cache.at[i].set(7).at[:1].set(8)
        return (cache, count + 1), cache[label]

    step, state = jit(step), (ab.zeros(4) + 0, ab.zeros(2) + 0)
    with pytest.raises(IndexError):
        step(state, ab.asarray(1), ab.asarray(9))[1].item()
    if "cuda_graph" not in request.node.name:  # A GPU clamps the label, and raises only later.
        assert [x.tolist() for x in state] == [[0] * 4, [0] * 2]


@pytest.mark.parametrize("make", STEPS)
def test_donating_steps_agree_with_numpy(jit, make):
    def last_loss(wrap):
        step, state, batch = make()
        step = wrap(step)
        for _ in range(3):
            state, loss = step(state, *batch)
        return np.asarray(loss)

    with ab.context("numpy"):
        expected = last_loss(lambda step: step)
    np.testing.assert_allclose(last_loss(jit), expected, rtol=1e-4, atol=1e-5)
