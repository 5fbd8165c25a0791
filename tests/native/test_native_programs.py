"""Seeded random programs give the same values as machine code as op by op, and stay in bounds.

They compute with small whole numbers, so the order of a sum makes no difference.
"""

import os
import random

import numpy as np
import pytest
from guard_pages import LAYOUTS, guarded

import abstract_api as ab

PROGRAMS = int(os.environ.get("NATIVE_PROGRAMS", 60))
SIZES = 1, 2, 3, 4, 5, 8, 16, 17, 33, 70
# Each gives an array of n by m from two, a and b. `i` indexes a row, and `js` holds n such.
STEPS = [
    *("a + b", "a - b", "a * b", "-a", "+a", "abs(a) // 3", "a ** 2", "ab.maximum(a, b)"),
    *("ab.where(a < b, a, b * 2)", "ab.ones_like(a)", "ab.zeros_like(a) + a", "a"),
    "ab.astype(ab.astype(ab.astype(a, ab.int8), ab.float32) * 2, a.dtype)",
    "ab.astype(ab.astype(ab.astype(a, ab.bfloat16).T, ab.float32), a.dtype).T",
    "a + ab.astype(ab.arange(n * m).reshape(n, m)[::-1], a.dtype)",
    "a + ab.asarray(np.arange(m), dtype=a.dtype)",
    *("a[::-1]", "a[:, ::-1] + b", "a.T.reshape(n, m)", "(a.reshape(m, n) + 1).T", "(a.T * b.T).T"),
    *("ab.broadcast_to(a[-1], a.shape)", "a * b[:, :1]", "a + b[0]", "a - b[-1, -1]"),
    *("ab.roll(a, 1, axis=0) + ab.roll(b, 2, axis=1)", "ab.roll(a + b, 3)", "ab.tril(a)"),
    "ab.concat([a[n // 2 :] + 1, (a * b)[: n // 2]])",
    "ab.stack([a + 1, b], axis=-1).reshape(n, 2 * m)[:, m:]",
    "ab.pad(a, [(1, 1), (2, 0)])[:n, :m]",
    *(f"a - total({x}, {axis})" for x in ("b", "a * b", "b.T.T + 1") for axis in (0, 1, None)),
    "ab.max(a, axis=0) + ab.min(a, axis=1, keepdims=True) + total(a, 1)",
    "total((a[:, None] - b[None])[..., :3], (0, 2))[0] + a",
    "a + ab.astype(ab.argmax(b, axis=0) + ab.argmin(a), a.dtype)",
    "ab.where(ab.any(a > b, axis=1, keepdims=True), a, b)",
    *(f"ab.cumulative_sum(a, axis={axis}, dtype=a.dtype)" for axis in (0, 1)),
    *("(a @ b.T) % 5 @ a", "a @ ((a.T @ b) % 5)", "a + (a @ b[0])[:, None]", "b + a[:, 0] @ b"),
    *("ab.sort(a, axis=0)", "ab.astype(ab.real(a * (1 + 1j)), a.dtype)"),
    *("a[js]", "a[js] + b[i]", "a.T[js % m][:1] .T + b", "a[js[:, None], ab.arange(m)[::-1]]"),
    *("a.at[0].set(b[-1])", "a.at[1:].set(a[:-1])", "a.at[...].set(b)", "a.at[::2].add(b[::2])"),
    *("a.at[:, 1:].add(a[:, :-1] * 2)", "a.at[-1, -1].add(b[0, 0])", "a.at[:0].set(1)"),
    "a.at[n // 2 :].set(a[n // 2 :] * b[n // 2 :])",
    *("a.at[i].set(b[0]) + a[i]", "a.at[js].set(b)", "a.at[js].add(b)", "a.at[js].max(a + 1)"),
    "a.at[js[:, None], ab.astype(abs(b), ab.int64) % m].add(b)",
    *("a.at[ab.broadcast_to(i, (n,))].add(b)", "a.at[ab.zeros_like(js)].set(b)"),
    *("a.at[js].add(b[js] * a)", "a.at[js[:2]].add(b[:2])", "a * a[js[:3], -1][-1] + b[js[:2]][0]"),
    "a.at[ab.tile(js, (300 // n + 1,))].add(b[0])",
    "ab.tile(a, (700, 1)).at[ab.tile(js, (300 // n + 1,))].add(b[0])[-n:]",
    "ab.astype(ab.argsort(a, axis=i0) + ab.searchsorted(ab.sort(b[0]), a, side='right'), a.dtype)",
    "ab.cond(b[0, 0] > 2, lambda: (a.at[i].add(1), b), lambda: (b.at[0].set(a[-1]), a))[i0]",
    "ab.scan(lambda c, j: (ab.cond(j > 0, lambda: c.at[j].add(1), lambda: c), c[i]), a, js)[i0]",
    "sum(ab.scan(lambda c, _: ((c[1][::-1] - c[2], c[0], c[1]), None), (a, b, -a), length=4)[0])",
    "ab.scan(lambda c, _: ((c[1], c[1]), c[0][0]), (a, b), length=2)[0][i0]",
    "ab.scan(lambda c, _: (c[::-1] + 1,) * 2, a, length=3)[1][i0]",
    "ab.while_loop(lambda c: ab.max(c[0] + 1) < 12, lambda c: (c[1][::-1] + 1, c[0]), (a, b))[i0]",
    "ab.scan(lambda c, _: (ab.scan(lambda d, _: ((d[1], d[0][::-1] + 1), None), c[::-1], length=3)"
    "[0][::-1], None), (a, b), length=3)[0][i0]",
    "ab.cond(a[0, 0] > 2, lambda a, b: a.at[0].set(2), lambda a, b: b, a, b)",
    "ab.cond(b[0, 0] > 2, lambda: (a + b, a), lambda: (b[::-1], a * 2))[i0]",
    "ab.scan(lambda c, row: (c.at[0].add(row) % 7, c[0]), a, b)[i0]",
    "ab.scan(lambda c, row: (c + row, c * row), a[0], b[::-1], reverse=True)[1]",
    "ab.scan(lambda c, j: (c.at[j].set(c[0] + 1), c[-1]), a, js)[i0]",
    "ab.scan(lambda c, _: ((c[1] + 1, c[0].at[0].set(0)), None), (a, b), length=3)[0][i0]",
    "ab.scan(lambda c, _: ((c[1], c[0]), None), (a, b), length=3)[0][i0]",
    "ab.scan(lambda c, _: ((c[0] + c[1], c[0]), None), (a, a), length=2)[0][i0]",
    "ab.scan(lambda c, _: ((c[0][::-1] + a * b,) * 2, None), (a, b), length=2)[0][i0]",
    "ab.scan(lambda c, _: (c + total(c, 0) % 3, None), a, length=i0 * 2)[0]",
    "ab.scan(lambda c, row: (row, ab.scan(lambda s, x: (s + x, s), c[0], row)[1]), a[0], b)[1]",
    "ab.while_loop(lambda s: s[0] < i % 3, lambda s: (s[0] + 1, s[1] + b[s[0] % n]), (0, a))[1]",
    "ab.while_loop(lambda c: ab.max(c) < 9,"
    " lambda c: ab.cond(c[0, 0] > 4, lambda: c + 2, lambda: c + 1), a)",
]


