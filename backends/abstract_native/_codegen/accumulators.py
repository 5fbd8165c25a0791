"""Combining many vectors into one, for reductions and running sums."""

from __future__ import annotations

import math

from abstract_api.backend import DType, dtypes as dt
from abstract_native._codegen.builder import Function, Reg, Variable
from abstract_native._codegen.elements import TABLES, convert, kind_of

# The most floats that one lane adds in a row without extra digits.
_LONGEST_PLAIN = 64


def identity(combine: str, dtype: DType) -> float:
    """The neutral element of `combine`."""
    if combine in ("add", "multiply"):
        return 1 if combine == "multiply" else -0.0
    if dtype in dt.FLOATING:
        return -math.inf if combine == "maximum" else math.inf
    low, high = (0, 1) if dtype is dt.bool else dt.integer_range(dtype)
    return low if combine == "maximum" else high


def across_lanes(x: Reg, combine: str, dtype: DType) -> Reg:
    """All the lanes of `x` combined pairwise, as one lane."""
    x = x.resized(1 << (x.lanes - 1).bit_length(), identity(combine, dtype))
    while x.lanes > 1:
        half = x.lanes // 2
        x = TABLES[dtype][combine](x.shuffle(range(half)), x.shuffle(range(half, x.lanes)))
    return x


def rounding_error(a: Reg, b: Reg, total: Reg) -> Reg:
    """What `total = a + b` has lost, by Knuth's two-sum."""
    part = total - a
    return (a - (total - part)) + (b - part)


class Accumulator:
    """A running reduction of `count` vectors.

    If they are many, float32 is accumulated in float64, and a sum of float64 is compensated.
    """

    def __init__(self, fn: Function, combine: str, dtype: DType, lanes: int, count: int) -> None:
        is_long = count > _LONGEST_PLAIN and combine in ("add", "multiply")
        self._combine, self._dtype, self._lanes = combine, dtype, lanes
        self._kept = dt.float64 if is_long and dtype is dt.float32 else dtype
        start = fn.literal(identity(combine, dtype), kind_of(self._kept), lanes)
        self._total = Variable(start)
        compensates = count > 4 * _LONGEST_PLAIN and dtype is dt.float64 and combine == "add"
        self._error = Variable(start) if compensates else None

    def add_product(self, a: Reg, b: Reg) -> None:
        """Add `a * b`, with one rounding for both steps where that is no slower."""
        if a.is_float and a.lanes == self._lanes and self._kept is self._dtype and not self._error:
            self._total.set(a.fma(b, self._total.get()))
        else:
            self.add(a * b)

    def add(self, x: Reg, mask: Reg | None = None) -> None:
        """Combine `x`, which may have fewer lanes, into the total. `mask` selects lanes of it."""
        nothing = identity(self._combine, self._dtype)
        x = mask.select(x, nothing) if mask else x.resized(self._lanes, nothing)
        x, total = convert(x, self._dtype, self._kept), self._total.get()
        new = TABLES[self._kept][self._combine](total, x)
        self._total.set(new)
        if self._error:
            self._error.set(self._error.get() + rounding_error(total, x, new))

    def result(self, *, as_one_lane: bool = False) -> Reg:
        """The total so far."""
        total = self._total.get()
        if self._error:
            error = self._error.get()  # It is NaN if the total is not finite.
            total = error.compare("one", 0).select(total + error, total)
            total = (abs(self._total.get()) < math.inf).select(total, self._total.get())
        if as_one_lane:
            total = across_lanes(total, self._combine, self._kept)
        return convert(total, self._kept, self._dtype)
