"""Seeded random programs give the same bits compiled as op by op, and spoil no input."""

import random

import numpy as np
import pytest

import abstract_api as ab

# Each is rounded correctly or not at all, so no kernel has any freedom.
STEPS = [
    "a + b",
    "a - b",
    "a * b",
    "a / b",
    "a * 1",
    "a + 0.0",
    "a - 0.0",
    "-0.0 + a",
    "a * 0",
    "-a",
    "+a",
    "ab.square(a) * 0.25",
    "ab.floor(a) - a",
    "ab.where(a < b, a, b)",
    "ab.where(ab.isnan(a), 1, a)",
    "ab.astype(ab.astype(a, ab.float64) / 3, ab.float32)",
    "ab.astype(ab.astype(a, ab.int8) + 1, ab.float32)",
    "ab.real(a * (1 + 0j))",
    "ab.ones_like(a)",
    "ab.zeros_like(a) + a",
    "ab.eye(6) * 3 + 1",
    "ab.broadcast_to(a[1], a.shape)",
    "a * b[:, :1]",
    "a + b[2]",
    "a - b[3, 3]",
    "a.T",
    "a[::-1]",
    "a[:]",
    "ab.stop_gradient(a)",
    "(a.reshape(4, 9) * 2).reshape(6, 6)",
    "(a.reshape(2, 3, 6) * b[:2, None] + b[0]).reshape(6, 6)",
    "a.at[2].set(b[1])",
    "a.at[1:].set(a[:-1])",
    "a.at[...].set(a)",
    "a.at[0, 0].add(b[5, 5])",
    "a.at[[4, 1]].add(b[:2])",
    "a.at[:, [0, 3]].set(b[:, 1:3])",
    "ab.concat([a[3:], b[:3]])",
    "ab.cond(a[0, 0] > 0, lambda a, b: a.at[1].set(2), lambda a, b: b, a, b)",
    "ab.scan(lambda c, row: (c.at[0].add(row) * 2, c[0]), a, b)[0]",
    "ab.scan(lambda c, i: (c.at[i].set(i), c[1]), a, ab.arange(6))[1]",
    "ab.scan(lambda c, _: ((c[1] + 1, c[0].at[2].set(0)), None), (a, b), length=3)[0][0]",
    "ab.clip(a, 0, 1)",
    "a.T * b.T + 1",
    "ab.grad(lambda x: ab.sum(x[0] * a[0] + x[2] * b[1] + x[:, 1] * a[3] + x[2] * a[4]))(a)",
    "ab.zeros_like(a).at[1:4].set(a[0] * 0) + ab.zeros_like(a).at[3::-2].set(b[:2] * 0)",
    "ab.zeros_like(a).at[:2].set(a[0] * 0) + ab.zeros_like(a).at[None, 5].set(b[0] * 0) + a",
    "ab.remat(lambda a: a * a + 1)(a)",
    "b * (a[ab.argmax(b[0])] + 1)",
    "ab.stack([a, b])[ab.count_nonzero(a > b) % 2]",
    "a.at[ab.argmin(b[1])].add(a[ab.argmax(b[0])] * 2)",
    "ab.scan(lambda c, i: (c + a[i] * 2, None), b, ab.arange(6))[0]",
]


def program(seed):
    source = random.Random(seed)
    # A few kinds of step in each program make repeats, and long chains.
    steps = source.sample(STEPS, 6) + source.sample(STEPS[:15], 3)
    lines = [
        (source.choice(steps), max(source.randrange(i + 3) for _ in "ab"), source.randrange(i + 3))
        for i in range(16)
    ]
    kept = [-1, -2, *source.choices(range(19), k=2)]

    def f(*values):
        values = list(values)
        for code, i, j in lines:
            values.append(eval(code, {"ab": ab, "a": values[i], "b": values[j]}))
        return [values[i] for i in kept]

    return f


def bits(values):
    arrays = map(np.asarray, values)
    return [np.where(np.isnan(x), np.nan, x).view(np.uint32).tolist() for x in arrays]


@pytest.mark.parametrize("seed", range(100))
def test_optimised_programs_agree_with_eager_ones(device, seed, monkeypatch):
    # These make small arrays count as large ones.
    monkeypatch.setattr("abstract_api._compiler.memory.reuse._WORTH_CHECKING", 0)
    monkeypatch.setattr("abstract_api._compiler.kernels.folding._LARGEST", (8, 1 << 20)[seed % 2])
    monkeypatch.setattr("abstract_api._compiler.passes.slice_gradients._FEWEST_BYTES", 0)
    if seed % 5 == 0:
        monkeypatch.setattr("abstract_api._compiler.emit.python._STEPS_PER_FUNCTION", 3)
    rng = np.random.default_rng(seed)
    arrays = rng.normal(size=(3, 6, 6)).astype(np.float32)
    arrays.flat[rng.choice(arrays.size, 12)] = [0, -0.0, -0.0, np.inf, -np.inf, np.nan] * 2

    def fresh():
        return [ab.asarray(array.copy()) * 1 for array in arrays]

    f, given = program(seed), fresh()
    wanted = bits(f(*given))
    plain, donating = ab.jit(f), ab.jit(f, donate_argnums=(0, 1))
    first = plain(*given)
    a, b, c = fresh()
    view = b[1:]
    later = [donating(a, b, c), donating(*fresh()), plain(*map(ab.negative, given))]
    assert bits(first) == bits(later[0]) == bits(later[1]) == wanted
    assert bits([*given, view, c]) == bits([*arrays, arrays[1, 1:], arrays[2]])
