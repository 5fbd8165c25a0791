"""`abstract-api new-backend`: a copy of the backend in the folder beside this file, renamed."""

from __future__ import annotations

import importlib.util
import keyword
import re
import shutil
from pathlib import Path

from abstract_api._plugins.registry import backend_names
from abstract_api.errors import ArgumentError

_TEMPLATE = Path(__file__).with_name("abstract-acme")
# Installers and linters leave their caches among the template's files.
_SUFFIXES = ".md", ".py", ".toml", ".typed", ".yml"
_LONGEST_NAME = 24  # The template's lines have room for this much.


def write_backend(name: str) -> Path:
    """Write the project of a backend called `name` to a new folder in the current one."""
    _check_name(name)
    words = {"acme": name, "Acme": name.title().replace("_", "")}

    def renamed(text: str) -> str:
        return re.sub("|".join(words), lambda found: words[found[0]], text)

    folder = Path(renamed(_TEMPLATE.name))
    try:
        folder.mkdir()
    except FileExistsError:
        raise ArgumentError(f"{folder} already exists. Move it, or choose another name.") from None
    try:
        for source in _TEMPLATE.rglob("*"):
            if source.suffix in _SUFFIXES:
                target = folder / renamed(str(source.relative_to(_TEMPLATE)))
                target.parent.mkdir(parents=True, exist_ok=True)
                target.write_text(renamed(source.read_text(encoding="utf-8")), encoding="utf-8")
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    return folder


def _check_name(name: str) -> None:
    if not re.fullmatch(r"[a-z][a-z0-9]*(_[a-z0-9]+)*", name):
        problem = "use a-z, 0-9 and single underscores inside, and start with a letter"
    elif len(name) > _LONGEST_NAME:
        problem = f"it has {len(name)} characters, and the most is {_LONGEST_NAME}"
    elif keyword.iskeyword(name):
        problem = "it is a Python keyword"
    elif name in backend_names():
        problem = "an installed backend has that name"
    elif importlib.util.find_spec(f"abstract_{name}"):
        problem = f"its package would shadow the installed abstract_{name}"
    elif name == "tensor_api":
        problem = "installing it would replace this library, abstract-tensor-api"
    else:
        return
    raise ArgumentError(f"a backend cannot be called {name!r:.80}: {problem}. Choose another name.")
