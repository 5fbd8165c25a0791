"""Planning gathers and scatters.

A check of the indices comes first, and raises the usual error. The loops also clamp each index, so
they stay in bounds even if another thread changes it in between.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from abstract_api.backend import LONGEST_PLAIN_SUM, check_indices, dtypes as dt, ir
from abstract_native._plan import views
from abstract_native._plan.items import Axis, HostCall
from abstract_native._plan.ops import COMBINES, rule
from abstract_native._plan.views import View
from abstract_native._plan.writer import Writer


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
    """The view that indices of 0 would select, the indices broadcast to it, and their axes."""
    count, lead = len(indices), np.broadcast_shapes(*(index.shape for index in indices))
    shape = *lead, *x.shape[count:]
    first = x._replace(shape=shape, strides=(0,) * len(lead) + x.strides[count:])
    trailing = (0,) * len(x.shape[count:])
    spread = [
        i._replace(shape=shape, strides=i.broadcast(lead).strides + trailing) for i in indices
    ]
    return first, spread, tuple(zip(x.shape[:count], x.strides[:count], strict=True))


def gather(w: Writer, x: View, indices: Sequence[View]) -> View:
    first, spread, axes = _selection(x if x.buffer.has_memory else w.copy(x), indices)
    result = views.new(first.shape, x.dtype)
    w.statement("copy", [first, *spread], result, gathered=axes)
    return result


def scatter(w: Writer, x: View, updates: View, indices: Sequence[View], **options: Any) -> None:
    """Write `updates` into `x`, in place."""
    first, spread, axes = _selection(x, indices)
    w.statement("copy", [updates, *spread], first, scattered=axes, **options)


@rule("checked_index")
def _checked_index(w: Writer, step: ir.Step, index: View) -> View:
    return index


@rule("gather")
def _gather(w: Writer, step: ir.Step, x: View, *indices: View) -> View:
    return gather(w, x, indices)


@rule("scatter", "scatter_add", "scatter_max")
def _scatter(w: Writer, step: ir.Step, x: View, updates: View, *indices: View) -> View:
    combine, count = COMBINES.get(step.op.name), len(indices)
    lead = np.broadcast_shapes(*(index.shape for index in indices))
    if combine == "add" and x.dtype in dt.FLOATING and math.prod(lead) > LONGEST_PLAIN_SUM:
        if math.prod(x.shape[:count]) <= 2 * math.prod(lead):
            return _accurate_sums(w, x, updates, indices)
        # Updates of the same element share a slot, so the work does not grow with the size of x.
        slots = views.new(x.shape[:count], dt.int64)
        scatter(w, slots, views.iota(lead), indices)
        slot = [gather(w, slots, indices)]
        old = w.reshape(gather(w, x, indices), (math.prod(lead), *x.shape[count:]))
        updates, combine = gather(w, _accurate_sums(w, old, updates, slot), slot), None
    result = w.writable(x)
    scatter(w, result, updates, indices, combine=combine)
    return result


def _accurate_sums(w: Writer, x: View, updates: View, indices: Sequence[View]) -> View:
    """A scatter that adds float32 in float64, and float64 with its rounding errors beside it."""
    if x.dtype is dt.float32:
        sums = w.copy(w.cast(x, dt.float64))
        scatter(w, sums, w.cast(updates, dt.float64), indices, combine="add")
        return w.cast(sums, dt.float32)
    both = views.new((2, *x.shape), dt.float64)
    sums, errors = both.sliced([0]), both.sliced([1])
    w.assign(sums, x, is_part=True)
    w.assign(errors, views.filled(0, dt.float64), is_part=True)
    scatter(w, sums, updates, indices, combine="add", errors_at=x.size)
    # An error is NaN if its sum is not finite, and adding one of 0 would lose the sign of -0.0.
    sizes = w.elementwise("abs", errors)
    is_useful = w.elementwise("greater", sizes, views.filled(0, dt.float64), dtype=dt.bool)
    return w.elementwise("where", is_useful, w.elementwise("add", sums, errors), sums)
