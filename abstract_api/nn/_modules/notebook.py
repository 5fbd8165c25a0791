"""A module as HTML for a notebook: a tree that unfolds."""

from __future__ import annotations

import inspect
import math
from collections.abc import Sequence
from html import escape
from typing import Any

from abstract_api.nn._modules.layout import ModuleBase, layout_of, leaves_of
from abstract_api.nn._modules.layout_builder import flatten_one_level

_LONGEST_VALUE = 80


def as_html(module: Any) -> str:
    """Each module is a line with its counts, under which are its fields. No value is read."""
    return f'<div style="font-family: monospace">{_entry("", module, set(), is_open=True)}</div>'


def _entry(name: str, value: Any, frozen: set[int], is_open: bool = False) -> str:
    label = f"{escape(name)}: " if name else ""
    if isinstance(value, ModuleBase):
        layout, leaves = layout_of(value), leaves_of(value)
        frozen = {id(leaves[i]) for i in layout.frozen_leaves}
        total, fixed = _count(leaves), _count([x for x in leaves if id(x) in frozen])
        counts = f" {total:,} parameters" * bool(total) + f", {fixed:,} frozen" * bool(fixed)
        title = f"<b>{escape(type(value).__name__)}</b>{counts}"
        parts = {field: vars(value)[field] for field in layout.fields}
    elif hasattr(value, "shape") and hasattr(value, "dtype"):
        spec = f"{value.dtype}{list(value.shape or ())}" + " frozen" * (id(value) in frozen)
        return f"<div>{label}{escape(spec)}</div>"
    elif (level := flatten_one_level(value)) and any(
        hasattr(x, "shape") or isinstance(x, ModuleBase | tuple | dict) for x in level[1]
    ):
        title, parts = f"{len(level[1])} items", dict(zip(level[0], level[1], strict=True))
    else:
        text = value.__name__ if inspect.isroutine(value) else repr(value)
        return f"<div>{label}{escape(text[:_LONGEST_VALUE])}</div>"
    body = "".join(_entry(step, part, frozen) for step, part in parts.items())
    return (
        f'<details{" open" * is_open}><summary style="display: list-item">{label}{title}</summary>'
        f'<div style="margin-left: 1.5em">{body}</div></details>'
    )


def _count(leaves: Sequence[Any]) -> int:
    shapes = [getattr(x, "shape", None) for x in leaves]
    return sum(math.prod(s) for s in shapes if s is not None and all(type(n) is int for n in s))