def total(x, axis):
    return ab.sum(x, axis=axis, keepdims=True, dtype=x.dtype)


def program(source):
    steps = source.sample(STEPS, 6) + source.sample(STEPS[:8], 2)
    lines = [
        (source.choice(steps), max(source.randrange(k + 3) for _ in "ab"), source.randrange(k + 3))
        for k in range(10)
    ]
    kept, coins = [-1, -2, *source.choices(range(13), k=2)], source.choices([0, 1], k=10)

    def f(x, y, z, js):
        values, (n, m) = [x, y, z], x.shape
        for (code, k, j), coin in zip(lines, coins, strict=True):
            names = {"a": values[k], "b": values[j], "i": js[0], "js": js, "i0": coin}
            value = eval(code, {"ab": ab, "np": np, "total": total, "n": n, "m": m, **names})
            grows = any(word in code for word in ("*", "@", "total", "cum", "scan", "add", "ar"))
            values.append(value % 11 if grows and (coin or "*" in code or "@" in code) else value)
            values[-1] = ab.clip(values[-1], -99, 99) if grows and coin else values[-1]
        return [*(values[k] for k in kept), values[kept[-1]][0], y[0]]

    return f, lines


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_machine_code_agrees_with_eager_execution(seed, strict):
    source, rng, at_end = random.Random(seed), np.random.default_rng(seed), strict(seed)
    shape, dtype = source.choices(SIZES, k=2), source.choice(["f8", "f8", "i4", "i8", "f4"])
    arrays = [
        *rng.integers(-3, 7, (3, *shape)).astype(dtype),
        rng.integers(-shape[0], shape[0], shape[0]),
    ]
    f, lines = program(source)

    def values(results):
        return [np.asarray(x).tolist() for x in results]

    wanted = values(f(*map(ab.asarray, arrays)))
    given = [guarded(x, at_end, source.choice([*LAYOUTS, *LAYOUTS[:1] * 3])) for x in arrays]
    assert values(ab.jit(f, executor="native")(*map(ab.asarray, given))) == wanted, lines
    assert values(given) == values(arrays)

    donating = ab.jit(f, donate_argnums=(0, 1), executor="native")
    for is_shared in False, True:
        x, y, z, js = (ab.asarray(x, copy=True) for x in arrays)
        view = y[:1] if is_shared else z[:1]
        before = view.tolist()
        assert values(donating(x, y, z, js)) == wanted, lines
        assert (view.tolist(), z.tolist()) == (before, arrays[2].tolist())


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_products_of_any_shape_layout_and_dtype(seed, strict):
    source, rng, at_end = random.Random(seed), np.random.default_rng(seed), strict(seed)
    m, n, k = (source.choice([*SIZES, 6, 7, 64, 129, 200, 300]) for _ in "mnk")
    k = source.choice([4096, 4500]) if seed % 10 == 9 else k
    left, right = source.choice([((), ()), ((), ()), ((3,), ()), ((), (2,)), ((2, 1), (3,))])
    dtype = source.choice([ab.float32, ab.float32, ab.float64])
    stored = source.choice([dtype, dtype, ab.bfloat16, ab.float16, ab.int8])
    a, b = rng.integers(-4, 5, (*left, m, k)), rng.integers(-4, 5, (*right, k, n))

    def given(x, dtype):
        layout = source.choice(
            ["contiguous", "contiguous", "reversed", "strided", "swapped", "swapped"]
        )
        x = x.astype(dtype.numpy)
        return guarded(x.mT, at_end).mT if layout == "swapped" else guarded(x, at_end, layout)

    f = ab.jit(lambda a, b: a @ ab.astype(b, dtype), executor="native")
    np.testing.assert_array_equal(f(given(a, dtype), given(b, stored)), a.astype(float) @ b)


