"""The vectorised functions over their whole ranges, against mpmath; and small factorisations."""

import math

import mpmath
import numpy as np
import pytest

import abstract_api as ab

UNARY = "exp expm1 log log2 log10 log1p sin cos tan asin acos atan"
UNARY += " sinh cosh tanh asinh acosh atanh erf erfc"
SPELLINGS = {"log2": lambda x: mpmath.log(x, 2), "pow": mpmath.power}


def spread(rng, dtype, count=240):
    """Ordinary values, values near 1, and values of every size."""
    info, third = np.finfo(dtype), count // 3
    sizes = np.exp2(rng.uniform(info.minexp - 8, info.maxexp - 1, third))
    parts = (
        rng.normal(0, 3, third),
        1 + rng.normal(0, 0.05, third),
        sizes,
        rng.uniform(0, 110, third),
    )
    return (np.concatenate(parts) * rng.choice([1, 1, -1], 4 * third)).astype(dtype)


def worst_error(name, *inputs):
    found = np.asarray(ab.jit(getattr(ab, name), executor="native")(*inputs))
    exact, worst, dtype = SPELLINGS.get(name) or getattr(mpmath, name), 0, found.dtype.type
    with mpmath.workprec(120), np.errstate(all="ignore"):
        for y, *xs in zip(found.tolist(), *(x.tolist() for x in inputs), strict=True):
            if name in ("exp", "expm1", "sinh", "cosh", "erf", "erfc"):
                xs = [min(max(xs[0], -1000), 1000)]
            wanted = exact(*map(mpmath.mpf, xs))
            if isinstance(wanted, mpmath.mpc):
                assert math.isnan(y), xs
            elif np.isinf(rounded := dtype(float(wanted))):
                assert y == rounded, xs
            else:
                worst = max(worst, float(abs(y - wanted) / float(np.spacing(abs(rounded)))))
                assert not math.isnan(y), xs
    return worst


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", UNARY.split())
def test_a_function_is_within_the_suites_tolerance(name, dtype):
    assert worst_error(name, spread(np.random.default_rng(0), dtype)) <= (
        16 if name == "erfc" else 4
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("name", "ulps"), [("pow", 4), ("atan2", 4), ("hypot", 2)])
def test_a_function_of_two_arguments_is_too(name, ulps, dtype):
    rng = np.random.default_rng(0)
    x, y = (rng.permutation(spread(rng, dtype)) for _ in "xy")
    assert worst_error(name, x, np.clip(y, -999, 999) if name == "pow" else y) <= ulps


def test_a_power_of_ten_has_its_exponent_as_its_logarithm():
    assert ab.jit(ab.log10, executor="native")(10.0 ** np.arange(23)).tolist() == list(range(23))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_remainders_are_exact(dtype):
    rng = np.random.default_rng(0)
    x, y = (rng.permutation(spread(rng, dtype, 3000)) for _ in "xy")
    x[:500] = y[:500] / 4 * 3
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(ab.jit(ab.remainder, executor="native")(x, y), x % y)


def test_an_element_does_not_depend_on_its_neighbours_or_its_place():
    f = ab.jit(lambda x: (ab.sin(x), x**x, ab.erf(x)), executor="native")
    x = np.linspace(0.1, 3, 37)
    for alone, among in zip(f(x), f(np.insert(x, [0, 5, 5], [1e300, np.nan, -1])), strict=True):
        assert np.delete(among, [0, 6, 7]).tolist() == alone.tolist()


@pytest.mark.parametrize("order", [1, 2, 3, 7, 16, 32])
def test_small_factorisations(order, strict):
    strict(order)
    rng = np.random.default_rng(order)
    a, b = rng.normal(size=(4, order, order)), rng.normal(size=(order, 3))
    positive = a @ a.mT + np.eye(order)

    def f(a, b, positive, xp=ab.linalg):
        return xp.solve(a, b), xp.det(a), *xp.slogdet(a), xp.cholesky(positive)

    native = ab.jit(f, executor="native")
    for found, wanted in zip(native(a, b, positive), f(a, b, positive, np.linalg), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-8, atol=1e-10)
    a[0, -1], a[1, 0, 0], positive[0, -1, -1], positive[1, 0, 0] = 0, np.nan, -1, np.inf
    solved, determinant, sign, logarithm, factor = map(np.asarray, native(a, b, positive))
    assert np.isnan([*solved[:2].flat, *factor[:2].flat, determinant[1]]).all()
    assert np.isfinite([*solved[2:].flat, *factor[2:].flat]).all()
    assert (determinant[0], sign[0], logarithm[0]) == (0, 0, -np.inf)


@pytest.mark.parametrize("shape", [(1, 1), (1, 3), (4, 1), (3, 3), (9, 5), (5, 9), (32, 32)])
@pytest.mark.parametrize("mode", ["reduced", "complete"])
def test_small_qr(shape, mode, strict):
    strict(sum(shape))
    a = np.random.default_rng(0).normal(size=(5, *shape))
    a[1], a[2], a[3] = a[1] * 1e300, a[2] * 1e-300, np.triu(a[3])
    a[4, :, 0] = 0
    found = ab.jit(lambda a: ab.linalg.qr(a, mode=mode), executor="native")(a)
    (q, r), (lapack_q, lapack_r) = map(np.asarray, found), np.linalg.qr(a, mode)
    scale, k = np.array([1, 1e300, 1e-300, 1, 1])[:, None, None], min(shape)
    np.testing.assert_allclose(q @ (r / scale), a / scale, atol=1e-13)
    np.testing.assert_allclose(abs(q[..., :k]), abs(lapack_q[..., :k]), atol=1e-11)
    np.testing.assert_allclose(abs(r / scale), abs(lapack_r / scale), atol=1e-11)
    np.testing.assert_allclose(q.mT @ q - np.eye(q.shape[-1]), 0, atol=1e-13)
    assert not np.tril(r, -1).any()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("size", [3, 1_000_000])
def test_many_additions_to_one_place_stay_accurate(dtype, size):
    f = ab.jit(lambda x, i, v: x.at[i].add(v), executor="native")
    found = f(np.zeros(size, dtype), np.ones(400_000, int), np.full(400_000, 0.1, dtype))
    assert found[:3].tolist() == [0, dtype(400_000 * float(dtype(0.1))), 0]


def test_updates_at_an_index_that_is_broadcast_all_count():
    def f(b, x):
        return ab.sum(x * b[ab.zeros(200, dtype=ab.int64)])

    assert ab.jit(ab.grad(f))(ab.zeros(2), ab.ones((200, 200))).tolist() == [40_000, 0]


def test_normal_draws_differ_from_eager_ones_by_rounding_alone():
    def draw(key):
        return ab.random.normal(key, (5000,)), ab.random.truncated_normal(key, 1, 3, (5000,))

    key = ab.random.key(0)
    for found, wanted in zip(ab.jit(draw)(key), draw(key), strict=True):
        np.testing.assert_array_max_ulp(np.asarray(found), np.asarray(wanted), 8)
