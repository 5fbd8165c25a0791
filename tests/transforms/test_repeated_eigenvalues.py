"""Derivatives where eigenvalues or singular values repeat: right, or else NaN.

The expected values are differences of smooth functions that NumPy computes.
"""

import numpy as np
import pytest

import abstract_api as ab

pytestmark = pytest.mark.usefixtures("device")

SOURCE = np.random.default_rng(0)
WEIGHTS, DIRECTION = SOURCE.normal(size=(2, 4, 3))
LEFT, RIGHT = (np.linalg.qr(SOURCE.normal(size=(n, 3)))[0] for n in (4, 3))


def symmetric(*values):
    return (RIGHT * values) @ RIGHT.T


def tall(*values):
    return (LEFT * values) @ RIGHT.T


def weighed(y):
    return (y * WEIGHTS[: len(y)]).sum()


def of_eigh(f):
    def loss(xp, a):
        w, v = xp.linalg.eigh((a + a.T) / 2)
        return weighed((v * f(xp, w)) @ v.T)

    return loss


def by_eig(xp, a):
    w, v = xp.linalg.eig(a)
    return weighed(xp.real((v * xp.exp(w)) @ xp.linalg.inv(v)))


def of_svd(f):
    def loss(xp, a):
        u, s, vh = xp.linalg.svd(a, full_matrices=False)
        return weighed((u * f(s)) @ vh)

    return loss


def slope(loss, a, step=1e-4):
    t = DIRECTION[: len(a)] * step
    return (loss(np, a + t) - loss(np, a - t)) / (2 * step)


def curvature(loss, a, step=1e-3):
    t = DIRECTION[: len(a)] * step
    return (loss(np, a + t) - 2 * loss(np, a) + loss(np, a - t)) / step**2


def reverse(f):
    return lambda a: ab.sum(ab.grad(f)(a) * DIRECTION[: len(a)])


def forward(f):
    return lambda a: ab.jvp(f, (a,), (ab.asarray(DIRECTION[: len(a)], dtype=a.dtype),))[1]


def at(f, matrices, dtype):
    return np.asarray(ab.vmap(f)(ab.asarray(np.stack(matrices), dtype=dtype)))


def assert_right_or_nan(found, expected, tolerance):
    wrong = abs(found - expected) > tolerance * np.maximum(np.abs(expected), 1)
    assert not wrong.any(), (found, expected)


GAPS = [0, *np.logspace(-16, -3, 14)]
TIED = [np.eye(3), np.diag([1.0, 1, 2]), *(symmetric(1, 1 + gap, 2) for gap in GAPS)]
TIED_AT_ZERO = [np.zeros((3, 3)), np.diag([0.0, 0, 1]), *(symmetric(0, g, 1) for g in GAPS)]
TIED_TALL = [np.eye(4, 3), np.eye(4, 3) * [2, 1, 0], *(tall(2, 1 + g, 1) for g in GAPS)]
THROUGH_VECTORS = {
    "root": (of_eigh(lambda xp, w: xp.sqrt(w)), TIED),
    "logarithm": (of_eigh(lambda xp, w: xp.log(w)), TIED),
    "root less one": (of_eigh(lambda xp, w: xp.sqrt(w) - 1), TIED),
    "exponential": (of_eigh(lambda xp, w: xp.exp(w)), TIED_AT_ZERO),
    "shifted logarithm": (
        of_eigh(lambda xp, w: xp.log(1 + w)),
        TIED_AT_ZERO[:5] + TIED_AT_ZERO[-6:],
    ),
    "eig": (by_eig, [*TIED, np.array([[1.0, 1, 0], [0, 1, 0], [0, 0, 2]])]),
    "polar": (of_svd(lambda s: 1), TIED_TALL[2:]),
    "product": (of_svd(lambda s: s), [*TIED_TALL, tall(2, 1, 0), tall(1, 0, 0)]),
}


@pytest.mark.parametrize("way", [reverse, forward])
@pytest.mark.parametrize("name", THROUGH_VECTORS)
def test_a_derivative_through_vectors_is_right_or_nan(name, way):
    loss, matrices = THROUGH_VECTORS[name]
    expected = np.array([slope(loss, a) for a in matrices])
    derivative = way(lambda a: loss(ab, a))
    assert_right_or_nan(at(derivative, matrices, ab.float32), expected, 2e-2)
    found = at(derivative, matrices, ab.float64)
    assert_right_or_nan(found, expected, 1e-4)
    assert np.isfinite(found).sum() >= 6  # Gaps of 1e-8 and more are far above rounding.


