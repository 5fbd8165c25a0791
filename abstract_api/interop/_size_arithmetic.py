"""Comparisons and division of sizes, written with the few operations that a `Dim` has.

A condition that symbols leave open is a `Dim` too, whose value is 0 or 1.
"""

from __future__ import annotations

from collections.abc import Callable

from abstract_api._core.dims import Size, bounds, larger, smaller


def is_less(a: Size, b: Size) -> Size:
    """`a < b`."""
    return smaller(larger(b - a, 0), 1)


def differs(a: Size, b: Size) -> Size:
    """`a != b`."""
    return is_less(0, abs(a - b))


COMPARISONS: dict[str, Callable[[Size, Size], Size]] = {
    "eq": lambda a, b: 1 - differs(a, b),
    "ne": differs,
    "lt": is_less,
    "le": lambda a, b: is_less(a, b + 1),
    "gt": lambda a, b: is_less(b, a),
    "ge": lambda a, b: is_less(b, a + 1),
}


def truncated_quotient(a: Size, b: Size) -> Size:
    """`a / b`, rounded towards zero."""
    sign = 1 if bounds(b)[0] >= 0 else 1 - 2 * is_less(b, 0)
    return sign * (larger(a, 0) // abs(b) - larger(-a, 0) // abs(b))
