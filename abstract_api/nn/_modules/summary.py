"""`summary`: a table of a module's parameters."""

from __future__ import annotations

import math
from typing import Any

from abstract_api._core.dtypes import as_dtype
from abstract_api._core.shapes import format_shape
from abstract_api._support.columns import in_columns
from abstract_api.errors import ArgumentError
from abstract_api.nn._modules.layout import layout_of, leaves_of
from abstract_api.nn._modules.module import Module


def summary(module: Module, /) -> str:
    """A table with a row for each parameter, and the totals, in which a tied one counts once.

    It reads no values, so the leaves may be `TensorSpec`s.
    """
    if not isinstance(module, Module):
        raise ArgumentError(f"summary takes a Module, not a {type(module).__name__}")
    layout, leaves = layout_of(module), leaves_of(module)
    counts = [_count(name, x) for name, x in zip(layout.names, leaves, strict=True)]
    rows = []
    for name, i in layout.index.items():
        row = name, str(as_dtype(leaves[i].dtype)), format_shape(leaves[i].shape)
        if name == layout.names[i]:
            rows.append((*row, f"{counts[i]:,}", "frozen" if i in layout.frozen_leaves else ""))
        else:
            rows.append((*row, "", f"tied to {layout.names[i]}"))
    lines = in_columns(["parameter", "dtype", "shape", "count", ""], rows, ["count"])

    frozen = sum(counts[i] for i in layout.frozen_leaves)
    size = sum(n * as_dtype(x.dtype).numpy.itemsize for n, x in zip(counts, leaves, strict=True))
    totals = (
        f"{type(module).__name__}: {sum(counts):,} parameters, {sum(counts) - frozen:,} trainable, "
        f"{size:,} bytes"
    )
    return "\n".join([*lines, totals])


def _count(name: str, leaf: Any) -> int:
    shape = getattr(leaf, "shape", None)
    if shape is None or not all(isinstance(size, int) for size in shape):
        raise ArgumentError(f"summary: {name} must have a known shape, but is {leaf!r:.80}")
    return math.prod(shape)
