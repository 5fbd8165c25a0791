"""Making this checkout importable, backends and all, without installing it."""

from __future__ import annotations

import os
import platform
import re
import sys
import tomllib
import zipfile
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
_SOURCES = ".", "backends", "conformance", "benchmarks", "tests/support"
_SETTINGS = {
    # There is a process for each core, so none needs a pool of its own.
    "OMP_NUM_THREADS": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
}
_OUTSIDE_SETTINGS = "ABSTRACT_API_BACKEND", "RANK", "LOCAL_RANK", "WORLD_SIZE", "PYTHONOPTIMIZE"


class Unusable(Exception):
    """The check cannot start."""


def environment(folder: Path, wheels: Path | None) -> dict[str, str]:
    """The variables for a worker. They name `folder`, which is filled here."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    if wheels is not None:
        _unpack(wheels, folder)
    extras = project["optional-dependencies"]
    needed = [*project["dependencies"], *extras["torch"], *extras["conformance"]]
    # Only jit on a CPU uses llvmlite, and it does without.
    needed = [r for r in needed if not r.startswith(("pytest", "llvmlite"))]
    if missing := [r for r in needed if not _is_there(r, folder)]:
        raise Unusable(_advice(missing))
    _declare_backends(project, folder)
    path = [folder, *(ROOT / name for name in _SOURCES), os.environ.get("PYTHONPATH")]
    kept = {name: value for name, value in os.environ.items() if name not in _OUTSIDE_SETTINGS}
    return kept | _SETTINGS | {"PYTHONPATH": os.pathsep.join(str(p) for p in path if p)}


def _unpack(wheels: Path, folder: Path) -> None:
    if not (paths := sorted(wheels.glob("*.whl"))):
        raise Unusable(f"there are no wheels in {wheels}")
    for path in paths:
        try:
            with zipfile.ZipFile(path) as wheel:
                wheel.extractall(folder)
        except (zipfile.BadZipFile, OSError) as error:
            raise Unusable(f"cannot unpack {path}: {error}") from None


def _is_there(requirement: str, folder: Path) -> bool:
    # Each of ours is imported by the name that it is installed by.
    name = re.split(r"\W", requirement)[0]
    return bool(find_spec(name) or PathFinder.find_spec(name, [str(folder)]))


def _advice(missing: list[str]) -> str:
    names, machine = " ".join(f"'{name}'" for name in missing), platform.machine()
    version = "{}.{}".format(*sys.version_info)
    return (
        f"{sys.executable} lacks {', '.join(missing)}. Use `pip install {names}`. If there is no "
        "network here, run this where there is one, bring the folder, and add `--wheels .whl`:\n\n"
        f"    pip download --dest .whl --only-binary :all: --python-version {version} "
        f"--platform manylinux_2_28_{machine} --platform manylinux2014_{machine} {names}"
    )


def _declare_backends(project: dict[str, Any], folder: Path) -> None:
    """Write the entry points that an install would."""
    info = folder / f"{project['name'].replace('-', '_')}-0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {project['name']}\nVersion: 0\n")
    lines = [f"{name} = {to}\n" for name, to in project["entry-points"]["abstract_api"].items()]
    (info / "entry_points.txt").write_text("".join(["[abstract_api]\n", *lines]))
