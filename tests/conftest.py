import gc
import os
import subprocess
import sys

import pytest

import abstract_api as ab


def pytest_collection_finish():
    # The collector would otherwise search the suite's samples again and again.
    gc.freeze()
    gc.set_threshold(20_000, 20, 100)


@pytest.fixture(autouse=True)
def _default_backend(monkeypatch):
    monkeypatch.delenv("ABSTRACT_API_BACKEND", raising=False)


@pytest.fixture(params=["numpy", "torch:cpu"])
def device(request):
    """Each eager backend, as the current placement."""
    with ab.context(request.param) as context:
        yield context


@pytest.fixture(params=["eager", "jit"])
def mode(request):
    """A decorator that leaves a function as it is, and then jit."""
    return ab.jit if request.param == "jit" else lambda f: f


@pytest.fixture
def python(tmp_path):
    """Runs Python in a fresh process, in a folder that is also on its path."""

    def run(*args, status=0, **env):
        env = {**os.environ, "PYTHONPATH": str(tmp_path), **env}
        command = [sys.executable, "-W", "error", *args]
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == status, done.stdout[-2000:] + done.stderr
        return done.stdout + done.stderr

    return run
