"""Where XLA's own answers are wrong, and the sample of the suite may not look."""

import itertools

import numpy as np
import pytest

import abstract_api as ab

PARTS = [0.0, -0.0, 0.5, -3.0, 1e30, np.inf, -np.inf, np.nan]
FUNCTIONS = "sqrt", "asin", "acos", "atan", "asinh", "acosh", "atanh"
FUNCTIONS += "exp", "log", "sin", "cos", "tan", "sinh", "cosh", "tanh"


@pytest.mark.parametrize("name", FUNCTIONS)
def test_complex_functions_treat_nan_and_infinity_as_c_does(name):
    z = np.array([complex(*pair) for pair in itertools.product(PARTS, repeat=2)], np.complex64)
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(z)
    found = np.asarray(getattr(ab, name)(ab.asarray(z, device="jax:cpu")))
    is_signed = ~(np.isnan(z) | np.isnan(expected))
    for part in np.real, np.imag:
        # C leaves the sign of a part open where the input or the other part is NaN.
        pair = (np.where(is_signed, part(w), abs(part(w))) for w in (found, expected))
        np.testing.assert_allclose(*pair, rtol=1e-6, atol=1e-37)


@pytest.mark.parametrize(("left", "right"), [((), ()), ((2,), (2,)), ((3, 1, 2), ()), ((), (20,))])
def test_a_long_thin_product_keeps_its_digits(left, right):
    length, source = 500_001, np.random.default_rng(0)
    a = np.broadcast_to(source.random((*left, 1), np.float32), (*left, length))
    b = np.broadcast_to(source.random(right, np.float32), (length, *right))
    found = ab.asarray(a, device="jax:cpu") @ ab.asarray(b, device="jax:cpu")
    np.testing.assert_allclose(found, a.astype(float) @ b.astype(float), rtol=2e-5)
