"""Matrix products, `c = a @ b`, by tiles of `c` that fill the vector registers.

A tile has a few rows and a few vectors. For each step along the inner dimension it reads one row of
a *panel* of `b`, and one number for each of its own rows from `a`, wherever that lies. A panel that
several tiles will read is first packed into the stack: transposed and widened, if it has to be.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from abstract_api.backend import DType
from abstract_native._codegen import lanes
from abstract_native._codegen.builder import Function, Reg, Symbol, Variable
from abstract_native._codegen.elements import convert, kind_of
from abstract_native._codegen.machine import Kernel, Machine
from abstract_native._plan.views import Shape

_PANEL_BYTES = 1 << 15
"""A packed panel stays in the first-level cache."""
_TILE_ROWS = 6
_BLOCK_ROWS = 32 * _TILE_ROWS
_ENOUGH_TASKS = 8


class Matrices(NamedTuple):
    """A stack of matrices, as far as the code depends on it."""

    shape: Shape
    strides: Shape
    stored: DType


def stack_offsets(task: Reg, operands: Sequence[Matrices], pointers: Sequence[Reg]) -> list[Reg]:
    """The pointers, moved to the matrices of this number."""
    sizes, moved = operands[0].shape[:-2], list(pointers)
    for axis in reversed(range(len(sizes))):
        if sizes[axis] > 1:
            i = task.binary("urem", sizes[axis]) if math.prod(sizes[:axis]) > 1 else task
            task = task.binary("udiv", sizes[axis])
            moved = [
                p.at(i * (x.strides[axis] * x.stored.numpy.itemsize))
                for p, x in zip(moved, operands, strict=True)
            ]
    return moved


@functools.lru_cache(1024)
def product_kernel(a: Matrices, b: Matrices, c: Matrices, machine: Machine) -> Kernel:
    (m, k), n, dtype = a.shape[-2:], b.shape[-1], c.stored
    size, stack = dtype.numpy.itemsize, math.prod(c.shape[:-2])
    vector = machine.vector_bytes // size
    vectors = math.ceil(n / vector)
    vectors = math.ceil(vectors / math.ceil(vectors / (machine.registers // 8)))
    width, height = vectors * vector, _TILE_ROWS if vectors > 2 or machine.registers < 32 else 8
    b_row, b_column = (stride * b.stored.numpy.itemsize for stride in b.strides[-2:])
    a_row, a_column = (stride * size for stride in a.strides[-2:])

    # With one row of tiles, b is read once, and so best in the order of its memory.
    streams = m <= height and b.strides[-1] == 1 and n > width
    is_packed_already = b.strides[-1] == 1 and b.stored is dtype and abs(b_row) <= 2 * width * size
    depth = 16 if streams else min(_PANEL_BYTES // (width * size), 256)
    panels = math.ceil(n / width)
    group = min(math.ceil(panels / _ENOUGH_TASKS) if m <= height else 1, 64)
    groups = math.ceil(panels / group)
    blocks = max(math.ceil(m / _BLOCK_ROWS), min(_ENOUGH_TASKS // (stack * groups), m // 48))
    block_rows = height * math.ceil(m / blocks / height)
    blocks = math.ceil(m / block_rows)

    fn = Function("product", "ptr", "i64", "i64")
    arguments, start, stop = fn.arguments
    pointers = [arguments.at(8 * i).load("ptr") for i in range(3)]
    packed = fn.allocate(f"[{depth * width * size} x i8]")
    with fn.loop(start, stop) as task:
        first_panel, task = task.binary("urem", groups) * group, task.binary("udiv", groups)
        first_row, task = task.binary("urem", blocks) * block_rows, task.binary("udiv", blocks)
        rows = (m - first_row).intrinsic("smin", block_rows)
        at_a, at_b, at_c = stack_offsets(task, (a, b, c), pointers)
        at_a, at_c = at_a.at(first_row * a_row), at_c.at(first_row * (n * size))

        def panel(j: Reg, level: Reg, columns: int) -> None:
            count = (k - level).intrinsic("smin", depth)
            source, pitch, stored = at_b.at(level * b_row + j * (width * b_column)), b_row, b.stored
            if columns % vector or not (streams or is_packed_already):
                pack = _packer(columns, vector, b.strides[-1], b.strides[-2] == 1, b.stored, dtype)
                fn.call(pack, [source, packed, count, fn.index(b_row)])
                source, pitch, stored = packed, _padded(columns, vector) * size, dtype
            left, target = at_a.at(level * a_column), at_c.at(j * (width * size))

            def tile(i: Reg, tile_rows: int) -> None:
                places = left.at(i * a_row), source, target.at(i * (n * size))
                pitches = map(fn.index, (a_row, a_column, pitch, n * size))
                symbol = _tile(tile_rows, columns, vector, stored, dtype)
                fn.call(symbol, [*places, count, *pitches, level > 0])

            whole = rows.binary("udiv", height)
            if m >= height:
                with fn.loop(0, whole) as i:
                    tile(i * height, height)
            if m % height:
                with fn.when(whole * height < rows):
                    tile(whole * height, m % height)

        last_panel = (first_panel + group).intrinsic("smin", panels)
        with fn.loop(0, math.ceil(k / depth)) as step, fn.loop(first_panel, last_panel) as j:
            _whole_or_last(j, n, width, functools.partial(panel, j, fn.index(depth) * step))
    cycles = stack * k * math.ceil(n / vector) * max(m, 6) // 2
    return Kernel(fn.finish(), stack * blocks * groups, cycles)


def _whole_or_last(i: Reg, size: int, piece: int, write: Callable[[int], None]) -> None:
    """`write(length)`, for piece `i` of `size`."""
    if size < piece or size % piece == 0:
        write(min(size, piece))
        return
    with i.fn.when(i < size // piece):
        write(piece)
    with i.fn.when(i >= size // piece):
        write(size % piece)


def _padded(columns: int, vector: int) -> int:
    return math.ceil(columns / vector) * vector


@functools.cache
def _tile(rows: int, columns: int, vector: int, stored: DType, dtype: DType) -> Symbol:
    """Adds `count` steps' products to a tile of `c`, or if it is not to `add`, overwrites it."""
    fn = Function("tile", *["ptr"] * 3, *["i64"] * 5, "i1")
    a, b, c, count, a_row, a_column, b_row, c_row, add = fn.arguments
    kind, starts = kind_of(dtype), range(0, columns, vector)
    totals = [[Variable(fn.literal(0, kind, vector)) for _ in starts] for _ in range(rows)]
    lefts = [a.at(a_row * i) for i in range(rows)]
    with fn.loop(0, count) as step:
        row, along = b.at(step * b_row), step * a_column
        rights = [
            convert(lanes.load(row, range(j, j + vector), stored), stored, dtype) for j in starts
        ]
        for left, sums in zip(lefts, totals, strict=True):
            factor = left.at(along).load(kind).splat(vector)
            for right, total in zip(rights, sums, strict=True):
                total.set(factor.fma(right, total.get()))
    parts = [
        (c.at(c_row * i).at(j * dtype.numpy.itemsize), min(vector, columns - j), total)
        for i, sums in enumerate(totals)
        for j, total in zip(starts, sums, strict=True)
    ]
    with fn.when(add):
        for place, width, total in parts:
            total.set(total.get() + place.load(kind, width).resized(vector, 0))
    for place, width, total in parts:
        place.store(total.get().resized(width))
    return fn.finish()


