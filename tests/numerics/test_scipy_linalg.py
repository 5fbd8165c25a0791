import mpmath
import numpy as np
import pytest
import scipy.linalg
from under_transforms import assert_agrees, assert_trees_close

import abstract_api as ab
from abstract_api import linalg

RNG = np.random.default_rng(0)
A, B = RNG.normal(size=(5, 5)) + 4 * np.eye(5), RNG.normal(size=(5, 3))
P = A @ A.T
CODES = [
    *(f"m.solve_triangular(a, b, {trans!r}, {lower})" for trans in "NT" for lower in (False, True)),
    *("m.solve_triangular(a, b[:, 0], unit_diagonal=True)", "m.cho_solve((a, True), b)"),
    *("m.cho_solve(m.cho_factor(a @ a.T), b[:, 0])", "m.lu(b @ b.T + a / 9)", "m.lu(b, True)"),
    *("m.lu(b.T, p_indices=True)", "m.lstsq(b, a)", "m.lstsq(b.T, a[0, :3])[0]", "m.expm(a)"),
    *("m.expm(a * 1e-3)", "m.expm(3j * a).real", "m.sqrtm(a @ a.T)"),
]


@pytest.mark.parametrize("code", CODES)
def test_it_is_scipy_s(code, device):
    def f(m, a, b):
        return eval(code, {"m": m, "a": a, "b": b})

    assert_agrees(lambda a, b: f(linalg, a, b), f(scipy.linalg, A, B), A, B)
    with ab.default_dtype(ab.float64):
        found = ab.tree.leaves(f(linalg, A.astype("f"), B.astype("f")))
    assert {x.dtype for x in found} <= {ab.float32, ab.int64}


@pytest.mark.parametrize("size", [1, 7, 40])
@pytest.mark.parametrize("lower", [False, True])
def test_the_other_triangle_is_never_read(size, lower, device):
    a, b = RNG.normal(size=(2, size, size)) + 9 * np.eye(size), RNG.normal(size=(size, 2))
    expected = np.array([scipy.linalg.solve_triangular(x, b, lower=lower) for x in a])
    a[:, ~np.tri(size, dtype=bool) if lower else np.tri(size, k=-1, dtype=bool)] = np.nan
    for f in (linalg.solve_triangular, ab.jit(linalg.solve_triangular, executor="native")):
        assert_trees_close(f(ab.asarray(a), b, lower=lower), expected)


@pytest.mark.parametrize(
    "a",
    [
        [[-49, 24], [-64, 31]],
        [[1, 1e8], [0, -1]],
        [[-700, 0], [0, 0]],
        [[0, 0], [0, 0]],
        [[0, 90], [-90, 0]],
    ],
)
def test_expm_of_hard_matrices(a):
    assert_trees_close(linalg.expm(np.array(a, float)), scipy.linalg.expm(np.array(a)), atol=0)


def test_the_gradient_of_expm_compiles_for_a_stack_of_different_sizes():
    stack = np.array([A * 1e-3, A])
    found = ab.jit(ab.grad(lambda a: linalg.expm(a).sum()))(stack)
    # The derivative along a direction is a corner of the exponential of this block matrix.
    blocks = [np.block([[a.T, np.ones((5, 5))], [0 * a, a.T]]) for a in stack]
    assert_trees_close(found, np.array([scipy.linalg.expm(b)[:5, 5:] for b in blocks]))


def test_the_square_root_has_exact_derivatives_at_repeated_eigenvalues(device):
    q = np.linalg.qr(A).Q
    a, t = q @ np.diag([4.0, 4, 4, 9, 9]) @ q.T, P / 10
    root = scipy.linalg.sqrtm(a).real
    first = scipy.linalg.solve_sylvester(root, root, t)
    second = scipy.linalg.solve_sylvester(root, root, -2 * first @ first)

    def slope(a):
        return ab.jvp(linalg.sqrtm, (a,), (t,))[1]

    assert_trees_close(ab.jvp(slope, (a,), (t,)), (first, second))
    assert_trees_close(ab.grad(lambda a: ab.sum(linalg.sqrtm(a) * t))(a), first)


def test_a_singular_covariance_has_a_square_root_and_a_least_squares_solution():
    root = linalg.sqrtm(B @ B.T)
    assert_trees_close(root @ root, B @ B.T)
    x, _, rank, _ = linalg.lstsq(B @ B.T, A[0])
    assert_trees_close([x, rank], [np.linalg.lstsq(B @ B.T, A[0])[0], 3])


def test_the_gradients_of_factors_use_no_general_solution():
    f = ab.grad(lambda a: linalg.cholesky(a).sum() + linalg.qr(a).Q.sum())
    assert "solve" not in ab.trace(f, P).op_types


@pytest.mark.parametrize("lower", [False, True])
def test_cho_factor_reads_one_triangle(lower):
    a, b = np.array([[4, 2 + 1j], [-1j, 3]]), np.array([1.0, 2])
    expected = scipy.linalg.cho_solve(scipy.linalg.cho_factor(a, lower), b)
    np.testing.assert_allclose(
        linalg.cho_solve(linalg.cho_factor(a, lower, check_finite=True), b), expected
    )
    with pytest.raises(ab.errors.IndexingError, match="NaN or an infinity"):
        linalg.cho_solve((a, lower), b * np.nan, check_finite=True)


def test_sqrtm_sees_asymmetry_beside_a_large_entry():
    assert ab.isnan(linalg.sqrtm(ab.asarray([[1e4, 5], [0, 1]]))).all()


@pytest.mark.parametrize(
    "a", [[[-3e7, 0], [0, -1]], [[1, 1e14], [0, 1]], [[-1e4, 0], [1e4, -1]], [[-60, 1], [0, -30]]]
)
def test_expm_keeps_slow_rates_beside_fast_ones(a, mode):
    expected = np.array(mpmath.expm(mpmath.matrix(a)).tolist(), float)
    np.testing.assert_allclose(mode(linalg.expm)(np.float32(a)), expected, 2e-5)
