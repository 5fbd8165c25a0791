"""Slices, gathers and scatters. An index out of range makes the model fail."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from abstract_api import Dim
from abstract_api.backend import LONGEST_PLAIN_SUM, OPS, dtypes as dt, ir
from abstract_api.backend.tracing import bounds, same
from abstract_graph._onnx.export.carriers import HIGHEST, LOWEST, ordered
from abstract_graph._onnx.export.expr import Expr
from abstract_graph._onnx.export.rule_table import Use, lowers, made_by
from abstract_graph._onnx.export.rules.sorting import stable_order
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


@lowers("slice", exact=True, half=True)
def _slice(use: Use, x: Expr, *, key: Key) -> Expr:
    return _select(x, use.shapes[0], key)


@lowers("update_slice", exact=True, half=True)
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


def _counts_to(index: ir.Value, length: int | Dim) -> bool:
    """Whether an index is made of `arange(length)`, and so needs no check."""
    while step := made_by(index, "slice", "reshape", "broadcast_to", "add"):
        if step.op.name == "add" and step.inputs[1].fill != 0:
            return False
        index = step.inputs[0]
    return bool(made_by(index, "iota")) and same(index.shape[0], length)


def _flat_positions(use: Use, indices: Sequence[Expr]) -> Expr:
    """Where indices of the first axes fall, once those axes are made one."""
    builder, values = use.builder, use.step.inputs[-len(indices) :]
    total = None
    for length, index, value in zip(use.shapes[0], indices, values, strict=False):
        n, position = size(builder, length), index
        if not _counts_to(value, length):
            wrong = some((index < -n) | (index >= n))
            check = builder.expect(~wrong, f"{builder.origin} has an index out of range")
            position = where(index < 0, index + n, index) + check
        total = position if total is None else total * n + position
    assert total is not None
    return total


@lowers("gather", exact=True, half=True)
def _gather(use: Use, x: Expr, *indices: Expr) -> Expr:
    shape, count = use.shapes[0], len(indices)
    if count == 1:
        return x.op("Gather", indices[0])
    rows = reshape(x, [math.prod(shape[:count]), *shape[count:]])
    return rows.op("Gather", _flat_positions(use, indices))


@lowers("scatter", "scatter_max", exact=True)
@lowers("scatter_add")
def _scatter(use: Use, x: Expr, updates: Expr, *indices: Expr) -> Expr:
    """On matrices, by ScatterElements: the threads of ScatterND race at repeated indices."""
    builder, (shape, update_shape, *_) = use.builder, use.shapes
    rows, width = math.prod(shape[: len(indices)]), math.prod(shape[len(indices) :])
    count = math.prod(update_shape[: len(update_shape) - len(shape) + len(indices)])
    x, updates = reshape(x, [rows, width]), reshape(updates, [count, width])
    positions = reshape(_flat_positions(use, indices), [count])
    targets = expand(positions.op("Unsqueeze", [1]), [count, width])

    def write(into: Expr, values: Expr, reduction: str) -> Expr:
        builder.require(16 if reduction == "add" else 18)
        return into.op("ScatterElements", targets, values, reduction=reduction)

    if use.signature.op.name == "scatter":
        # ONNX leaves the order of writes open, so all those to one place write the last value.
        last = _last_writers(positions, count, rows).op("Gather", positions)
        result = x.op("ScatterElements", targets, updates.op("Gather", last))
    elif use.signature.op.name == "scatter_add":
        result = write(x, updates, "add")
        if x.dtype is dt.float32 and bounds(count)[1] > LONGEST_PLAIN_SUM:
            plain, ones = result, filled(builder, [count], 1, dt.int64)
            terms = filled(builder, [rows], 0, dt.int64).op(
                "ScatterElements", positions, ones, reduction="add"
            )
            (result,) = builder.branch(
                some(terms > LONGEST_PLAIN_SUM),
                [x.dtype],
                lambda: [_in_fixed_point(x, targets, updates, plain)],
                lambda: [plain],
            )
    elif use.dtype in dt.INTEGRAL:
        peaks = write(ordered(x, use.dtype), ordered(updates, use.dtype), "max")
        result = ordered(peaks, use.dtype)
    else:
        nans = write(isnan(x).cast(dt.int64), isnan(updates).cast(dt.int64), "max")
        result = where(nans > 0, math.nan, write(x, updates, "max"))
    return reshape(result, shape)


def _last_writers(positions: Expr, count: int | Dim, rows: int | Dim) -> Expr:
    """For each row, the number of the last of `positions` that is that row."""
    builder = positions.builder
    slots = filled(builder, [rows + 1], 0, dt.int64)
    if builder.opset >= 18:
        return slots.op("ScatterElements", positions, iota(builder, count), reduction="max")
    # Without a reduction, all but the last of each sorted run write to a spare slot.
    order = stable_order(positions, [count], 0)
    runs = positions.op("Gather", order)
    following = runs.op("Concat", [-1], axis=0).op("Slice", [1], [HIGHEST])
    return slots.op("ScatterElements", where(runs.equals(following), -1, runs), order)


def _in_fixed_point(x: Expr, targets: Expr, updates: Expr, plain: Expr) -> Expr:
    """`plain` without its rounding errors: the terms of each sum are scaled and added as int64."""

    def total(into: Expr, values: Expr) -> Expr:
        return into.op("ScatterElements", targets, values, reduction="add")

    sizes = total(abs(x), abs(updates))
    exponents = (sizes.op("Log") / math.log(2)).op("Ceil").op("Clip", -126, 127)
    units = x.like(2).op("Pow", exponents)

    def fixed(values: Expr, unit: Expr) -> Expr:
        scaled = values / unit * 2.0**50
        return where(abs(scaled) < math.inf, scaled, 0).cast(dt.int64)

    sums = total(fixed(x, units), fixed(updates, units.op("GatherElements", targets)))
    return where(abs(plain) < math.inf, sums.cast(x.dtype) * 2.0**-50 * units, plain)
