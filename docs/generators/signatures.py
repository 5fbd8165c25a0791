"""A Griffe extension that makes the signatures of the reference the ones that a caller needs."""

from __future__ import annotations

import inspect
import pkgutil
import re
from pathlib import Path
from typing import Any

import griffe

PINNED = Path(__file__).resolve().parents[2] / "tests/project/public_names.txt"


class Signatures(griffe.Extension):
    def on_package(self, *, pkg: griffe.Module, **kwargs: Any) -> None:
        pinned = PINNED.read_text("utf-8")
        for path, is_called in re.findall(rf"^({pkg.name}\.[\w.]+)(\(?)", pinned, re.M):
            found = pkg.modules_collection[path]
            found = found.final_target if found.is_alias else found
            if found.is_attribute:
                found.annotation = _written_out(found.annotation, found.module)
            if found.is_class and is_called:
                found = _constructor(found, pkgutil.resolve_name(path))
            if found.is_function:
                found.returns = _written_out(found.returns, found.module)
                for p in found.parameters:
                    p.annotation = _written_out(p.annotation, found.module)
                    p.default = _written_out(p.default, found.module)


def _constructor(cls: griffe.Class, value: type) -> Any:
    """The source does not show one that is inherited, or that `nn.Module` generates."""
    written = cls.members.get("__init__")
    if written is None or not (written.is_function and written.lineno):
        parameters = map(_parameter, inspect.signature(value).parameters.values())
        init = griffe.Function("__init__", parameters=griffe.Parameters(*parameters))
        cls.set_member("__init__", init)
    return cls.members["__init__"]


def _parameter(p: inspect.Parameter) -> griffe.Parameter:
    annotation = getattr(p.annotation, "__forward_arg__", p.annotation)
    default = re.sub(r".*(<|frozenset).*", "...", repr(p.default))
    return griffe.Parameter(
        p.name,
        annotation=annotation if isinstance(annotation, str) else None,
        kind=griffe.ParameterKind(p.kind.description),
        default=None if p.default is p.empty else default,
    )


def _written_out(expression: Any, module: griffe.Module) -> Any:
    """An annotation or a default, with the private names of its module replaced by their values."""

    def value_of(name: re.Match[str]) -> str:
        value = getattr(module.members.get(name[0]), "value", None)
        is_opaque = value is None or str(value).startswith(("TypeVar", "ParamSpec"))
        return name[0] if is_opaque else str(_written_out(value, module))

    text = re.sub(r"(?<![\w.])_[A-Z]\w+", value_of, str(expression))
    # Text has no links, and Griffe would link Python's `bool` to the dtype.
    return expression if text == str(expression) and "bool" not in text else text
