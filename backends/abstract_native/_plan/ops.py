"""How each op is planned. A rule gets a writer, the step and its inputs, and gives the result."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from abstract_api.backend import dtypes as dt, ir
from abstract_native._plan import views
from abstract_native._plan.items import Statement
from abstract_native._plan.views import View
from abstract_native._plan.writer import Writer

Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}
COMBINES = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}
COMBINES |= {"cumulative_sum": "add", "cumulative_prod": "multiply"}
COMBINES |= {"scatter_add": "add", "scatter_max": "maximum"}
"""The elementwise op with which each of these joins two values."""


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def elementwise(w: Writer, step: ir.Step, *inputs: View) -> View:
    return w.elementwise(step.op.name, *inputs, dtype=step.outputs[0].dtype)


@rule("astype")
def _astype(w: Writer, step: ir.Step, x: View) -> View:
    return w.cast(x, step.outputs[0].dtype)


RULES |= {
    "bitcast": elementwise,
    "copy": lambda w, step, x: x,  # Nothing that is still needed is ever written to.
    "reshape": lambda w, step, x: w.reshape(x, step.outputs[0].shape),
    "permute_dims": lambda w, step, x: x.permuted(step.params["axes"]),
    "broadcast_to": lambda w, step, x: x.broadcast(step.outputs[0].shape),
    "slice": lambda w, step, x: x.sliced(step.params["key"]),
}


@rule("full")
def _full(w: Writer, step: ir.Step) -> View:
    (y,) = step.outputs
    with np.errstate(all="ignore"):
        return views.filled(step.params["fill_value"], y.dtype, y.shape)


@rule("iota")
def _iota(w: Writer, step: ir.Step) -> View:
    return views.iota(step.outputs[0].shape)


@rule("concat")
def _concat(w: Writer, step: ir.Step, *parts: View) -> View:
    (y,), axis, start = step.outputs, step.params["axis"], 0
    result = views.new(y.shape, y.dtype, views.best_order(y.shape) if axis else None)
    for part in parts:
        stop = start + part.shape[axis]
        w.assign(result.sliced([*[slice(None)] * axis, slice(start, stop)]), part, is_part=True)
        start = stop
    return result


def update_slice(w: Writer, step: ir.Step, x: View, updates: View, *, is_only_use: bool) -> View:
    """`x[key] += v` reads and writes each element in one pass."""
    key, items = step.params["key"], w.block.items
    old, last = x.sliced(key), items[-1] if items and is_only_use else None
    order = [i for i in updates.axes_by_stride() if updates.shape[i] != 1]
    if not (
        isinstance(last, Statement)
        and last.is_plain
        and not (last.gathered or last.in_registers)
        and updates.shape == old.shape
        and updates.size == updates.buffer.size
        and last.writes[0] == updates.permuted(order)
        and {view for view in last.reads if view.buffer is x.buffer} == {old.permuted(order)}
    ):
        result = w.writable(x)
        w.assign(result.sliced(key), updates)
        return result
    items.pop()
    result = w.writable(x)
    last.writes = [part := result.sliced(key).permuted(order)]
    last.reads = [part if view.buffer is x.buffer else view for view in last.reads]
    items.append(last)
    return result


@rule("sum", "prod", "max", "min")
def _reduce(w: Writer, step: ir.Step, x: View) -> View:
    result = w.reduce(COMBINES[step.op.name], step.params["axis"], x)
    return w.reshape(result, step.outputs[0].shape)


@rule("argmax", "argmin")
def _position(w: Writer, step: ir.Step, x: View) -> View:
    """The least position of an element that is the extreme, or NaN."""
    axes = step.params["axis"]
    extreme = w.reduce(COMBINES[step.op.name.removeprefix("arg")], axes, x)
    is_extreme = w.elementwise("equal", x, extreme, dtype=dt.bool)
    is_nan = w.elementwise("not_equal", x, x, dtype=dt.bool)
    shape = tuple(n if i in axes else 1 for i, n in enumerate(x.shape))
    count = math.prod(shape)
    positions = views.iota(shape)
    is_wanted = w.elementwise("bitwise_or", is_extreme, is_nan)
    chosen = w.elementwise("where", is_wanted, positions, views.filled(count - 1, dt.int64))
    return w.reshape(w.reduce("minimum", axes, chosen), step.outputs[0].shape)


@rule("cumulative_sum", "cumulative_prod")
def _cumulative(w: Writer, step: ir.Step, x: View) -> View:
    result, combine = views.new(x.shape, x.dtype), COMBINES[step.op.name]
    w.statement(
        "copy", [x], result, combine=combine, reduced=[step.params["axis"]], is_running=True
    )
    return result
