"""Which keys each query of attention sees, and so how far a NaN or an infinity reaches.

A hidden key has a weight of 0, but 0 times NaN is NaN. So attention is computed with zeros in place
of all that is not finite, and the results that do depend on such an element are marked afterwards.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

from abstract_api._array import namespace as xp
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.dims import same


def causal_mask(queries: Any, keys: Any, like: Tensor) -> Tensor:
    """Which keys each query sees, if the last query is level with the last key."""
    rows, columns = (xp.arange(size, device=like.device) for size in (queries, keys))
    return xp.less_equal(columns, xp.add(rows, keys - queries)[:, None])


def finite_part(x: Tensor) -> Tensor:
    """`x` with zeros for NaN and the infinities."""
    return xp.where(xp.isfinite(x), x, 0)


def nonfinite_rows(x: Tensor) -> Tensor:
    """Whether each row has a NaN or an infinity. The last axis is kept."""
    return ~xp.all(xp.isfinite(x), axis=-1, keepdims=True)


def used_rows(g: Tensor) -> Tensor:
    """Whether each row of a cotangent is other than zeros. The last axis is kept."""
    return xp.any(g != 0, axis=-1, keepdims=True)


class Visibility:
    """Which keys each query sees, in one call. Flags are bools of shape (..., length, columns)."""

    def __init__(self, q: Tensor, k: Tensor, mask: Sequence[Tensor], causal: bool) -> None:
        self._q, self._k, self._causal = q, k, causal
        visible = mask[0] != -math.inf if mask else xp.ones((), dtype=dt.bool, device=q.device)
        self._visible = xp.reshape(visible, (*[1] * (2 - visible.ndim), *visible.shape))

    def from_keys(self, flags: Tensor) -> Tensor:
        """For each query, whether it sees a key with a flag."""
        if self._causal:
            return xp.cumulative_sum(xp.astype(flags, dt.float32), axis=-2) > 0
        return _reached(self._visible, flags)

    def from_queries(self, flags: Tensor) -> Tensor:
        """For each key, whether a query with a flag sees it."""
        if self._causal:
            return xp.flip(self.from_keys(xp.flip(flags, axis=-2)), axis=-2)
        return _reached(self._visible.mT, flags)

    def tainted_queries(self, by_query: Sequence[Tensor], by_key: Sequence[Tensor]) -> Tensor:
        """Whether each query meets a NaN or an infinity, in its own row or in a key it sees."""
        own, theirs = (
            functools.reduce(operator.or_, map(nonfinite_rows, xs)) for xs in (by_query, by_key)
        )
        return self.from_keys(theirs) | (own & self.from_keys(xp.ones_like(theirs)))

    def marked(self, y: Tensor, v: Tensor) -> Tensor:
        """`y`, computed from finite parts, with NaN and infinities put back where they belong."""
        nan = xp.isnan(v)
        above, below = (self.from_keys(nan | (v == end)) for end in (math.inf, -math.inf))
        y = xp.where(above, math.inf, xp.where(below, -math.inf, y))
        return xp.where((above & below) | self.tainted_queries([self._q], [self._k]), math.nan, y)

    def marked_gradients(self, g: Tensor, v: Tensor, found: Sequence[Tensor]) -> list[Tensor]:
        """`marked`, for the gradients of the queries, keys and values, and perhaps the scores.

        A query whose cotangent is zero, as for padding, taints none of them.
        """
        used = used_rows(g)
        by_weights = used & self.tainted_queries([self._q, g], [self._k])
        by_scores = by_weights | (used & self.from_keys(nonfinite_rows(v)))
        tainted = [by_scores, self.from_queries(by_scores), self.from_queries(by_weights)]
        if len(found) > 3:
            tainted.append(by_scores & self._visible)
        return [xp.where(flags, math.nan, x) for flags, x in zip(tainted, found, strict=True)]


def _reached(visible: Tensor, flags: Tensor) -> Tensor:
    """The product of two matrices of bools, of which the first may broadcast."""
    if same(visible.shape[-1], 1):
        return visible & xp.any(flags, axis=-2, keepdims=True)
    return xp.astype(visible, dt.float32) @ xp.astype(flags, dt.float32) > 0
