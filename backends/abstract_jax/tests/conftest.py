import pytest

import abstract_api as ab


@pytest.fixture
def device():
    with ab.context("jax:cpu") as context:
        yield context


@pytest.fixture(params=["eager", "jit"])
def mode(request):
    """A decorator that leaves a function as it is, and then jit."""
    return ab.jit if request.param == "jit" else lambda f: f