@functools.lru_cache(1024)
def _packer(
    columns: int, vector: int, stride: int, by_column: bool, stored: DType, dtype: DType
) -> Symbol:
    """Copies `count` rows of a panel, whose columns lie `stride` apart. It pads them with zeros."""
    fn = Function("pack", "ptr", "ptr", "i64", "i64")
    source, target, count, b_row = fn.arguments
    size, width = dtype.numpy.itemsize, _padded(columns, vector)
    column_bytes, done = stride * stored.numpy.itemsize, fn.index(0)
    if stride != 1 and by_column:
        whole = count.binary("udiv", vector)
        done = whole * vector

        def squares(j: Reg, taken: int) -> None:
            transposer = _transposer(taken, vector, stored, dtype)
            with fn.loop(0, whole) as i:
                at = source.at(j * (vector * column_bytes) + b_row * vector * i)
                to = target.at((fn.index(width) * i + j) * (vector * size))
                fn.call(transposer, [at, to, fn.index(column_bytes), fn.index(width * size)])

        with fn.loop(0, width // vector) as j:
            _whole_or_last(j, columns, vector, functools.partial(squares, j))
    with fn.loop(done, count) as i:
        row, packed = source.at(i * b_row), target.at(i * (width * size))
        if stride == 1:
            packed.store(
                convert(lanes.load(row, range(columns), stored), stored, dtype).resized(width, 0)
            )
        else:
            packed.store(fn.literal(0, kind_of(dtype), width))
            with fn.loop(0, columns) as j:
                packed.at(j * size).store(
                    convert(lanes.load(row.at(j * column_bytes), [0], stored), stored, dtype)
                )
    return fn.finish()


@functools.cache
def _transposer(taken: int, vector: int, stored: DType, dtype: DType) -> Symbol:
    """Transposes a square, of which only the first `taken` rows exist. The others are zeros."""
    fn = Function("transpose", "ptr", "ptr", "i64", "i64")
    source, target, source_pitch, target_pitch = fn.arguments
    rows = [
        convert(lanes.load(source.at(source_pitch * i), range(vector), stored), stored, dtype)
        for i in range(taken)
    ]
    rows += [fn.literal(0, kind_of(dtype), vector)] * (vector - taken)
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