OF_VALUES = {
    "squares": (lambda xp, a: (xp.linalg.eigvalsh((a + a.T) / 2) ** 2).sum(), TIED + TIED_AT_ZERO),
    "distance": (
        lambda xp, a: ((xp.sqrt(xp.linalg.eigh((a + a.T) / 2)[0]) - 1) ** 2).sum(),
        TIED,
    ),
    "cubes": (lambda xp, a: xp.real(xp.linalg.eigvals(a) ** 3).sum(), TIED),
    "singular": (lambda xp, a: (xp.linalg.svdvals(a) ** 2).sum(), TIED_TALL),
    "nuclear": (lambda xp, a: xp.linalg.matrix_norm(a, ord="nuc"), TIED_TALL[2:]),
    "spectral": (lambda xp, a: xp.linalg.matrix_norm(a, ord=2), TIED_TALL[1:]),
}


@pytest.mark.parametrize("name", OF_VALUES)
def test_values_alone_have_a_first_derivative_and_no_wrong_second(name):
    loss, matrices = OF_VALUES[name]
    first, second = ([f(loss, a) for a in matrices] for f in (slope, curvature))
    for way in reverse, forward:
        found = at(way(lambda a: loss(ab, a)), matrices, ab.float64)
        np.testing.assert_allclose(found, first, atol=1e-6)
        found = at(way(reverse(lambda a: loss(ab, a))), matrices, ab.float64)
        assert_right_or_nan(found, np.array(second), 1e-4)


@pytest.mark.parametrize("way", [reverse, forward])
def test_a_traced_derivative_is_nan_only_for_the_matrix_that_repeats(way):
    loss, apart = THROUGH_VECTORS["root"][0], symmetric(1, 2, 3)
    found = at(ab.jit(way(lambda a: loss(ab, a))), [np.eye(3), apart], ab.float64)
    np.testing.assert_allclose(found, [np.nan, slope(loss, apart)], atol=1e-6)


@pytest.mark.parametrize("way", [reverse, forward])
def test_the_leading_vector_has_a_derivative_though_the_rest_is_rounding(way):
    def loss(xp, a):
        w, v = xp.linalg.eigh((a + a.T) / 2)
        return weighed(w[-1] * v[:, -1:] * v[:, -1])

    a = np.diag([1e-20, 2e-20, 1])
    assert way(lambda a: loss(ab, a))(ab.asarray(a)).item() == pytest.approx(slope(loss, a))


def test_a_large_float32_matrix_keeps_its_gradient():
    def whitened(a):
        w, v = ab.linalg.eigh(a)
        return ab.sum(ab.sin((v / ab.sqrt(w + 0.1)) @ v.T))

    x = np.random.default_rng(1).normal(size=(128, 128))
    single, double = (
        np.asarray(ab.grad(whitened)(ab.asarray(x @ x.T / 128, dtype=dtype)))
        for dtype in (ab.float32, ab.float64)
    )
    assert np.linalg.norm(single - double) < 5e-3 * np.linalg.norm(double)


def test_the_values_of_a_defective_matrix_have_no_derivative():
    def loss(a):
        return ab.real(ab.sum(ab.linalg.eigvals(a) ** 2))

    jordan = ab.asarray(np.array([[1.0, 1, 0], [0, 1, 0], [0, 0, 2]]))
    assert [np.isnan(way(loss)(jordan).item()) for way in (reverse, forward)] == [True, True]


@pytest.mark.parametrize("full", [ab.linalg.svd, lambda a: ab.linalg.qr(a, mode="complete")])
def test_one_of_several_further_columns_has_no_gradient(full):
    gradient = ab.grad(lambda a: ab.sum(full(a)[0][:, -1]))(ab.asarray(WEIGHTS[:, :2]))
    assert np.isnan(gradient).all()


def test_det_and_pinv_have_two_derivatives_at_the_identity():
    a = np.eye(3)
    for loss in lambda xp, a: xp.linalg.det(a), lambda xp, a: weighed(xp.linalg.pinv(a)):
        first = reverse(lambda a: loss(ab, a))  # noqa: B023
        found = [f(ab.asarray(a)).item() for f in (first, reverse(first), forward(first))]
        assert found == pytest.approx([slope(loss, a), *[curvature(loss, a)] * 2], rel=1e-4)
    third = reverse(reverse(reverse(ab.linalg.det)))(ab.asarray(a)).item()
    assert_right_or_nan(np.array(third), 6 * np.linalg.det(DIRECTION[:3]), 1e-6)


def test_pinv_has_the_derivative_of_what_it_truncates():
    def loss(xp, a):
        return weighed(xp.linalg.pinv(a, rtol=0.3).T)

    a, f = tall(2, 1, 0.4), lambda a: loss(ab, a)
    found = [way(ab.asarray(a)).item() for way in (reverse(f), forward(f), reverse(reverse(f)))]
    assert found == pytest.approx([*[slope(loss, a)] * 2, curvature(loss, a)], rel=1e-4)
