"""Solving and factorising small matrices. Each row is one vector on the stack.

A matrix that is singular, not positive definite or not finite gives NaN throughout.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from abstract_native._codegen import lanes
from abstract_native._codegen.builder import Function, Reg, Variable
from abstract_native._codegen.elements import kind_of
from abstract_native._codegen.kernel import Kernel, KernelFunction
from abstract_native._codegen.products import Matrices, stack_offsets


class _Rows:
    """A copy of a matrix, or of several side by side."""

    def __init__(self, fn: Function, parts: Sequence[tuple[Reg, Matrices]]) -> None:
        dtype = parts[0][1].stored
        self.count, columns = parts[0][1].shape[-2], sum(x.shape[-1] for _, x in parts)
        self.width, self._size = 1 << (columns - 1).bit_length(), dtype.numpy.itemsize
        self._kind = kind_of(dtype)
        self._memory = fn.allocate(f"[{self.count * self.width * self._size} x i8]")
        self.is_bad = Variable(fn.literal(0, "i1"))
        with fn.loop(0, self.count) as i:
            row, start = fn.literal(0, self._kind, self.width), 0
            for pointer, x in parts:
                size, stride = x.shape[-1], x.strides[-1]
                at = pointer.at(i * (x.strides[-2] * self._size))
                part = lanes.load(at, [j * stride for j in range(size)], dtype)
                if not start:
                    self.spoil((~(abs(part) < math.inf)).any())
                taken = [
                    self.width + j - start if 0 <= j - start < size else j
                    for j in range(self.width)
                ]
                row, start = row.shuffle(taken, part.resized(self.width)), start + size
            self[i] = row

    def spoil(self, condition: Reg) -> None:
        """If `condition` holds, make `checked` give NaN from now on."""
        self.is_bad.set(self.is_bad.get() | condition)

    def element(self, i: Reg, j: Reg) -> Reg:
        return self._memory.at((i * self.width + j) * self._size).load(self._kind)

    def __getitem__(self, i: Reg) -> Reg:
        return self._memory.at(i * (self.width * self._size)).load(self._kind, self.width)

    def __setitem__(self, i: Reg, row: Reg) -> None:
        self._memory.at(i * (self.width * self._size)).store(row)

    def subtract(self, i: Reg, factor: Reg, row: Reg) -> None:
        self[i] = (-factor).splat(self.width).fma(row, self[i])

    def checked(self, x: Reg) -> Reg:
        return self.is_bad.get().select(math.nan, x)


def _eliminate(fn: Function, rows: _Rows, pivots: Reg | None = None) -> None:
    """Gaussian elimination with partial pivoting. A pivot is written negated if it took a swap."""
    with fn.loop(0, rows.count) as k:
        best, largest = Variable(k), Variable(abs(rows.element(k, k)))
        with fn.loop(k + 1, rows.count) as i:
            size = abs(rows.element(i, k))
            is_larger = size > largest.get()
            best.set(is_larger.select(i, best.get()))
            largest.set(is_larger.select(size, largest.get()))
        chosen = best.get()
        pivot, row = rows.element(chosen, k), rows[chosen]
        rows[chosen], rows[k] = rows[k], row
        if pivots is None:
            rows.spoil(pivot.equals(0))
        else:
            signed = chosen.equals(k).select(pivot, -pivot)
            pivots.at(k * (8 if pivot.kind == "double" else 4)).store(rows.checked(signed))
        with fn.when(pivot.differs(0)), fn.loop(k + 1, rows.count) as i:
            rows.subtract(i, rows.element(i, k) / pivot, row)


def _solve(fn: Function, rows: _Rows, result: Reg, matrices: Matrices) -> None:
    _eliminate(fn, rows)
    n, columns = matrices.shape[-2:]
    with fn.loop(0, n) as from_end:
        k = (n - 1) - from_end
        row = rows[k] / rows.element(k, k).splat(rows.width)
        solved = row.shuffle(range(n, n + columns))
        result.at(k * (columns * matrices.stored.numpy.itemsize)).store(rows.checked(solved))
        # Zeros on the left keep the rest of the triangle as it is.
        row = row.shuffle([rows.width if j < n else j for j in range(rows.width)], row.like(0))
        with fn.loop(0, k) as i:
            rows.subtract(i, rows.element(i, k), row)


def _cholesky(fn: Function, rows: _Rows, result: Reg, matrices: Matrices) -> None:
    """`rows` is the transposed matrix, and becomes the upper factor."""
    n, size = rows.count, matrices.stored.numpy.itemsize
    with fn.loop(0, n) as k:
        diagonal = rows.element(k, k)
        rows.spoil(~(diagonal > 0))
        row = rows[k] / diagonal.intrinsic("sqrt").splat(rows.width)
        rows[k] = row = (fn.indices(range(rows.width)) < k.splat(rows.width)).select(0, row)
        with fn.loop(k + 1, n) as i:
            rows.subtract(i, rows.element(k, i), row)
    with fn.loop(0, n) as k:
        column = rows.checked(rows[k].resized(n))
        lanes.store(result.at(k * size), range(0, n * n, n), column, matrices.stored)


def _householder(fn: Function, rows: _Rows, result: Reg, matrices: Matrices) -> None:
    """`rows` is `[a, identity]`, and becomes `[r, q.T]`, with the signs that LAPACK gives."""
    m, columns = matrices.shape[-2:]
    lanes_at = fn.indices(range(rows.width))
    with fn.loop(0, min(m - 1, columns - m)) as k:
        first = rows.element(k, k)
        scale, squares = Variable(first.like(0)), Variable(first.like(0))
        with fn.loop(k + 1, m) as i:
            scale.set(scale.get().intrinsic("maxnum", abs(rows.element(i, k))))
        with fn.when(scale.get() > 0):
            unit = scale.get().intrinsic("maxnum", abs(first))
            with fn.loop(k, m) as i:
                x = rows.element(i, k) / unit
                squares.set(x.fma(x, squares.get()))
            norm = squares.get().intrinsic("sqrt").intrinsic("copysign", first)
            head = first / unit + norm
            # The reflection is I - (head / norm) v v.T, where v starts with 1.
            total = Variable(rows[k])
            with fn.loop(k + 1, m) as i:
                v = rows.element(i, k) / unit / head
                total.set(v.splat(rows.width).fma(rows[i], total.get()))
            is_done = lanes_at <= k.splat(rows.width)
            change = is_done.select(0, total.get() * (head / norm).splat(rows.width))
            with fn.loop(k + 1, m) as i:
                rows.subtract(i, rows.element(i, k) / unit / head, change)
                rows[i] = is_done.select(0, rows[i])
            is_diagonal = lanes_at.equals(k.splat(rows.width))
            rows[k] = is_diagonal.select((-norm * unit).splat(rows.width), rows[k] - change)
    with fn.loop(0, m) as i:
        row = rows.checked(rows[i].resized(columns))
        result.at(i * (columns * matrices.stored.numpy.itemsize)).store(row)


@functools.lru_cache(1024)
def factorization_kernel(name: str, *operands: Matrices) -> Kernel:
    """For "solve", "cholesky", "qr" or "pivots". The last of `operands` is the result."""
    fn = KernelFunction(name, len(operands), is_general=False)
    *inputs, output = operands
    if name == "cholesky":
        (x,) = inputs
        inputs = [x._replace(strides=(*x.strides[:-2], x.strides[-1], x.strides[-2]))]
    with fn.loop(fn.start_task, fn.stop_task) as task:
        pointers = list(map(fn.array, range(len(operands))))
        *sources, result = stack_offsets(fn, task, operands, pointers)
        rows = _Rows(fn, list(zip(sources, inputs, strict=True)))
        if name == "pivots":
            _eliminate(fn, rows, result)
        else:
            method = {"solve": _solve, "cholesky": _cholesky, "qr": _householder}[name]
            method(fn, rows, result, output)
    stack = math.prod(output.shape[:-2])
    return fn.kernel(stack, stack * rows.count**2 * (10 + rows.width))
