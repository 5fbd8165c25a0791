"""The pieces of text that the text form and DOT have in common."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from typing import TypeAlias

import numpy as np

from abstract_api.backend import AbstractFunction
from abstract_api.rtti import isa
from abstract_graph._view import Operation

Lines: TypeAlias = "Iterator[str | Lines]"
"""Lines of text, with the lines of a subgraph in place of one."""

_PLAIN_NAME = re.compile(r"[\w.<>]+")
_MOST_ELEMENTS = 6


def indented(lines: Lines) -> Iterator[str]:
    """Each line, indented by its depth. Subgraphs may nest deeper than Python recurses."""
    stack = [lines]
    while stack:
        line = next(stack[-1], None)
        if line is None:
            stack.pop()
        elif isinstance(line, str):
            yield "  " * (len(stack) - 1) + line
        else:
            stack.append(line)


def show_name(name: str) -> str:
    """A name, in quotes if it could pass for anything else."""
    return name if _PLAIN_NAME.fullmatch(name) else repr(name)


def show_source(operation: Operation) -> str:
    """Where an operation was traced, without the folder."""
    return str(operation.source._replace(file=os.path.basename(operation.source.file)))


def subgraphs(operation: Operation) -> dict[str, AbstractFunction]:
    """The attributes of an operation that hold a function, by name."""
    return {name: x for name, x in operation.attrs.items() if isa(x, AbstractFunction)}


def show_attrs(operation: Operation) -> list[str]:
    """`name=value` for each attribute that is neither a subgraph nor at its default."""
    kinds = operation.signature.op.attrs
    nested = subgraphs(operation)
    shown = {name: _show(value) for name, value in operation.attrs.items() if name not in nested}
    return [f"{name}={text}" for name, text in shown.items() if text != _show(kinds[name].default)]


def _show(value: object) -> str:
    if isinstance(value, np.ndarray):
        shown = [str(element) for element in value.flat[:_MOST_ELEMENTS]]
        if value.size > _MOST_ELEMENTS:
            shown[_MOST_ELEMENTS // 2 :] = ["..."]
        return f"[{', '.join(shown)}]" if value.ndim else shown[0]
    if isinstance(value, tuple):
        return f"[{', '.join(map(_show, value))}]"
    if isinstance(value, slice):
        parts = value.start, value.stop, value.step
        return ":".join("" if part is None else str(part) for part in parts).removesuffix(":")
    return "..." if value is Ellipsis else repr(value)
