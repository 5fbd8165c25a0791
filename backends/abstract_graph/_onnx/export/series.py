"""Summing power series."""

from __future__ import annotations

from collections.abc import Callable

from abstract_graph._onnx.export.expr import Expr


def odd_series(x: Expr, coefficient: Callable[[int], float], terms: int) -> Expr:
    """`x`, plus `coefficient(n) * x ** (2 * n + 1)` for each `n` from 1 to `terms`."""
    square = x * x
    total = square * coefficient(terms)
    for n in range(terms - 1, 0, -1):
        total = (total + coefficient(n)) * square
    return x + x * total
