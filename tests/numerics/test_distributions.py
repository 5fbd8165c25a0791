"""Samplers against SciPy's distributions. Seeds are fixed, so a pass always passes."""

import numpy as np
import pytest
from scipy import special, stats

import abstract_api as ab
from abstract_api import errors, random

N = 20_000


@pytest.mark.parametrize(
    ("name", "arguments", "distribution"),
    [
        ("exponential", (), stats.expon()),
        ("gumbel", (), stats.gumbel_r()),
        ("laplace", (), stats.laplace()),
        *(("gamma", (a,), stats.gamma(a)) for a in (0.2, 1, 3.5, 1e7)),
        ("loggamma", (1e-3,), stats.loggamma(1e-3)),
        *(("beta", ab_, stats.beta(*ab_)) for ab_ in [(0.5, 0.5), (2, 300)]),
    ],
)
def test_floats_follow_their_distribution(name, arguments, distribution):
    draws = getattr(random, name)(random.key(1), *arguments, (N,))
    assert draws.dtype is ab.float32
    assert stats.kstest(np.asarray(draws, float), distribution.cdf).pvalue > 1e-3


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        *(("poisson", (mean,)) for mean in (0.3, 9.9, 10, 47.5, 1e9)),
        *(
            ("binomial", pair)
            for pair in [(1, 0.3), (19, 0.5), (20, 0.5), (500, 0.93), (1e6, 2e-6), (1e7, 0.25)]
        ),
    ],
)
def test_counts_follow_their_distribution(name, arguments):
    draws = np.asarray(getattr(random, name)(random.key(1), *arguments, (N,)), float)
    distribution = (stats.poisson if name == "poisson" else stats.binom)(*arguments)
    # A count spread evenly over its step of the distribution function is uniform.
    spread = distribution.cdf(draws) - np.random.default_rng(0).random(N) * distribution.pmf(draws)
    assert stats.kstest(spread, "uniform").pvalue > 1e-3
    assert 0.3 < np.mean(draws % 2) < 0.7 or distribution.mean() < 1


DRAWS = {
    "gamma": lambda key, p: random.gamma(key, p * 5, (4, 3)),
    "beta": lambda key, p: random.beta(key, p, 2.0),
    "dirichlet": lambda key, p: random.dirichlet(key, p, (2,)),
    "poisson": lambda key, p: random.poisson(key, p * 30),
    "binomial": lambda key, p: random.binomial(key, 50, p),
    "choice": lambda key, p: random.choice(key, 3, (2,), False, p),
    "normal": lambda key, p: random.multivariate_normal(key, p, ab.diag(p), (2,)),
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_draw_is_the_same_on_each_backend_and_under_transforms(name, device):
    keys, p = np.asarray(random.split(random.key(0), 2)), np.array([0.1, 0.3, 0.6])
    with ab.context("numpy"):
        expected = [DRAWS[name](ab.asarray(key), ab.asarray(p)) for key in keys]
    found = ab.jit(ab.vmap(DRAWS[name], (0, None)), executor="python")(ab.asarray(keys), p)
    np.testing.assert_allclose(found, expected, rtol=1e-9)


def test_a_gamma_draw_moves_with_its_shape_as_a_quantile_does(mode):
    a, key = np.array([1.5, 4, 300]), random.key(0)
    x, slopes = random.gamma(key, a), mode(ab.grad(lambda a: random.gamma(key, a).sum()))(a)
    u = special.gammainc(a, np.asarray(x))
    expected = (special.gammaincinv(a + 1e-5, u) - special.gammaincinv(a - 1e-5, u)) / 2e-5
    np.testing.assert_allclose(slopes, expected, rtol=1e-6)


def test_the_gradient_of_a_mean_is_unbiased():
    slope = ab.grad(lambda a: random.beta(random.key(0), a, 2.0, (N,)).mean())(0.5)
    assert slope.item() == pytest.approx(2 / 2.5**2, rel=0.03)


def test_vectors_have_their_moments():
    key, alpha, cov = random.key(0), np.array([0.01, 2, 5]), np.array([[2, 1], [1, 0.5]])
    shares = np.asarray(random.dirichlet(key, alpha, (N,)))
    np.testing.assert_allclose(np.cov(shares.T), stats.dirichlet(alpha).cov(), atol=1e-3)
    np.testing.assert_allclose(shares.sum(1), 1)
    for matrix, method in [(cov + np.eye(2), "cholesky"), (cov, "eigh")]:
        draws = np.asarray(random.multivariate_normal(key, [1, -1], matrix, (N,), method=method))
        np.testing.assert_allclose(np.cov(draws.T), matrix, atol=0.08)
        np.testing.assert_allclose(draws.mean(0), [1, -1], atol=0.05)


def test_choice_follows_its_weights():
    key = random.key(0)
    counts = np.bincount(random.choice(key, 4, (N,), p=[0, 2, 6, 0]), minlength=4)
    np.testing.assert_allclose(counts / N, [0, 0.25, 0.75, 0], rtol=0.04)
    assert sorted(random.choice(key, 5, (5,), replace=False).tolist()) == [0, 1, 2, 3, 4]
    assert random.choice(key, ab.zeros((2, 3)), (4, 5), axis=1).shape == (2, 4, 5)


def test_the_ends_of_the_ranges():
    key = random.key(0)
    assert random.poisson(key, 0.0, (3,)).tolist() == [0] * 3
    assert random.binomial(key, [0, 7, 7], [0.5, 0, 1]).tolist() == [0, 0, 7]
    assert np.isnan(random.gamma(key, ab.asarray([-1, 0, ab.nan]))).all()
    assert np.isnan(random.binomial(key, ab.asarray([-1, 3]), ab.asarray([0.5, 2]))).all()


@pytest.mark.parametrize(
    ("code", "error", "words"),
    [
        ("gamma(key, -1)", errors.ArgumentError, "`a` must be above 0"),
        ("binomial(key, 3, [0.5, 2])", errors.ArgumentError, "from 0 to 1"),
        ("poisson(key, ab.asarray(-1.0))", errors.IndexingError, "0 or more"),
        ("poisson(key, 1e3, dtype=ab.int8)", errors.IndexingError, "fit int8"),
        ("choice(key, 2, (3,), False)", errors.ArgumentError, "3 of 2"),
        ("choice(key, 3, (2,), False, [1, 0, 0])", errors.IndexingError, "enough above 0"),
        ("multivariate_normal(key, [0, 0], [[1]])", errors.ShapeError, "do not fit"),
    ],
)
def test_bad_parameters_are_named(code, error, words):
    with pytest.raises(error, match=words):
        eval(f"ab.random.{code}", {"ab": ab, "key": random.key(0)})
