"""Giving functions and classes a public `__module__`, which is the path that pickle stores.

Private modules are then free to move. Tracebacks and `inspect.getsource` find a function by its
code, and are unaffected. `getsource` finds a class by its module, so ask it for a method instead.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Mapping
from types import FunctionType
from typing import Any, TypeVar, get_type_hints

from abstract_api._support.torch_spellings import explain_spellings

_T = TypeVar("_T")
PICKLED: dict[str, Any] = {}
"""The contents of `abstract_api.pickling`."""


def list_all(module: dict[str, Any]) -> None:
    """Set `__all__` to a module's globals that have no underscore."""
    module["__all__"] = sorted(name for name in module if name[0] != "_")


def export_all(package: dict[str, Any]) -> None:
    """Like `list_all`, and publish them too."""
    explain_spellings(package)
    list_all(package)
    publish(package["__name__"], package)


def publish(module: str, names: Mapping[str, Any]) -> None:
    """Make `module` the home of those among `names` that a private module defines."""
    for name, value in names.items():
        is_own_name = getattr(value, "__qualname__", None) == name and name[0] != "_"
        # Pickles name a context by its device and never by its class, so the interfaces stay put.
        if is_own_name and "._" in value.__module__ and not hasattr(value, "classof"):
            _set_module(value, module)


def pickled(value: _T) -> _T:
    """Put a function or a class that users never name in `abstract_api.pickling`, for good."""
    named: Any = value
    named.__qualname__ = named.__name__.lstrip("_")
    _set_module(value, "abstract_api.pickling")
    PICKLED[named.__qualname__] = value
    return value


def _set_module(value: Any, module: str) -> None:
    if isinstance(value, type):
        # Afterwards, annotations would be looked up in a module that lacks their names.
        with contextlib.suppress(NameError, TypeError):  # Some are for type checkers alone.
            if annotated := inspect.get_annotations(value):
                hints = get_type_hints(value)
                value.__annotations__ = {name: hints[name] for name in annotated}
        for member in vars(value).values():
            if type(member) is FunctionType and member.__module__ == value.__module__:
                member.__module__ = module
    elif annotate := getattr(value, "__annotate__", None):
        annotate.__module__ = module  # From Python 3.14, `functools.wraps` hands it to wrappers.
    value.__module__ = module
