"""Packing a panel of a product's right operand: a few vectors wide, dense, and widened."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from abstract_api.backend import DType
from abstract_native._codegen import lanes
from abstract_native._codegen.builder import Function, Reg, Symbol, Variable
from abstract_native._codegen.elements import convert, kind_of
from abstract_native._codegen.kernel import KernelFunction
from abstract_native._codegen.lanes import MOST_SPREAD, Lanes
from abstract_native._plan.items import Axis


class Panel(NamedTuple):
    """The width of a panel, as far as the code depends on it."""

    vectors: int
    lanes: int
    is_ragged: bool
    """Whether its last vector is not full. The lanes that are left over hold any numbers."""

    def masks(self, columns: Reg) -> list[tuple[int, Reg | None]]:
        """The first column of each vector, and its mask if it needs one."""
        *starts, last = range(0, self.vectors * self.lanes, self.lanes)
        mask = columns.fn.first_lanes(columns - last, self.lanes) if self.is_ragged else None
        return [*((start, None) for start in starts), (last, mask)]


@functools.cache
def packer(panel: Panel, unit_axis: int | None, stored: DType, dtype: DType) -> Symbol:
    """Copies `count` rows of a panel, whose elements are neighbours along `unit_axis`."""
    fn = Function("pack", "ptr", "ptr", *["i64"] * 4)
    source, target, count, columns, b_row, b_column = fn.arguments
    vector, size, done = panel.lanes, dtype.numpy.itemsize, fn.index(0)
    pitch = fn.index(panel.vectors * vector * size)
    if unit_axis == -2:
        whole = count.binary("udiv", vector)
        done, transposer = whole * vector, _transposer(vector, panel.is_ragged, stored, dtype)
        with fn.loop(0, panel.vectors) as j, fn.loop(0, whole) as i:
            at = source.at((j * b_column + i * b_row) * vector)
            to = target.at((j * size + i * pitch) * vector)
            fn.call(transposer, [at, to, b_column, pitch, columns - j * vector])
    with fn.loop(done, count) as i:
        row, packed = source.at(i * b_row), target.at(i * pitch)
        if unit_axis == -1:
            for start, mask in panel.masks(columns):
                x = Lanes(stored, vector, mask=mask).load(row.at(start * stored.numpy.itemsize))
                packed.at(start * size).store(convert(x, stored, dtype))
        else:
            packed.at((panel.vectors - 1) * vector * size).store(
                fn.literal(0, kind_of(dtype), vector)
            )
            with fn.loop(0, columns) as j:
                x = lanes.load(row.at(j * b_column), [0], stored)
                packed.at(j * size).store(convert(x, stored, dtype))
    return fn.finish()


@functools.cache
def _transposer(vector: int, is_ragged: bool, stored: DType, dtype: DType) -> Symbol:
    """Transposes a square. If it is ragged, the last of its `count` rows stands in for the rest."""
    fn = Function("transpose", "ptr", "ptr", *["i64"] * 3)
    source, target, source_pitch, target_pitch, count = fn.arguments
    numbers = [(count - 1).intrinsic("smin", i) if is_ragged else i for i in range(vector)]
    rows = [
        convert(lanes.load(source.at(source_pitch * i), range(vector), stored), stored, dtype)
        for i in numbers
    ]
    # Each round swaps the off-diagonal blocks of one size.
    block = vector // 2
    while block:
        low = [j if j & block == 0 else vector + j - block for j in range(vector)]
        high = [j + block for j in low]
        for i in (i for i in range(vector) if i & block == 0):
            first, second = rows[i], rows[i + block]
            rows[i], rows[i + block] = first.shuffle(low, second), first.shuffle(high, second)
        block //= 2
    for i, row in enumerate(rows):
        target.at(target_pitch * i).store(row)
    return fn.finish()


class Windows(NamedTuple):
    """A matrix whose rows and columns each stand for several axes, as in a convolution."""

    rows: tuple[Axis, ...]
    columns: tuple[Axis, ...]

    def row_offsets(self) -> list[int]:
        offsets = np.zeros((), np.int64)
        for size, stride in self.rows:
            offsets = np.add.outer(offsets, np.arange(size) * stride)
        return offsets.ravel().tolist()


class Part(NamedTuple):
    """The part of a matrix that a panel holds."""

    first_row: Reg
    rows: Reg
    first_column: Reg
    columns: Reg
    pitch: Reg
    """The bytes between its rows once they are packed."""


def pack_windows(
    fn: KernelFunction,
    windows: Windows,
    part: Part,
    source: Reg,
    target: Reg,
    vector: int,
    stored: DType,
    dtype: DType,
) -> None:
    """Copy the columns by runs along their last axis, of at most a vector each."""
    unit, size, (length, stride) = stored.numpy.itemsize, dtype.numpy.itemsize, windows.columns[-1]
    offsets = fn.table([offset * unit for offset in windows.row_offsets()]).at(part.first_row * 8)
    # What the stack held before could be subnormal, and so slow to multiply.
    with fn.when(part.columns * size < part.pitch), fn.loop(0, part.rows) as i:
        target.at((i + 1) * part.pitch - vector * size).store(fn.literal(0, kind_of(dtype), vector))
    done = Variable(fn.index(0))
    with fn.forever() as end:
        column = done.get()
        fn.jump(end, column >= part.columns)
        rest, along = fn.divmod(part.first_column + column, length)
        start = source.at(along * fn.number(stride * unit))
        for extent, step in reversed(windows.columns[:-1]):
            rest, i = fn.divmod(rest, extent)
            start = start.at(i * fn.number(step * unit))
        count = (fn.number(length) - along).intrinsic("smin", part.columns - column)
        mask = fn.first_lanes(count := count.intrinsic("smin", vector), vector)
        if 1 < stride <= MOST_SPREAD:  # Reading what lies between them is quicker than a gather.
            reach = fn.first_lanes((count - 1) * stride + 1, vector * stride)
            run, picked = Lanes(stored, vector * stride, mask=reach), stride
        else:
            step_bytes = None if stride in (0, 1) else fn.number(stride * unit)
            run, picked = Lanes(stored, vector, stride, step_bytes, mask), 1
        with fn.loop(0, part.rows) as i:
            x = run.load(start.at(offsets.at(i * 8).load("i64")))
            x = convert(x.shuffle(range(0, vector * picked, picked)), stored, dtype)
            Lanes(dtype, vector, mask=mask).store(target.at(column * size + i * part.pitch), x)
        done.set(column + count)
