import gc
import os
import subprocess
import sys
import textwrap

import optional_packages
import pytest

import abstract_api as ab
from abstract_api._dispatch.immediate import live_contexts
from abstract_conformance import BackendSuite

# What the machine's owner may have set, and the library or a child process would obey.
OUTSIDE_SETTINGS = [
    *("ABSTRACT_API_BACKEND", "ABSTRACT_API_SKIP_PLUGINS", "RANK", "WORLD_SIZE"),
    *("CI", "BUILD_NUMBER", "PYTEST_ADDOPTS"),  # On CI, pytest prints each failure twice.
    *("COLUMNS", "LINES", "FORCE_COLOR", "PY_COLORS", "PYTHON_COLORS", "TTY_COMPATIBLE"),
]


def pytest_addoption(parser):
    parser.addoption(
        "--strict-packages",
        action="store_true",
        help="fail, and do not skip, a test that needs an optional package which is absent",
    )
    parser.addoption(
        "--conformance-sample", type=int, help="how many checks of the suite each backend runs"
    )


def pytest_configure(config):
    BackendSuite.sample = config.getoption("--conformance-sample")


def _missing_package(config, error):
    return None if config.getoption("--strict-packages") else optional_packages.missed_by(error)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    if report.failed and (name := _missing_package(collector.config, report.longreprtext)):
        report.outcome, report.longrepr = "skipped", (str(collector.path), 0, f"needs {name}")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    except Exception as error:
        if name := _missing_package(item.config, error):
            pytest.skip(f"needs {name}")
        raise


pytest_runtest_setup = pytest_runtest_call


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.name.startswith("test_conforms") and "torch.compile" in item.name:
            item.add_marker(pytest.mark.compiler)


def pytest_collection_finish():
    # The collector would otherwise search the suite's samples again and again.
    gc.freeze()
    gc.set_threshold(20_000, 20, 100)


@pytest.fixture(autouse=True, scope="session")
def _own_code_cache(tmp_path_factory):
    os.environ["ABSTRACT_API_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _no_pretended_gpu_left():
    """`ab.synchronize()` would wait for one that a test has made up, and fail in a later test."""
    yield
    for context in [context for context in live_contexts if "cuda" in context.name]:
        if not sys.modules["torch"].cuda.is_initialized():
            live_contexts.discard(context)


@pytest.fixture(autouse=True)
def _no_outside_settings(monkeypatch):
    for name in OUTSIDE_SETTINGS:
        monkeypatch.delenv(name, raising=False)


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
        path = filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")])
        env = {**os.environ, "PYTHONPATH": os.pathsep.join(path), **env}
        command = [sys.executable, "-W", "error", *args]
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == status, done.stdout[-2000:] + done.stderr
        return done.stdout + done.stderr

    return run


@pytest.fixture
def register(tmp_path):
    """Gives a module an entry point, for the processes of `python`. Returns the metadata folder."""

    def write(name, module):
        info = tmp_path / f"aa_{name}-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: aa-{name}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[abstract_api]\n{name} = {module}\n")
        return info

    return write


@pytest.fixture
def acme(python, register, tmp_path):
    """The backend that `new-backend acme` writes, likewise."""
    python("-m", "abstract_api", "new-backend", "acme")
    (tmp_path / "abstract-acme" / "abstract_acme").rename(tmp_path / "abstract_acme")
    register("acme", "abstract_acme")


@pytest.fixture
def install(register, tmp_path):
    """Makes source code a plugin, likewise."""

    def write(name, source):
        (tmp_path / f"plugin_{name}.py").write_text(textwrap.dedent(source))
        register(name, f"plugin_{name}")

    return write
