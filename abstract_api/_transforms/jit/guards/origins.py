"""Whose code the walk follows (enters), and what it assumes about all other code."""

from __future__ import annotations

import functools
import io
import logging
import random
import re
import sys
import sysconfig
import threading
from collections.abc import Mapping
from types import CodeType, ModuleType
from typing import Any

import numpy as np

from abstract_api._core.dims import Dim
from abstract_api._core.interfaces import AbstractContext, AbstractFunction, AbstractTensorHandle
from abstract_api._core.op_record import OpRecord
from abstract_api._core.specs import TensorSpec
from abstract_api._support.call_site import is_library
from abstract_api._transforms.jit.guards.checks import PLAIN

INTERFACES = AbstractContext, AbstractFunction, AbstractTensorHandle
INERT = (
    *PLAIN,
    *(*INTERFACES, Dim, OpRecord, TensorSpec),
    *(np.ufunc, type(np.sum), CodeType, re.Pattern),
    *(logging.Filterer, logging.LoggerAdapter, io.IOBase, threading.Thread),
)
"""Types with no state that a result depends on. Like `print`, logging happens only in a trace."""

LOGGING_METHODS = "debug", "info", "warning", "error", "exception", "critical", "log"
LOGGING_FUNCTIONS = tuple(getattr(logging, name) for name in LOGGING_METHODS)

FILE_READS = "read", "get", "open", "exists", "is_file", "stat", "iterdir", "glob"
"""Prefixes of the methods by which a stream or a path reads the file system."""
CLUSTER_READS = ("lookup",)
"""The methods by which a remote context reads what any client may have published."""

_IMMUTABLE_TYPE = 1 << 8
_GENERATORS = ("_random", "Random"), ("torch", "Generator")
_BACKENDS = "abstract_numpy", "abstract_torch", "abstract_jax"
# These patterns are for the `full_name` of a function.
CLOCKS = re.compile(r"time\.(?!sleep).*|.*\.date(time)?\.(now|utcnow|today)")
FILE_FUNCTIONS = re.compile(
    r"""(posix|nt)\.(listdir|scandir|[lf]?stat|access|readlink|open|read|_path_(is|exists).*)
    | _?io\.(open|FileIO) | os\.f?walk | glob\.i?glob | linecache\.getlines? | filecmp\.cmp
    | (generic|posix|nt)path\.(l?exists|is(file|dir|link)|get(size|[acm]time)|samefile|realpath)
    | pathlib[\w.]*\.(read\w+|open|exists|is_(file|dir|symlink)|l?stat|iterdir|r?glob|walk|resolve)
    | (gzip|bz2|lzma|codecs|tokenize|shelve|dbm|wave)\.open | _?sqlite3\.connect
    | (gzip|bz2|lzma|zipfile|tarfile)\.\w+File(\.__init__|\.open)? | configparser\.\w+\.read
    | numpy\.(load|loadtxt|fromfile|genfromtxt|memmap)""",
    re.VERBOSE,
)
_UNREPEATABLE = re.compile(
    r"""uuid\.uuid[1467] | secrets\..*
    | (posix|nt)\.(urandom|getrandom|times) | random\.SystemRandom.*
    | (random|numpy\.random|torch)\b.*\.(manual_)?seed | builtins\.input
    | abstract_api\.(load|load_function|CheckpointReader|interop\.from_onnx) | torch\..*\.load
    | importlib\.import_module | builtins\.__import__""",
    re.VERBOSE,
)
_SEEDED = re.compile(
    r"random\.Random|numpy\.random\b.*\.(default_rng|RandomState|SeedSequence|[A-Z]+\d+\w*|Philox)"
)


def package_of(module: object) -> str:
    """The top-level package of the module of this name."""
    return str(module).partition(".")[0]


def is_ours(module: object) -> bool:
    """Whether a module is the library's, or NumPy's. No guards are kept on their names."""
    return is_library(module) or package_of(module) in _BACKENDS


