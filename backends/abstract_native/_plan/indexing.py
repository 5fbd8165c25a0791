"""Planning gathers and scatters.

A check of the indices comes first, and raises the usual error. The loops also clamp each index, so
they stay in bounds even if another thread changes it in between.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from abstract_api.backend import LONGEST_PLAIN_SUM, OPS, check_indices, dtypes as dt, ir
from abstract_native._plan import views
from abstract_native._plan.items import Axis, HostCall
from abstract_native._plan.ops import COMBINES, rule
from abstract_native._plan.views import Buffer, View
from abstract_native._plan.writer import Writer

_CHECKED_INDEX = OPS["checked_index"]
_FIRST_INDEX = {OPS["gather"]: 1} | {OPS[f"scatter{kind}"]: 2 for kind in ("", "_add", "_max")}


def ranges_of(step: ir.Step) -> list[tuple[ir.Value, int, bool]]:
    """The step's indices, each with the size of its axis and whether it may be negative."""
    if step.op is _CHECKED_INDEX:
        return [(step.inputs[0], step.params["size"], False)]
    if step.op not in _FIRST_INDEX:
        return []
    pairs = zip(step.inputs[_FIRST_INDEX[step.op] :], step.inputs[0].shape, strict=False)
    return [(index, size, True) for index, size in pairs]


def check_range(w: Writer, index: View, size: int, from_end: bool) -> None:
    """Raise if an element of `index` is out of range. A block checks each only once."""
    key, low = (index, size, from_end), -size * from_end
    is_in_range = not index.size or (index.buffer.is_iota and index.buffer.size <= size)
    if is_in_range or key in w.block.checked:
        return
    w.block.checked.add(key)
    below = w.elementwise("less", index, views.filled(low, dt.int64), dtype=dt.bool)
    above = w.elementwise("greater_equal", index, views.filled(size, dt.int64), dtype=dt.bool)
    is_bad = w.reduce("maximum", range(len(index.shape)), w.elementwise("bitwise_or", below, above))

    def report(found: Any, _: Any) -> tuple[()]:
        check_indices([size], [found], from_end=from_end)
        return ()

    w.add(HostCall([w.in_memory(index), is_bad], [], report, is_bad))


def _selection(x: View, indices: Sequence[View]) -> tuple[View, list[View], tuple[Axis, ...]]:
    """What indices of 0 would select, the indices for each element of that, and their axes."""
    count, lead = len(indices), np.broadcast_shapes(*(index.shape for index in indices))
    shape = *lead, *x.shape[count:]
    first = x._replace(shape=shape, strides=(0,) * len(lead) + x.strides[count:])
    trailing = (0,) * len(x.shape[count:])
    spread = [
        i._replace(shape=shape, strides=i.broadcast(lead).strides + trailing) for i in indices
    ]
    return first, spread, tuple(zip(x.shape[:count], x.strides[:count], strict=True))


def _gather(w: Writer, x: View, indices: Sequence[View]) -> View:
    first, spread, axes = _selection(x if x.buffer.has_memory else w.copy(x), indices)
    result = views.new(first.shape, x.dtype)
    w.statement("copy", [first, *spread], result, gathered=axes)
    return result


def _scatter(
    w: Writer, x: View, updates: View, indices: Sequence[View], combine: str | None
) -> None:
    first, spread, axes = _selection(x, indices)
    w.statement("copy", [updates, *spread], first, scattered=axes, combine=combine)


@rule("checked_index")
def _checked_index(w: Writer, step: ir.Step, index: View) -> View:
    return index


@rule("gather")
def _plan_gather(w: Writer, step: ir.Step, x: View, *indices: View) -> View:
    return _gather(w, x, indices)


@rule("scatter", "scatter_add", "scatter_max")
def _plan_scatter(w: Writer, step: ir.Step, x: View, updates: View, *indices: View) -> View:
    combine = COMBINES.get(step.op.name)
    if combine == "add" and x.dtype is dt.float32 and is_long_sum(step.signature.inputs[2:]):
        updates, combine = _totals(w, x, updates, indices), None
    result = w.writable(x)
    _scatter(w, result, updates, indices, combine)
    return result


def is_long_sum(indices: Sequence[Any]) -> bool:
    """Whether more updates could reach one element than may be added in a row."""
    return math.prod(np.broadcast_shapes(*(index.shape for index in indices))) > LONGEST_PLAIN_SUM


def _totals(w: Writer, x: View, updates: View, indices: Sequence[View]) -> View:
    """For each update, what its element of `x` is to become, added up in float64.

    Updates of the same element share a slot, so the work does not grow with the size of `x`.
    """
    lead, count = np.broadcast_shapes(*(index.shape for index in indices)), len(indices)
    slots = views.new(x.shape[:count], dt.int64)
    w.assign(slots, views.filled(0, dt.int64))
    numbers = views.dense(Buffer(dt.int64, math.prod(lead), is_iota=True), lead)
    _scatter(w, slots, numbers, indices, None)
    slot = [_gather(w, slots, indices)]
    old = w.elementwise("astype", _gather(w, x, indices), dtype=dt.float64)
    sums = w.writable(w.reshape(old, (numbers.size, *x.shape[count:])))
    _scatter(w, sums, w.elementwise("astype", updates, dtype=dt.float64), slot, "add")
    return w.elementwise("astype", _gather(w, sums, slot), dtype=dt.float32)
