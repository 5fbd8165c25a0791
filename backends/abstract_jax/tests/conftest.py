import pytest

import abstract_api as ab
from abstract_conformance import BackendSuite


def pytest_addoption(parser):
    # XLA compiles every sample, so the whole suite takes about an hour.
    parser.addoption("--conformance-sample", type=int, default=200, help="how many checks to run")


def pytest_configure(config):
    BackendSuite.sample = config.getoption("--conformance-sample")


@pytest.fixture
def device():
    with ab.context("jax:cpu") as context:
        yield context


@pytest.fixture(params=["eager", "jit"])
def mode(request):
    """A decorator that leaves a function as it is, and then jit."""
    return ab.jit if request.param == "jit" else lambda f: f