def is_standard(module: object) -> bool:
    """Whether a module is in Python's standard library."""
    file = _file_of(module)
    return package_of(module) in sys.stdlib_module_names and (
        not file or file.startswith(_folders("stdlib", "platstdlib"))
    )


class Followed:
    """The modules whose code the walk enters: the user's own, and packages that use this library.

    The package of the jitted function is followed too, wherever it is installed.
    """

    def __init__(self) -> None:
        self._package: str | None = None
        self._known: dict[str, bool] = {}

    def adopt(self, owner: type | str) -> None:
        """Follow the package of this class or module, if it is the first that is called."""
        name = _module_of(owner)
        if self._package is None and not (is_ours(name) or is_standard(name)):
            self._package = package_of(name)

    def __contains__(self, owner: object) -> bool:
        """Whether a class, or the module of this name, is followed."""
        name = _module_of(owner)
        if name.startswith("namedtuple_"):  # The generated constructor of one.
            return False
        if name not in self._known:
            self._known[name] = not (is_ours(name) or is_standard(name)) and (
                name == "__main__"
                or not _file_of(name).startswith(_folders("purelib", "platlib"))
                or _uses_the_library(vars(sys.modules[name]))
            )
        return self._known[name] or package_of(name) == self._package


def is_built_in(kind: type) -> bool:
    """Whether a class is written in C, and cannot be changed."""
    return bool(kind.__flags__ & _IMMUTABLE_TYPE) or not isinstance(kind.__module__, str)


def _module_of(owner: object) -> str:
    if not isinstance(owner, type):
        return str(owner)
    if is_built_in(owner):
        return "builtins"
    # A class that `exec` or `make_dataclass` has made may name a module that does not have it.
    return "__main__" if owner.__module__ in ("builtins", "types", "abc") else owner.__module__


def _file_of(module: object) -> str:
    namespace = getattr(sys.modules.get(str(module)), "__dict__", {})
    return str(namespace.get("__file__") or "")


@functools.cache
def _folders(*names: str) -> tuple[str, ...]:
    return tuple(map(sysconfig.get_path, names))


def _uses_the_library(namespace: Mapping[str, Any]) -> bool:
    return any(
        package_of(value.__name__ if type(value) is ModuleType else value.__module__)
        == "abstract_api"
        for value in list(namespace.values())
        if type(value) in (ModuleType, type, type(package_of))
    )


def full_name(routine: Any) -> str:
    """The module and the qualified name of a function or a class."""
    owner = getattr(routine, "__self__", None)
    module = getattr(routine, "__module__", None) or type(owner).__module__
    return f"{module}.{getattr(routine, '__qualname__', '')}"


def is_unrepeatable(name: str, has_seed: bool) -> bool:
    """Whether the function of this full name reads a clock, a file or entropy, or sets a seed."""
    patterns = CLOCKS, FILE_FUNCTIONS, _UNREPEATABLE, *([] if has_seed else [_SEEDED])
    return any(pattern.fullmatch(name) for pattern in patterns)


def is_generator(kind: type) -> bool:
    """Whether the objects of a class are generators of random numbers."""
    return any(
        str(base.__module__).startswith("numpy.random")
        or (package_of(base.__module__), base.__name__) in _GENERATORS
        for base in kind.__mro__
    )


def global_generators(module: str) -> list[tuple[str, Any]]:
    """The generators from which the code of a module may draw without being given one, by name."""
    if is_standard(module) or (is_ours(module) and not module.startswith("numpy.random")):
        return []
    found = [("random", random.getstate.__self__)]  # type: ignore[attr-defined]
    if numpys := sys.modules.get("numpy.random.mtrand"):
        found.append(("numpy.random", numpys.get_state.__self__))
    if torch := sys.modules.get("torch"):
        found += [("torch", g) for g in (torch.default_generator, *torch.cuda.default_generators)]
    return [pair for pair in found if package_of(pair[0]) == package_of(module)] or found
