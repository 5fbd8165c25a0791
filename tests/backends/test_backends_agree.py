"""Seeded random programs give one result on numpy, on torch and traced."""

import random

import numpy as np
import pytest

import abstract_api as ab

ANY_DTYPE = [
    "a + b",
    "a - b",
    "a * b",
    "-a",
    "abs(a)",
    "ab.maximum(a, b)",
    "ab.where(a < b, a, b)",
    "a.T",
    "a[::-1]",
    "a - a[:, :1]",
    "a.at[[0, 2, 0]].add(b[:3])",
    "a.at[1:, -1].set(b[0, 1:])",
    "a.at[a > b].set(1)",
    "ab.roll(a, 3)",
    "ab.tril(a)",
    "ab.sort(a, axis=0)",
    "ab.cumulative_sum(a, axis=1, dtype=a.dtype)",
    "a * ab.max(b, axis=0)",
    "a @ b",
    "ab.einsum('ij,kj->ik', a, b)",
    "ab.clip(a, 1, 50)",
    "ab.concat([a, b])[1::2]",
    "ab.pad(a, 1, 'reflect')[:-2, 2:]",
    "a ** 2",
]
EXACT = [
    "a // b",
    "a % b",
    "a ^ b",
    "a >> (b & 7)",
    "a << b",
    "a ** (b & 3)",
    "ab.astype(ab.astype(a, ab.float32) * 1.5, a.dtype)",
]
SMOOTH = [
    "ab.tanh(a)",
    "ab.exp(-a * a)",
    "a / (1 + b * b)",
    "ab.logaddexp(a, b)",
    "a - ab.logsumexp(b, axis=1)",
    "a * ab.std(b)",
    "ab.fft.irfft(ab.fft.rfft(a) * ab.fft.rfft(b))",
    "ab.linalg.solve(a @ a.T + ab.eye(4), b)",
]


def program(seed, steps):
    source = random.Random(seed)
    lines = [(source.choice(steps), source.randrange(i + 2), i + 1) for i in range(8)]

    def f(*values):
        values = list(values)
        for code, i, j in lines:
            result = eval(code, {"ab": ab, "a": values[j], "b": values[i]})
            values.append(ab.sin(result) if result.dtype is ab.float64 else result)
        return values[-1]

    return f


def every_way(f, arrays):
    named = ab.trace(f, *(ab.TensorSpec(("n", "n"), x.dtype) for x in arrays))
    for backend in ("numpy", "torch"):
        with ab.context(backend):
            for way in (f, ab.jit(f), named):
                yield np.asarray(way(*map(ab.asarray, arrays)))


@pytest.mark.parametrize("seed", range(48))
def test_integer_programs_agree_exactly(seed):
    dtype = f"{'u' * (seed % 2)}int{8 << (seed // 2 % 4)}"
    limits = np.iinfo(dtype)
    arrays = np.random.default_rng(seed).integers(limits.min, limits.max, (2, 4, 4), dtype, True)
    first, *others = every_way(program(seed, ANY_DTYPE + EXACT), arrays)
    for other in others:
        np.testing.assert_array_equal(other, first, strict=True)


@pytest.mark.parametrize("seed", range(32))
def test_float_programs_and_their_gradients_agree(seed):
    arrays = np.random.default_rng(seed).normal(size=(2, 4, 4))
    f = program(seed, ANY_DTYPE + SMOOTH * 2)
    for function in (f, ab.grad(lambda a, b: ab.sum(f(a, b) * b), 1)):
        first, *others = every_way(function, arrays)
        for other in others:
            np.testing.assert_allclose(other, first, rtol=1e-9, atol=1e-11, strict=True)
