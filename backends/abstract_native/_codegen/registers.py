"""Writing a statement on a few elements as a few vector instructions, with no loop and no call."""

from __future__ import annotations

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
                x = elements.apply(
                    s.combine, [x, elements.apply(op, terms, dtype, dtype)], dtype, dtype
                )
    lanes.store(pointer(write.buffer), targets, x, write.dtype)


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
