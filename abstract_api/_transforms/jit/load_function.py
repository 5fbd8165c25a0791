"""`load_function`: reading a graph that `save` wrote."""

from __future__ import annotations

import os

from abstract_api._core.interfaces import AbstractFunction
from abstract_api._plugins.registry import read_function


def load_function(path: str | os.PathLike[str], /) -> AbstractFunction:
    """The function that `fn.save(path)` wrote. It runs on any backend.

    Nothing in the file is run or imported. A file that is damaged, of a newer version or past the
    limits of the format raises `FormatError`.
    """
    return read_function(path)[0]
