"""Libraries that are written against the Array API, running unmodified on our tensors."""

from pathlib import Path

import array_api_extra as xpx
import einops.array_api
import numpy as np
import pytest

import abstract_api as ab

DATA = np.random.default_rng(0).normal(size=(40, 4))


def assert_is_ours(found, expected, device):
    assert isinstance(found, ab.Tensor)
    assert found.device is device
    np.testing.assert_allclose(found, expected, rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: xpx.cov(x.T),
        lambda x: xpx.kron(x[:2], x[2:4]),
        lambda x: xpx.at(x, x > 0).set(0.0, copy=True),
        lambda x: xpx.pad(xpx.sinc(x), 1),
        lambda x: xpx.nunique(x > 0),
        lambda x: xpx.create_diagonal(x[0], offset=1),
        lambda x: xpx.isclose(x, x[0]),
        lambda x: einops.array_api.rearrange(x, "(a b) c -> b (c a)", a=5),
        lambda x: einops.array_api.reduce(x, "(a b) c -> a", "max", a=5),
        lambda x: einops.array_api.repeat(x, "a b -> a n b", n=2),
        lambda x: einops.array_api.pack([x, x[:, 0]], "a *")[0],
    ],
)
def test_array_api_extra_and_einops(f, device):
    assert_is_ours(f(ab.asarray(DATA)), f(DATA), device)


def test_scipy_and_scikit_learn(python):
    # SciPy reads its switch once, as it is imported.
    script = Path(__file__).with_name("scipy_and_sklearn.py")
    assert python(str(script), SCIPY_ARRAY_API="1").split() == ["numpy", "torch:cpu"]
