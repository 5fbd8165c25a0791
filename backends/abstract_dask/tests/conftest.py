import os
import runpy
import tempfile
from pathlib import Path

import pytest

import abstract_dask
from abstract_conformance import BackendSuite

GUARD = Path(__file__).parent / "guard"


def pytest_addoption(parser):
    parser.addoption("--conformance-sample", type=int, default=40, help="how many checks to run")


def pytest_configure(config):
    BackendSuite.sample = config.getoption("--conformance-sample")


@pytest.fixture(scope="session", autouse=True)
def strays():
    """The attempts of our processes to use an address other than loopback. There are none."""
    with pytest.MonkeyPatch.context() as patch, tempfile.NamedTemporaryFile() as log:
        patch.setenv(runpy.run_path(str(GUARD / "sitecustomize.py"))["LOG_VARIABLE"], log.name)
        patch.setenv("PYTHONPATH", str(GUARD), prepend=os.pathsep)
        patch.syspath_prepend(GUARD)
        yield Path(log.name)
        assert Path(log.name).read_text() == ""


@pytest.fixture(scope="session")
def client(strays):
    with abstract_dask.local_cluster(2) as client:
        yield client


@pytest.fixture
def first(client):
    context = abstract_dask.remote(client, 0)
    yield context
    context.synchronize()  # No test leaves an error behind.


@pytest.fixture
def second(client):
    context = abstract_dask.remote(client, 1)
    yield context
    context.synchronize()
