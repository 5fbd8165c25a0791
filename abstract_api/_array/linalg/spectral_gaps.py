"""Dividing by the gaps between eigenvalues or singular values, as their vectors' derivatives do.

Where values repeat, the vectors have no derivative. A function of them may have one, as a matrix
square root does, but it is then a limit of 0 / 0 that the chain rule cannot find. Where values
repeat up to rounding, it finds noise over noise. Both are made NaN here.
"""

from __future__ import annotations

import functools
import math

from abstract_api._array import namespace as xp
from abstract_api._array.reduce.statistics import finite_peak
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt

# Two values that should be equal may differ by this many roundings of the largest value.
_ROUNDINGS = 16


def magnitude(x: Tensor, axis: int | tuple[int, ...] = (-2, -1)) -> Tensor:
    """The largest absolute value of each matrix, or along `axis`, as a constant. Axes are kept."""
    return finite_peak(abs(xp.stop_gradient(x)), axis)


def rounding(x: Tensor) -> Tensor:
    """How much of each matrix may be due to rounding."""
    return magnitude(x) * (_ROUNDINGS * xp.finfo(x.dtype).eps)


def tolerance(x: Tensor) -> float:
    """The relative error beyond which a derivative is wrong: it keeps a third of the digits."""
    return math.cbrt(xp.finfo(x.dtype).eps)


def nan_where(lost: Tensor, x: Tensor) -> Tensor:
    """`x`, with NaN for each matrix in which anything is `lost`. Its derivatives are NaN too."""
    one = xp.ones((), dtype=dt.real_dtype(x.dtype), device=x.device)
    return x * xp.where(xp.any(lost, axis=(-2, -1), keepdims=True), math.nan, one)


def _frobenius(x: Tensor) -> Tensor:
    scale = magnitude(x)
    scaled = abs(xp.stop_gradient(x)) / xp.where(scale == 0, 1, scale)
    return scale * xp.sqrt(xp.sum(xp.square(scaled), axis=(-2, -1), keepdims=True))


def _by_pair(row: Tensor) -> Tensor:
    return row + row.mT


class Gaps:
    """The values of a stack of matrices. `condition` is how much each magnifies rounding."""

    def __init__(self, values: Tensor, condition: Tensor | float = 1.0) -> None:
        row = values[..., None, :]
        self._largest = magnitude(row)
        self._eps = xp.finfo(values.dtype).eps * condition
        self._tolerance = tolerance(values)
        self.differences = row - row.mT
        self.off_diagonal = ~xp.eye(values.shape[-1], dtype=dt.bool, device=values.device)

    def tangent(self, top: Tensor, gaps: Tensor, counts: Tensor) -> Tensor:
        """`top / gaps` where it `counts`, and 0 elsewhere.

        What follows may cancel the quotient down to its rounding, so that must be small.
        """
        least = self._largest * (self._eps / self._tolerance)
        divisor = xp.where(abs(gaps) <= least, math.nan, gaps)
        return xp.where(counts, top / xp.where(counts, divisor, 1), 0)


class GradientGaps(Gaps):
    """Divides by the gaps for a gradient, and estimates the rounding error that this magnifies."""

    def __init__(
        self, values: Tensor, g: Tensor, *g_vectors: Tensor, condition: Tensor | float = 1.0
    ) -> None:
        super().__init__(values, condition)
        self._resolution = self._largest * self._eps * _ROUNDINGS
        self._sizes = abs(xp.stop_gradient(values))[..., None, :]
        self._by_value = abs(xp.stop_gradient(g))[..., None, :]
        self._by_vector = functools.reduce(xp.add, (magnitude(q, -2) for q in g_vectors))
        self._errors: list[Tensor] = []

    def between(self, top: Tensor, gaps: Tensor, counts: Tensor) -> Tensor:
        """`top / gaps` where it `counts`, with an element for each pair of values."""
        rows = self._by_value, self._by_vector, self._by_value * self._sizes
        return self._quotient(top, gaps, counts, *map(_by_pair, rows))

    def from_zero(self, top: Tensor, gaps: Tensor, counts: Tensor) -> Tensor:
        """`between`, with a column for each value, whose gap is its distance from zero."""
        return self._quotient(top, gaps, counts, self._by_value, self._by_vector, 0.0)

    def _quotient(
        self,
        top: Tensor,
        gaps: Tensor,
        counts: Tensor,
        by_value: Tensor,
        by_vector: Tensor,
        by_rounded_value: Tensor | float,
    ) -> Tensor:
        gaps = xp.where(counts, gaps, 1)
        width = abs(xp.stop_gradient(gaps))
        # The vectors of repeated values are arbitrary, so the quotient is lost if the loss tells
        # them apart. It is also lost if their cotangents vanish while the values' do not.
        tells_apart = abs(top) > by_vector * self._tolerance
        vanishes = by_vector < by_value * self._resolution * _ROUNDINGS
        lost = (width == 0) | ((width <= self._resolution) & (tells_apart | vanishes))
        error = (by_vector + by_rounded_value) * self._eps / xp.where(lost, 1, width)
        self._errors.append(_frobenius(xp.where(counts, error, 0)))
        return xp.where(counts, top / xp.where(counts & lost, math.nan, gaps), 0)

    def judged(self, gradient: Tensor) -> Tensor:
        """`gradient`, with NaN for each matrix where the gaps have magnified rounding too much."""
        # A gradient may rightly be 0, and is then held to the size of its terms.
        terms = _frobenius(self._by_vector) / xp.where(self._largest == 0, 1, self._largest)
        allowed = (_frobenius(gradient) + terms) * self._tolerance
        return nan_where(functools.reduce(xp.add, self._errors) > allowed, gradient)
