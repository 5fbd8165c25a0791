"""Planning matrix products, and the factorisations of small matrices."""

from __future__ import annotations

import math

import numpy as np

from abstract_api.backend import dtypes as dt, ir
from abstract_native._plan import views
from abstract_native._plan.items import Routine
from abstract_native._plan.ops import rule
from abstract_native._plan.views import FEW, View
from abstract_native._plan.writer import Writer

LARGEST_ORDER = 32
"""Larger matrices are factorised by the backend."""
_ALL = slice(None)
# A longer inner dimension is cut into pieces, whose products are added with extra digits.
_PIECE = 2048
LONGEST_UNCUT = 32 * _PIECE
"""An inner dimension past this is always cut. A shorter one is only if the result is small."""


def _transposed(x: View) -> View:
    rank = len(x.shape)
    return x.permuted([*range(rank - 2), rank - 1, rank - 2])


def _along(x: View, axis: int, key: slice | None) -> View:
    """`x` sliced along a negative `axis`, or for None, with a new axis that ends up there."""
    return x.sliced([*[_ALL] * (len(x.shape) + axis + (key is None)), key])


@rule("matmul")
def _matmul(w: Writer, step: ir.Step, a: View, b: View) -> View:
    a = a.sliced([None]) if len(a.shape) == 1 else a
    b = b.sliced([_ALL, None]) if len(b.shape) == 1 else b
    return w.reshape(product(w, a, b), step.outputs[0].shape)


def product(w: Writer, a: View, b: View) -> View:
    (m, k), n = a.shape[-2:], b.shape[-1]
    stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    if n == 1 and m > 1:
        return _transposed(product(w, _transposed(b), _transposed(a)))
    if math.prod(b.shape[:-2]) == 1 and stack and (rows := a.reshaped((a.size // k, k))):
        return w.reshape(product(w, rows, w.reshape(b, (k, n))), (*stack, m, n))
    is_tiny = (m * n <= FEW and k <= FEW) or k == 1
    # One row against weights that are stored by column is a dot product for each of those.
    if a.dtype not in dt.FLOATING or is_tiny or (m == 1 and (n < 4 or b.strides[-1] != 1)):
        factors = _along(a, -1, None), _along(b, -3, None)
        return w.reshape(w.reduce("add", [len(stack) + 1], *factors, op="dot"), (*stack, m, n))
    if not stack and _is_quicker_transposed(m, b):
        columns = _transposed(a)
        columns = columns if columns.is_whole else w.copy(columns)
        return _transposed(product(w, _transposed(b), columns))
    if k >= 2 * _PIECE and (m * n <= 1 << 14 or k > LONGEST_UNCUT):
        return _in_pieces(w, a, b, max(_PIECE, k * m * n >> 24))
    return _routine_product(w, a, b)


def _is_quicker_transposed(rows: int, b: View) -> bool:
    """Whether a few rows fill whole vectors, and meet large weights that are stored by column.

    As the left operand those are read where they lie. As the right, they are first transposed.
    """
    is_weights = b.strides[0] == 1 and min(b.shape) >= 256 and b.dtype is b.buffer.dtype
    return is_weights and rows in (16, 32, 48, 64)


def _routine_product(w: Writer, a: View, b: View) -> View:
    stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = w.in_memory(a), b if b.buffer.has_memory else w.copy(b)
    result = views.new((*stack, a.shape[-2], b.shape[-1]), a.dtype)
    w.add(Routine([x.broadcast((*stack, *x.shape[-2:])) for x in (a, b)], [result], "matmul"))
    return result


def _in_pieces(w: Writer, a: View, b: View, piece: int) -> View:
    (m, k), n = a.shape[-2:], b.shape[-1]
    count = max(k // piece, 1)
    piece = k // count
    head, tail = slice(count * piece), slice(count * piece, None)
    left = w.reshape(_along(a, -1, head), (*a.shape[:-1], count, piece))
    rank = len(left.shape)
    left = left.permuted([*range(rank - 3), rank - 2, rank - 3, rank - 1])
    right = w.reshape(_along(b, -2, head), (*b.shape[:-2], count, piece, n))
    parts = _routine_product(w, left, right)
    total = w.reshape(w.reduce("add", [len(parts.shape) - 3], parts), (*parts.shape[:-3], m, n))
    if count * piece == k:
        return total
    return w.elementwise("add", total, product(w, _along(a, -1, tail), _along(b, -2, tail)))


@rule("solve", "cholesky")
def _factorise(w: Writer, step: ir.Step, *inputs: View) -> View:
    return _routine(w, step.op.name, step.outputs[0], *inputs)


def _routine(w: Writer, name: str, y: ir.Value, *inputs: View) -> View:
    result = views.new(y.shape, y.dtype)
    operands = [w.in_memory(x).broadcast((*y.shape[:-2], *x.shape[-2:])) for x in inputs]
    w.add(Routine(operands, [result], name))
    return result


@rule("solve_triangular")
def _solve_triangular(w: Writer, step: ir.Step, a: View, b: View) -> View:
    """Elimination leaves an upper triangle as it is, and a lower one read backwards is one."""
    order = slice(None, None, -1 if step.params["lower"] else 1)
    a, b, size = _along(_along(a, -1, order), -2, order), _along(b, -2, order), a.shape[-1]
    rows, columns = views.iota((size, 1)), views.iota((size,))
    is_below = w.elementwise("less", columns, rows, dtype=dt.bool)
    a = w.elementwise("where", is_below, views.filled(0, a.dtype), a)
    if step.params["unit"]:
        is_diagonal = w.elementwise("equal", columns, rows, dtype=dt.bool)
        a = w.elementwise("where", is_diagonal, views.filled(1, a.dtype), a)
    return _along(_routine(w, "solve", step.outputs[0], a, b), -2, order)


@rule("qr")
def _qr(w: Writer, step: ir.Step, x: View) -> list[View]:
    *stack, m, n = x.shape
    is_diagonal = w.elementwise("equal", views.iota((m, 1)), views.iota((m,)), dtype=dt.bool)
    identity = w.elementwise("astype", is_diagonal, dtype=x.dtype).broadcast((*stack, m, m))
    both = views.new((*stack, m, n + m), x.dtype)
    w.add(Routine([w.in_memory(x), identity], [both], "qr"))
    both = _along(both, -2, slice(step.outputs[1].shape[-2]))
    return [_transposed(_along(both, -1, slice(n, None))), _along(both, -1, slice(n))]


def _pivots(w: Writer, x: View) -> View:
    """Numbers whose product is the determinant."""
    result = views.new((*x.shape[:-2], 1, x.shape[-1]), x.dtype)
    w.add(Routine([w.in_memory(x)], [result], "pivots"))
    return result


@rule("det")
def _det(w: Writer, step: ir.Step, x: View) -> View:
    return w.reshape(w.reduce("multiply", [len(x.shape) - 1], _pivots(w, x)), x.shape[:-2])


@rule("slogdet")
def _slogdet(w: Writer, step: ir.Step, x: View) -> list[View]:
    pivots, axis = _pivots(w, x), [len(x.shape) - 1]
    sizes = w.elementwise("abs", pivots)
    is_zero = w.elementwise("equal", sizes, views.filled(0, x.dtype), dtype=dt.bool)
    signs = w.elementwise("where", is_zero, sizes, w.elementwise("divide", pivots, sizes))
    results = w.reduce("multiply", axis, signs), w.reduce("add", axis, w.elementwise("log", sizes))
    return [w.reshape(result, x.shape[:-2]) for result in results]
