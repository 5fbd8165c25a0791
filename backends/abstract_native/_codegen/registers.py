"""Writing a statement on a few elements as a few vector instructions, with no loop and no call."""

from __future__ import annotations

import itertools
from collections.abc import Callable

from abstract_api.backend import dtypes as dt
from abstract_native._codegen import elements, lanes
from abstract_native._codegen.accumulators import across_lanes
from abstract_native._codegen.builder import Function, Reg
from abstract_native._plan.items import Statement
from abstract_native._plan.views import Buffer, View

_IN_C_LIBRARY = frozenset(["cos", "exp", "log", "pow", "sin"])


def write_statement(fn: Function, s: Statement, pointer: Callable[[Buffer], Reg]) -> None:
    """`pointer(buffer)` gives where a buffer's memory starts."""
    if s.gathered or s.scattered:
        _write_indexed(fn, s, pointer)
        return
    (write,), dtype = s.writes, s.reads[-1].dtype
    op = "multiply" if s.op == "dot" else s.op
    inner = [i for i, flag in enumerate(s.reduced) if flag]
    outer = [i for i in range(len(s.shape)) if i not in inner]
    targets = write.permuted(outer).offsets()
    offsets = [view.permuted(inner + outer).offsets() for view in s.reads]

    def operands(part: slice) -> list[Reg]:
        return [
            _read(fn, view, at[part], pointer) for view, at in zip(s.reads, offsets, strict=True)
        ]

    if s.combine is None or len(targets) == 1:
        given = operands(slice(None))
        # For one number, the C library's tables are quicker than a series, and need no compiling.
        is_call = len(offsets[0]) == 1 and dtype is dt.float64 and op in _IN_C_LIBRARY
        if is_call and not (op == "pow" and given[1].number in elements.SIMPLE_POWERS):
            x = fn.call(op, [x.lane(0) for x in given], "double").splat(1)
        else:
            x = elements.apply(op, given, dtype, write.dtype)
        x = across_lanes(x, s.combine, dtype) if s.combine else x
    else:
        count = len(targets)
        x = elements.apply(op, operands(slice(count)), dtype, dtype)
        for start in range(count, len(offsets[0]), count):
            terms = operands(slice(start, start + count))
            if s.op == "dot" and x.is_float:
                x = terms[0].fma(terms[1], x)
            else:
                x = elements.TABLES[dtype][s.combine](x, elements.apply(op, terms, dtype, dtype))
    lanes.store(pointer(write.buffer), targets, x, write.dtype)


def _write_indexed(fn: Function, s: Statement, pointer: Callable[[Buffer], Reg]) -> None:
    """A gather or a scatter, by runs of elements that have the same indices and differ in place."""
    (source, *indices), (write,) = s.reads, s.writes
    sources, targets = source.offsets(), write.offsets()
    keys = list(zip(*(index.offsets() for index in indices), strict=True))
    starts = [0]
    for i in range(1, len(keys)):
        if keys[i] != keys[i - 1] or targets[i] in targets[starts[-1] : i]:
            starts.append(i)
    for start, stop in itertools.pairwise([*starts, len(keys)]):
        found = [
            _read(fn, x, [at], pointer).lane(0) for x, at in zip(indices, keys[start], strict=True)
        ]
        offset = lanes.clamped_offset(found, s.gathered or s.scattered)
        place, run = pointer(write.buffer), slice(start, stop)
        if s.gathered:
            stored = source.buffer.dtype
            at = pointer(source.buffer).at(offset * stored.numpy.itemsize)
            x = elements.convert(lanes.load(at, sources[run], stored), stored, source.dtype)
        else:
            place = place.at(offset * write.dtype.numpy.itemsize)
            x = _read(fn, source, sources[run], pointer)
            if s.combine:
                old = lanes.load(place, targets[run], write.dtype)
                x = elements.TABLES[write.dtype][s.combine](old, x)
        lanes.store(place, targets[run], x, write.dtype)


def _read(fn: Function, view: View, offsets: list[int], pointer: Callable[[Buffer], Reg]) -> Reg:
    buffer = view.buffer
    if buffer.is_iota:
        return fn.indices(offsets)
    if buffer.literal is not None:
        x = elements.literal(fn, buffer.literal, buffer.dtype, len(offsets))
    elif buffer.root.in_register:  # Read whole, it stays one register.
        x = lanes.load(pointer(buffer), range(buffer.size), buffer.dtype).shuffle(offsets)
    else:
        x = lanes.load(pointer(buffer), offsets, buffer.dtype)
    return elements.convert(x, buffer.dtype, view.dtype)
