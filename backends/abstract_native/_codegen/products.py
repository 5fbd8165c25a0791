"""Matrix products, `c = a @ b`, by tiles of `c` that fill the vector registers.

A tile has a few rows and a few vectors. For each step along the inner dimension it reads one row of
a *panel* of `b`, and one number for each of its own rows from `a`, wherever that lies. A panel that
several tiles will read is first packed into the stack: transposed and widened, if it has to be.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from abstract_api.backend import DType
from abstract_native._codegen import lanes
from abstract_native._codegen.builder import Function, Reg, Symbol, Variable
from abstract_native._codegen.elements import convert, kind_of
from abstract_native._codegen.kernel import Kernel, KernelFunction
from abstract_native._codegen.lanes import Lanes
from abstract_native._codegen.machine import Machine
from abstract_native._codegen.panels import Panel, Part, Windows, pack_windows, packer
from abstract_native._plan.views import Shape, View, merged

_PANEL_BYTES = 1 << 15
"""A packed panel stays in the first-level cache."""
_TILE_ROWS = 6
_BLOCK_ROWS = 32 * _TILE_ROWS
_ENOUGH_TASKS = 8
_FEW_ROWS = 64
_FEWEST_GENERAL_CYCLES = 2000
_FEWEST_PREFETCHED = 1 << 16
_Operand = Literal["a", "b"]


class Matrices(NamedTuple):
    """A stack of matrices, as far as the code depends on it."""

    shape: Shape
    strides: Shape
    stored: DType
    windows: Windows | None = None
    """If given, this says where the rows and columns are, and the last two strides are 0."""


def window_matrices(view: View) -> Matrices:
    """A convolution's windows, viewed as (groups, channels, *window, batch, *positions)."""
    halves = slice(1, middle := (len(view.shape) + 1) // 2), slice(middle, None)
    shape = view.shape[0], *(math.prod(view.shape[half]) for half in halves)
    windows = Windows(*(merged(view.shape[half], view.strides[half]) for half in halves))
    return Matrices(shape, (view.strides[0], 0, 0), view.buffer.dtype, windows)


def stack_offsets(
    fn: KernelFunction, task: Reg, operands: Sequence[Matrices], pointers: Sequence[Reg]
) -> list[Reg]:
    """The pointers, each moved to matrix number `task` of its stack."""
    sizes, moved = operands[0].shape[:-2], list(pointers)
    for axis in reversed(range(len(sizes))):
        if sizes[axis] > 1:
            task, i = fn.divmod(task, sizes[axis]) if math.prod(sizes[:axis]) > 1 else (task, task)
            moved = [
                p.at(i * fn.number(x.strides[axis] * x.stored.numpy.itemsize))
                for p, x in zip(moved, operands, strict=True)
            ]
    return moved


class _Tiling(NamedTuple):
    """How a product is cut up. A task is a block of rows by a group of panels."""

    height: int
    width: int
    depth: int
    """How many steps along the inner dimension a panel has."""
    block_rows: int
    group: int
    packs: bool
    """If not, a panel of whole vectors is read where it lies."""


def _tiling(a: Matrices, b: Matrices, dtype: DType, machine: Machine) -> _Tiling:
    m, n, size, stack = a.shape[-2], b.shape[-1], dtype.numpy.itemsize, math.prod(a.shape[:-2])
    vector = machine.vector_bytes // size
    vectors = math.ceil(n / vector)
    vectors = math.ceil(vectors / math.ceil(vectors / (machine.registers // 8)))
    width, height = vectors * vector, _TILE_ROWS if vectors > 2 or machine.registers < 32 else 8
    # With one row of tiles, b is read once, and so best in the order of its memory.
    streams = m <= height and b.strides[-1] == 1 and n > width
    is_packed_already = b.strides[-1] == 1 and b.stored is dtype and abs(b.strides[-2]) <= 2 * width
    depth = 16 if streams else min(_PANEL_BYTES // (width * size), 256)
    panels = math.ceil(n / width)
    group = min(math.ceil(panels / _ENOUGH_TASKS) if m <= height else 1, 64)
    groups = math.ceil(panels / group)
    blocks = max(math.ceil(m / _BLOCK_ROWS), min(_ENOUGH_TASKS // (stack * groups), m // 48))
    block_rows = height * math.ceil(m / blocks / height)
    return _Tiling(height, width, depth, block_rows, group, not (streams or is_packed_already))


def _prefetched(a: Matrices, b: Matrices, tiling: _Tiling) -> _Operand | None:
    """The operand that the tiles would wait for, as weights that are read only a few times."""
    (m, k), n = a.shape[-2:], b.shape[-1]
    if m <= _FEW_ROWS and b.strides[-2:] == (1, k) and k * n >= _FEWEST_PREFETCHED:
        return "b"
    # Tiles jump between short pieces of long rows, which the processor does not foresee.
    return "a" if a.strides[-1] == 1 and k >= tiling.depth and m * k >= _FEWEST_PREFETCHED else None


@functools.lru_cache(1024)
def product_kernel(a: Matrices, b: Matrices, c: Matrices, machine: Machine) -> Kernel:
    (m, k), n, dtype = a.shape[-2:], b.shape[-1], c.stored
    size, stack = dtype.numpy.itemsize, math.prod(c.shape[:-2])
    vector, tiling = machine.vector_bytes // size, _tiling(a, b, dtype, machine)
    panels, blocks = math.ceil(n / tiling.width), math.ceil(m / tiling.block_rows)
    groups = math.ceil(panels / tiling.group)
    cycles = stack * k * math.ceil(n / vector) * max(m, 6) // 2

    is_general = bool(b.windows) or cycles >= _FEWEST_GENERAL_CYCLES
    fn = KernelFunction("product", 3, is_general)
    height, width, depth, block_rows, group = map(fn.number, tiling[:5])
    b_row, b_column = (fn.number(s * b.stored.numpy.itemsize) for s in b.strides[-2:])
    a_row, a_column, c_row = (fn.number(s * size) for s in (*a.strides[-2:], n))
    packed = fn.allocate(f"[{_PANEL_BYTES} x i8]")

    prefetched = _prefetched(a, b, tiling)

    def helpers(columns: int) -> list[Reg]:
        """For a panel: its columns, its pitch or 0, its packer, and its whole and last tiles."""
        form = Panel(math.ceil(columns / vector), vector, bool(columns % vector))
        packs = tiling.packs or form.is_ragged
        stored, heights = dtype if packs else b.stored, (min(m, tiling.height), m % tiling.height)
        tiles = [_tile(rows or tiling.height, form, stored, dtype, prefetched) for rows in heights]
        unit_axis = next((axis for axis in (-1, -2) if b.strides[axis] == 1), None)
        pack = packer(form, unit_axis, b.stored, dtype) if packs else tiles[0]
        numbers = columns, form.vectors * vector * size * packs
        return [*map(fn.number, numbers), *map(fn.helper, (pack, *tiles))]

    ordinary, last = helpers(min(n, tiling.width)), helpers((n - 1) % tiling.width + 1)
    with fn.loop(fn.start_task, fn.stop_task) as task:
        task, first_panel = fn.divmod(task, groups)
        task, first_row = fn.divmod(task, blocks)
        first_panel, first_row = first_panel * group, first_row * block_rows
        rows = (fn.number(m) - first_row).intrinsic("smin", block_rows)
        at_a, at_b, at_c = stack_offsets(fn, task, (a, b, c), list(map(fn.array, range(3))))
        last_panel = (first_panel + group).intrinsic("smin", fn.number(panels))
        steps = fn.number(math.ceil(k / tiling.depth))
        with fn.loop(0, steps) as step, fn.loop(first_panel, last_panel) as j:
            is_last, level = j.equals(fn.number(panels - 1)), depth * step
            columns, pitch, pack, whole_tile, last_tile = map(is_last.select, last, ordinary)
            count = (fn.number(k) - level).intrinsic("smin", depth)
            source, is_packed = at_b.at(level * b_row + j * width * b_column), pitch > 0
            if b.windows:
                part = Part(level, count, j * width, columns, pitch)
                pack_windows(fn, b.windows, part, at_b, packed, vector, b.stored, dtype)
            else:
                with fn.when(is_packed):
                    fn.call(pack, [source, packed, count, columns, b_row, b_column])
            source, pitch = is_packed.select(packed, source), is_packed.select(pitch, b_row)
            # If the columns of b are dense, this is as far through the next panel's memory.
            coming = at_b.at(((j + 1) * b_column + level * b_row) * width)
            done = Variable(fn.index(0))
            with fn.forever() as end:
                i, left = first_row + done.get(), rows - done.get()
                fn.jump(end, left <= 0)
                places = (
                    at_a.at(i * a_row + level * a_column),
                    source,
                    at_c.at(i * c_row + j * width * size),
                )
                sizes = count, columns, a_row, a_column, pitch, c_row
                ahead = coming.at((done.get() > 0).select(count * 128, 0))
                tile = (left < height).select(last_tile, whole_tile)
                fn.call(tile, [*places, ahead, *sizes, level > 0])
                done.set(done.get() + height)
    return fn.kernel(stack * blocks * groups, cycles)


@functools.cache
def _tile(
    rows: int, panel: Panel, stored: DType, dtype: DType, prefetched: _Operand | None
) -> Symbol:
    """Multiplies `count` steps for one tile of `c`. With `add`, it adds to what is there."""
    fn = Function("tile", *["ptr"] * 4, *["i64"] * 6, "i1")
    a, b, c, ahead, count, columns, a_row, a_column, b_row, c_row, add = fn.arguments
    kind, vector, masks = kind_of(dtype), panel.lanes, panel.masks(columns)
    totals = [[Variable(fn.literal(0, kind, vector)) for _ in masks] for _ in range(rows)]
    lefts = [a.at(a_row * i) for i in range(rows)]
    with fn.loop(0, count) as step:
        row, along = b.at(step * b_row), step * a_column
        coming = []
        if prefetched == "b":
            coming = [ahead.at(step * 128 + line) for line in (0, 64)]
        elif prefetched == "a":  # Each of the next tile's rows in turn.
            coming = [a.at(((step & 7) + rows) * a_row + along)]
        for place in coming:
            fn.call("llvm.prefetch.p0", [place, *(fn.literal(n, "i32") for n in (0, 2, 1))])
        rights = [
            convert(lanes.load(row, range(j, j + vector), stored), stored, dtype) for j, _ in masks
        ]
        for left, sums in zip(lefts, totals, strict=True):
            factor = left.at(along).load(kind).splat(vector)
            for right, total in zip(rights, sums, strict=True):
                total.set(factor.fma(right, total.get()))
    parts = [
        (c.at(c_row * i).at(j * dtype.numpy.itemsize), mask, total)
        for i, sums in enumerate(totals)
        for (j, mask), total in zip(masks, sums, strict=True)
    ]
    with fn.when(add):
        for place, mask, total in parts:
            total.set(total.get() + Lanes(dtype, vector, mask=mask).load(place))
    for place, mask, total in parts:
        Lanes(dtype, vector, mask=mask).store(place, total.get())
    return fn.finish()
