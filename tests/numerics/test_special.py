"""`ab.special` over wide ranges, against mpmath and SciPy. Machine code runs the decompositions."""

import mpmath
import numpy as np
import pytest
import scipy.special
from under_transforms import assert_agrees

import abstract_api as ab
from abstract_api import special

RNG = np.random.default_rng(0)


def spread(low, high, size=2000):
    return np.exp(RNG.uniform(np.log(low), np.log(high), size))


WIDE, UNIT = np.concatenate([spread(1e-30, 1e30), spread(0.01, 100)]), RNG.random(2000)
SIGNED = np.concatenate([WIDE, -WIDE])
TAILS = np.concatenate([UNIT, spread(1e-37, 1), 1 - spread(1e-7, 1)])
A, B = spread(0.05, 1e4), spread(0.05, 1e4)
NEAR_A = abs(A + RNG.normal(size=2000) * 2 * np.sqrt(A))
ARGUMENTS = {
    # Near its zeros, SciPy's gammaln bounds only the absolute error.
    "gammaln": (WIDE[abs(abs(WIDE - 1.5) - 0.5) > 0.05],),
    "digamma": (WIDE,),
    **dict.fromkeys(["i0e", "i1e", "expit"], (SIGNED,)),
    **dict.fromkeys(
        ["ndtr", "log_ndtr", "erfcx"], (np.concatenate([WIDE[WIDE < 1e18], -spread(1e-9, 9)]),)
    ),
    **dict.fromkeys(["logit", "ndtri", "erfinv"], (TAILS,)),
    **dict.fromkeys(["gammainc", "gammaincc"], (A, NEAR_A)),
    "betainc": (A, B, RNG.beta(A, B)),
    "betaln": (A, B),
    "xlogy": (np.repeat([0, 2.5], 5), np.tile([0, 0.5, np.inf, np.nan, -1], 2)),
}


def exact_logit(ps):
    """An older SciPy's loses digits near 0.5."""
    with mpmath.workdps(30):
        return [float(mpmath.log(p) - mpmath.log(1 - mpmath.mpf(p))) for p in ps]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ARGUMENTS)
def test_it_is_scipy_s(name, dtype):
    xs = [x.astype(dtype) for x in ARGUMENTS[name]]
    reference = exact_logit if name == "logit" else getattr(scipy.special, name)
    expected = reference(*(x.astype(float) for x in xs))
    f = getattr(special, name)
    # With large parameters, SciPy's own last digits are off, and ours follow the rounding of x.
    rtol = (
        (2e-5 if len(xs) == 1 else 2e-4) if dtype is np.float32 else 1e-13 if len(xs) == 1 else 1e-9
    )
    for found in (f(*xs), ab.jit(f, executor="native")(*xs)):
        assert found.dtype == dtype
        np.testing.assert_allclose(found, expected, rtol, 1e-37 if dtype is np.float32 else 1e-300)


@pytest.mark.parametrize("n", [1, 2, 5, 30])
def test_polygamma_is_mpmath_s(n, device):
    x = np.array([-7.3, -0.5001, 0.01, 1, 9.5, 40, 1e5])
    np.testing.assert_allclose(special.polygamma(n, x), [float(mpmath.psi(n, v)) for v in x], 1e-11)


def test_the_order_of_polygamma_broadcasts():
    n, x = np.array([[0], [2]]), np.array([0.5, 3])
    assert_agrees(lambda x: special.polygamma(n, x), scipy.special.polygamma(n, x), x)


def gammainc(a, x):
    return mpmath.gammainc(a, 0, x, regularized=True)


def gammaincc(a, x):
    return mpmath.gammainc(a, x, mpmath.inf, regularized=True)


@pytest.mark.parametrize(
    ("name", "f", "points"),
    [
        ("gammaln", mpmath.loggamma, [(0.01,), (1,), (50,)]),
        ("erfcx", lambda x: mpmath.exp(x * x) * mpmath.erfc(x), [(-2,), (0,), (4,), (1e4,)]),
        ("log_ndtr", lambda x: mpmath.log(mpmath.ncdf(x)), [(-100,), (0,), (5,)]),
        ("erfinv", mpmath.erfinv, [(0,), (-0.999,)]),
        ("logit", lambda p: mpmath.log(p / (1 - p)), [(0.5,), (1e-5,)]),
        ("i0e", lambda x: mpmath.besseli(0, x) * mpmath.exp(-abs(x)), [(-3,), (1e6,)]),
        ("i1e", lambda x: mpmath.besseli(1, x) * mpmath.exp(-abs(x)), [(1e-4,), (-3,), (1e6,)]),
        ("betaln", lambda a, b: mpmath.log(mpmath.beta(a, b)), [(2, 2), (9, 9), (0.5, 1e5)]),
        ("gammainc", gammainc, [(0.1, 0.5), (1, 3), (2, 2), (40, 30)]),
        ("gammaincc", gammaincc, [(3, 30), (2e5, 2e5 + 300)]),
        ("betainc", lambda a, b, x: mpmath.betainc(a, b, 0, x, True), [(2, 3, 0.25), (1, 2, 0.9)]),
    ],
)
def test_first_and_second_derivatives_are_mpmath_s(name, f, points):
    def ours(v):
        return getattr(special, name)(*v)

    count = len(points[0])
    first = ab.vmap(ab.grad(ours))(np.array(points, float))
    second = [ab.hessian(ours)(np.array(point, float)) for point in points]
    for point, slopes, curvatures in zip(points, first, second, strict=True):
        with mpmath.workdps(30):
            expected = [
                [float(mpmath.diff(f, point, k * order)) for order in np.eye(count, dtype=int)]
                for k in (1, 2)
            ]
        np.testing.assert_allclose([slopes, ab.diag(curvatures)], expected, 1e-8, 1e-25)


def test_limits_have_their_gradients():
    assert ab.grad(special.xlogy, (0, 1))(0.0, 2.0) == (pytest.approx(np.log(2)), 0)
    assert ab.grad(special.xlogy, 1)(0.0, 0.0) == 0
    assert ab.grad(special.gammainc, (0, 1))(1.0, 0.0) == (0, 1)
    assert ab.grad(special.betainc, 2)(1.0, 3.0, 0.0) == 3
    assert ab.grad(special.i1e)(0.0) == 0.5
