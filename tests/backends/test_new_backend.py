"""`abstract-api new-backend`. test_install.py runs the whole suite on what it writes."""

import subprocess
import tomllib
from pathlib import Path

import pytest
from optional_packages import ruff

from abstract_api._cli import main

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", ["x", "my_npu2", "a_name_of_just_24_places"])
def test_it_writes_one_short_and_tidy_project_under_the_name(name, tmp_path):
    assert main(["new-backend", name]) == 0
    (folder,) = tmp_path.iterdir()
    texts = {path: path.read_text() for path in folder.rglob("*") if path.is_file()}
    assert not any("acme" in f"{path} {text}".lower() for path, text in texts.items())
    assert sum(text.count("\n") for path, text in texts.items() if path.suffix == ".py") <= 300
    assert (folder / f"abstract_{name}" / "py.typed").exists()
    project = tomllib.loads(texts[folder / "pyproject.toml"])["project"]
    assert project["entry-points"] == {"abstract_api": {name: f"abstract_{name}"}}
    for check in ["check"], ["format", "--check"]:
        subprocess.run([ruff.find_ruff_bin(), *check, "--no-cache"], cwd=folder, check=True)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        *[(name, "use a-z") for name in ["", "../up", "a/b", "a:b", "a-b", "A", "1a", "é", "a\n"]],
        ("a" * 25, "25 characters"),
        ("class", "keyword"),
        ("numpy", "installed backend"),
        ("api", "shadow the installed abstract_api"),
        ("tensor_api", "replace this library"),
    ],
)
def test_a_bad_name_is_refused_and_nothing_is_written(name, cause, tmp_path, capsys):
    assert main(["new-backend", name]) == 2
    assert cause in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("make", [Path.mkdir, Path.touch, lambda path: path.symlink_to("gone")])
def test_whatever_has_the_folders_name_is_left_alone(make, tmp_path, capsys):
    make(tmp_path / "abstract-acme")
    assert main(["new-backend", "acme"]) == 2
    assert "abstract-acme already exists" in capsys.readouterr().err
    assert [path.name for path in tmp_path.rglob("*")] == ["abstract-acme"]


def test_a_failed_write_leaves_no_half_of_a_project(tmp_path, monkeypatch, capsys):
    def full(*args, **kwargs):
        raise OSError("No space left on device")

    monkeypatch.setattr(Path, "write_text", full)
    assert main(["new-backend", "acme"]) == 2
    assert "No space left" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_it_trains_the_digits_model_as_numpy_does(acme, python):
    assert "losses agree" in python(str(EXAMPLES / "digits.py"), "numpy", "acme", "--epochs", "1")


def test_its_placeholders_serve_arrays_of_any_type(acme, python, tmp_path):
    context = tmp_path / "abstract_acme" / "_context.py"
    boxed = context.read_text().replace("return read_only(array)", "return {'data': array}")
    context.write_text(boxed.replace("np.asarray(native)", "native['data']"))
    assert "{'data'" in context.read_text()
    assert ", 0 failed" in python("-m", "abstract_api", "conformance", "acme", "--sample", "300")
