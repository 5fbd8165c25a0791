"""Installing into an empty environment, outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.network


def run(*command, cwd):
    env = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def from_wheel(folder):
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder, cwd=ROOT)
    return next(folder.glob("*.whl")).as_uri()


def from_git(folder):
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Snapshot"]):
        run("git", *identity, *command, cwd=folder)
    return f"git+file://localhost{folder}"


@pytest.mark.parametrize("source", [from_wheel, from_git])
def test_it_runs_beside_a_users_own_backends_package(source, tmp_path):
    project = tmp_path / "project"
    for package in ("backends", "conformance"):
        (project / package).mkdir(parents=True)
        (project / package / "__init__.py").write_text("OWNER = 'user'")
    run(sys.executable, "-m", "venv", tmp_path / "venv", cwd=project)
    scripts = tmp_path / "venv" / "bin"
    requirement = f"abstract-tensor-api[conformance] @ {source(tmp_path / 'source')}"
    run(scripts / "pip", "install", requirement, cwd=project)

    program = """if True:
        import backends, abstract_api as ab
        print(backends.OWNER, ab.jit(ab.grad(lambda x: x * x))(ab.asarray(3.0)).item())"""
    assert run(scripts / "python", "-c", program, cwd=project) == "user 6.0\n"
    assert "torch is not installed" in run(scripts / "abstract-api", "backends", cwd=project)
    selection = "interface or erf-bfloat16"
    report = run(
        scripts / "python",
        "-m",
        "abstract_api",
        "conformance",
        "numpy",
        "-k",
        selection,
        cwd=project,
    )
    assert ", 0 failed" in report


def test_a_new_backend_installs_and_conforms(tmp_path):
    run(sys.executable, "-m", "venv", tmp_path / "venv", cwd=tmp_path)
    scripts, project = tmp_path / "venv" / "bin", tmp_path / "abstract-acme"
    run(scripts / "pip", "install", from_wheel(tmp_path / "source"), cwd=tmp_path)
    run(scripts / "abstract-api", "new-backend", "acme", cwd=tmp_path)
    run(scripts / "pip", "install", ".[test]", cwd=project)

    report = run(scripts / "abstract-api", "conformance", "acme", cwd=tmp_path)
    assert ", 0 failed" in report
    assert " passed" in run(scripts / "pytest", "-k", "interface or erf", cwd=project)
    run(sys.executable, "-m", "mypy", "--python-executable", scripts / "python", cwd=project)
