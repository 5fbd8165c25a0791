"""Symbolic sizes, computed from the shapes of the inputs when the model runs."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import numpy_helper

from abstract_api import Dim
from abstract_api.backend import DType, dtypes as dt
from abstract_api.backend.tracing import Expression, bounds, same
from abstract_graph._onnx.export.builder import Builder
from abstract_graph._onnx.export.expr import Expr
from abstract_graph._onnx.export.selection import where

Shape = Sequence[int | Dim]

_SMALL = 1 << 14


def _divisor(b: Expr) -> Expr:
    if b.known is not None:
        return b
    zero = b.equals(0)
    b.builder.expect(~zero, f"{b.builder.origin} divides a size by zero")
    return where(zero, 1, b)


def _floor_divide(a: Expr, b: Expr) -> Expr:
    b = _divisor(b)
    return (a - a.op("Mod", b)) / b


_OPERATORS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "//": _floor_divide,
    "%": lambda a, b: a.op("Mod", _divisor(b)),
    "min": lambda a, b: where(a < b, a, b),
    "max": lambda a, b: where(a < b, b, a),
}


def size(builder: Builder, wanted: int | Dim) -> Expr:
    """A size as a 0-d int64."""
    known = builder.sizes

    def value(part: int | Dim) -> Expr:
        return known[part] if isinstance(part, Dim) else builder.constant(part, dt.int64)

    def term(scale: int, factors: tuple[Dim, ...]) -> Expr:
        parts: Shape = factors if factors and scale == 1 else (scale, *factors)
        return functools.reduce(operator.mul, map(value, parts))

    # An expression may be nested deeper than Python recurses.
    pending = [wanted] if isinstance(wanted, Dim) else []
    while pending:
        dim = pending.pop()
        if dim in known:
            continue
        kind, operands = Expression.of(dim)
        parts = [x for _, factors in operands for x in factors] if kind == "sum" else operands
        if missing := [x for x in parts if isinstance(x, Dim) and x not in known]:
            pending += dim, *missing
        elif kind == "sum":
            known[dim] = functools.reduce(operator.add, itertools.starmap(term, operands))
        else:
            known[dim] = _OPERATORS[kind](*map(value, operands))
    return value(wanted)


def vector(builder: Builder, sizes: Sequence[int | Dim]) -> Expr:
    """Sizes as a vector of int64."""
    if not any(isinstance(n, Dim) for n in sizes):
        return builder.constant(sizes, dt.int64)
    first, *rest = (
        size(builder, n).op("Unsqueeze", [0]) if isinstance(n, Dim) else vector(builder, [n])
        for n in sizes
    )
    return first.op("Concat", *rest, axis=0) if rest else first


def expect_no_negative(builder: Builder, sizes: Sequence[int | Dim]) -> None:
    """Make the model fail on a negative size, which Reshape and Range would give a meaning."""
    for n in sizes:
        if bounds(n)[0] < 0:
            builder.expect(size(builder, n) >= 0, f"{builder.origin} needs {n} >= 0")


def reshape(x: Expr, shape: Shape) -> Expr:
    if x.known is not None and x.known.size <= _SMALL and are_fixed(*shape):
        return x.builder.constant(x.known.reshape(shape), x.dtype)
    return x.reshape(vector(x.builder, shape))


def filled(builder: Builder, shape: Shape, number: Any, dtype: DType) -> Expr:
    """A tensor of one number."""
    if all(isinstance(n, int) and n == 1 for n in shape):
        return builder.constant(np.full([1] * len(shape), number), dtype)
    value = numpy_helper.from_array(np.full(1, number, dtype.numpy))
    return builder.node("ConstantOfShape", [vector(builder, shape)], [dtype], value=value)[0]


def expand(x: Expr, shape: Shape) -> Expr:
    # onnxruntime drops an Expand from size 1 to a constant size 0.
    if is_empty(shape):
        return filled(x.builder, shape, 0, x.dtype)
    return x.op("Expand", vector(x.builder, shape))


def iota(builder: Builder, count: int | Dim) -> Expr:
    return size(builder, 0).op("Range", size(builder, count), 1)


def same_shape(a: Shape, b: Shape) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


def are_fixed(*sizes: int | Dim) -> bool:
    return all(isinstance(n, int) for n in sizes)


def is_empty(shape: Shape) -> bool:
    return any(same(n, 0) for n in shape)


def may_be_zero(count: int | Dim) -> bool:
    return bounds(count)[0] <= 0