@pytest.mark.parametrize("rows", [16, 32, 48, 64])
def test_a_few_rows_through_layers_of_large_weights(rows, strict):
    rng, at_end = np.random.default_rng(rows), strict(rows // 16)
    shapes = (2, rows // 2, 257), (300, 257), (259, 300)
    x, first, second = (rng.integers(-4, 5, shape).astype("float32") for shape in shapes)
    f = ab.jit(lambda x, first, second: (x @ first.T + 1) @ second.T, executor="native")
    found = f(*(guarded(array, at_end) for array in (x, first, second)))
    np.testing.assert_array_equal(found, (x @ first.T + 1) @ second.T)


@pytest.mark.parametrize("seed", range(PROGRAMS // 2))
def test_convolutions_of_any_geometry_and_layout(seed, strict):
    source, rng, at_end = random.Random(seed), np.random.default_rng(seed), strict(seed)
    rank, groups = source.choice([1, 2, 2, 3]), source.choice([1, 1, 2, 3])
    window, stride, dilation, padding = (
        [source.choice(choices) for _ in range(rank)]
        for choices in ([1, 2, 3, 5], [1, 1, 2, 3, 5], [1, 1, 2], [0, 0, 1, 2])
    )
    extra = [0, 1, 4, 15, 33, 70][: 8 - 2 * rank]
    sizes = [(n - 1) * d + 1 + source.choice(extra) for n, d in zip(window, dilation, strict=True)]
    inputs, outputs = source.choice([1, 2, 7, 30]), source.choice([1, 3, 6, 13])
    x = rng.integers(-4, 5, (source.choice([1, 1, 3]), groups * inputs, *sizes))
    w = rng.integers(-4, 5, (groups * outputs, inputs, *window))
    dtype = source.choice([ab.float32, ab.float32, ab.float64])
    stored = [source.choice([dtype, dtype, ab.bfloat16, ab.int8]) for _ in "xw"]

    padded = np.pad(x, [(0, 0), (0, 0), *zip(padding, padding, strict=True)])
    spans = [(n - 1) * d + 1 for n, d in zip(window, dilation, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(padded, spans, tuple(range(2, rank + 2)))
    windows = windows[(..., *(slice(None, None, step) for step in (*stride, *dilation)))]
    summed = [1, *range(-rank, 0)]
    parts = [
        np.tensordot(a, b, [summed, summed])
        for a, b in zip(np.split(windows, groups, 1), np.split(w, groups), strict=True)
    ]

    def convolve(x, w):
        geometry = {"stride": stride, "dilation": dilation, "padding": padding, "groups": groups}
        return ab.nn.conv(ab.astype(x, dtype), ab.astype(w, dtype), **geometry)

    given = [
        guarded(array.astype(kind.numpy), at_end, source.choice(["contiguous", *LAYOUTS]))
        for array, kind in zip((x, w), stored, strict=True)
    ]
    found = ab.jit(convolve, executor="native")(*given)
    np.testing.assert_array_equal(found, np.moveaxis(np.concatenate(parts, -1), -1, 1))
