"""The samplers that need no rejection draw what JAX's draw from the same key."""

import jax
import numpy as np
import pytest

import abstract_api as ab

P, COV = np.float32([0.1, 0.2, 0.3, 0.4]), np.float32([[2, 1], [1, 3]])


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        *((name, [(50,)]) for name in ("exponential", "gumbel", "laplace")),
        ("multivariate_normal", [P[:2], COV, (9,)]),
        ("choice", [4, (50,), True, P]),
        ("choice", [4, (3,), False, P]),
        ("choice", [9, (5,), False]),
    ],
)
def test_it_draws_as_jax_does(name, arguments):
    found = getattr(ab.random, name)(ab.random.key(3), *arguments)
    expected = getattr(jax.random, name)(jax.random.key(3), *arguments)
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-6)
