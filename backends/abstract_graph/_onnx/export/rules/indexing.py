"""Slices, gathers and scatters. An index out of range makes the model fail."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from abstract_api import Dim
from abstract_api.backend import LONGEST_PLAIN_SUM, OPS, dtypes as dt
from abstract_graph._onnx.export.builder import Expr
from abstract_graph._onnx.export.carriers import HIGHEST, LOWEST, ordered
from abstract_graph._onnx.export.rule_table import Use, lowers
from abstract_graph._onnx.export.rules.cumulative import widened
from abstract_graph._onnx.export.selection import isnan, some, where
from abstract_graph._onnx.export.sizes import Shape, expand, filled, iota, reshape, size, vector

Key = tuple[Any, ...]


def flip(x: Expr, axes: list[int]) -> Expr:
    count = len(axes)
    return x.op("Slice", [-1] * count, [LOWEST] * count, axes, [-1] * count)


def _forwards(entry: slice) -> tuple[Any, Any, int]:
    """The start, stop and step of a slice. One that goes backwards is of the reversed axis.

    Going backwards, ONNX moves a start before the first element onto it, and Python takes nothing.
    """
    step = entry.step or 1
    start, stop = (n if n is None or step > 0 else -1 - n for n in (entry.start, entry.stop))
    limits = 0 if start is None else start, HIGHEST if stop is None else stop, abs(step)
    return tuple(n if isinstance(n, Dim) else max(LOWEST, min(n, HIGHEST)) for n in limits)  # type: ignore[return-value]


def _is_whole(entry: Any, length: int | Dim) -> bool:
    if not isinstance(entry, slice) or (entry.step or 1) != 1:
        return False
    start, stop, _ = _forwards(entry)
    if isinstance(start, Dim) or isinstance(stop, Dim):
        return False
    return bool(start == 0 and stop >= (HIGHEST if isinstance(length, Dim) else length))


def _select(x: Expr, shape: Shape, key: Key) -> Expr:
    """`x[key]` for a key that has an entry for each axis."""
    builder = x.builder
    entries = list(enumerate(entry for entry in key if entry is not None))
    cuts = {a: e for a, e in entries if isinstance(e, slice) and not _is_whole(e, shape[a])}
    if backwards := [axis for axis, entry in cuts.items() if (entry.step or 1) < 0]:
        x = flip(x, backwards)
    if cuts:
        starts, stops, steps = zip(*map(_forwards, cuts.values()), strict=True)
        x = x.op("Slice", vector(builder, starts), vector(builder, stops), list(cuts), list(steps))
    for axis, entry in reversed(entries):
        if not isinstance(entry, slice):
            x = x.op("Gather", size(builder, entry), axis=axis)
    remaining = [entry for entry in key if entry is None or isinstance(entry, slice)]
    added = [axis for axis, entry in enumerate(remaining) if entry is None]
    return x.op("Unsqueeze", added) if added else x


@lowers("slice", exact=True)
def _slice(use: Use, x: Expr, *, key: Key) -> Expr:
    return _select(x, use.shapes[0], key)


@lowers("update_slice", exact=True)
def _update_slice(use: Use, x: Expr, updates: Expr, *, key: Key) -> Expr:
    """The axes up to the last that is cut become one, and the same key picks its positions."""
    builder, shape = use.builder, use.shapes[0]
    head, split = list(key), len(shape)
    while head and head[-1] is not None and _is_whole(head[-1], shape[split - 1]):
        head, split = head[:-1], split - 1
    if not head:
        return expand(updates, shape)
    rows, rest = math.prod(shape[:split]), shape[split:]
    positions = _select(reshape(iota(builder, rows), shape[:split]), shape[:split], tuple(head))
    selected = OPS["slice"].resolve(use.signature.inputs[:1], use.signature.attrs).outputs[0]
    spread = expand(updates, selected.shape)
    written = reshape(x, [rows, *rest]).op("ScatterND", positions.op("Unsqueeze", [-1]), spread)
    return reshape(written, shape)


def _flat_positions(shape: Shape, indices: Sequence[Expr]) -> Expr:
    """Where indices of the first axes fall, once those axes are made one."""
    builder = indices[0].builder
    total = None
    for length, index in zip(shape, indices, strict=False):
        n = size(builder, length)
        wrong = some((index < -n) | (index >= n))
        check = builder.expect(~wrong, f"{builder.origin} has an index out of range")
        position = where(index < 0, index + n, index) + check
        total = position if total is None else total * n + position
    assert total is not None
    return total


@lowers("gather", exact=True)
def _gather(use: Use, x: Expr, *indices: Expr) -> Expr:
    shape, count = use.shapes[0], len(indices)
    if count == 1:
        return x.op("Gather", indices[0])
    rows = reshape(x, [math.prod(shape[:count]), *shape[count:]])
    return rows.op("Gather", _flat_positions(shape, indices))


@lowers("scatter", "scatter_max", exact=True)
@lowers("scatter_add")
def _scatter(use: Use, x: Expr, updates: Expr, *indices: Expr) -> Expr:
    """On matrices, by ScatterElements: the threads of ScatterND race at repeated indices."""
    builder, (shape, update_shape, *_) = use.builder, use.shapes
    rows, width = math.prod(shape[: len(indices)]), math.prod(shape[len(indices) :])
    count = math.prod(update_shape[: len(update_shape) - len(shape) + len(indices)])
    x, updates = reshape(x, [rows, width]), reshape(updates, [count, width])
    positions = reshape(_flat_positions(shape, indices), [count])
    targets = expand(positions.op("Unsqueeze", [1]), [count, width])

    def write(into: Expr, values: Expr, reduction: str) -> Expr:
        return into.op("ScatterElements", targets, values, reduction=reduction)

    if use.signature.op.name == "scatter":
        # ONNX leaves the order of writes open, so all those to one place write the last value.
        slots = filled(builder, [rows], 0, dt.int64)
        last = slots.op("ScatterElements", positions, iota(builder, count), reduction="max")
        result = write(x, updates.op("Gather", last.op("Gather", positions)), "none")
    elif use.signature.op.name == "scatter_add":
        if not isinstance(count, int) or count > LONGEST_PLAIN_SUM:
            x, updates = widened(x), widened(updates)
        result = write(x, updates, "add")
    elif use.dtype in dt.INTEGRAL:
        peaks = write(ordered(x, use.dtype), ordered(updates, use.dtype), "max")
        result = ordered(peaks, use.dtype)
    else:
        nans = write(isnan(x).cast(dt.int64), isnan(updates).cast(dt.int64), "max")
        result = where(nans > 0, math.nan, write(x, updates, "max"))
    return reshape(result, shape)
