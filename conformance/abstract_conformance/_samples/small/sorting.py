"""Samples of sorting and searching."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

from abstract_api import errors
from abstract_api.backend import DType, HostArray, dtypes as dt
from abstract_conformance._samples.exact import build, each, elements, exact, lane, replaced, typed
from abstract_conformance._samples.inputs import awkward, ordinary
from abstract_conformance._samples.numbers import is_nan
from abstract_conformance._samples.sample import Sample, samples


def _rank(x: Any) -> tuple[bool, Any]:
    return (True, 0) if is_nan(x) else (False, x)


def _order(axis: int, descending: bool, x: HostArray) -> HostArray:
    def order(values: list[Any]) -> list[int]:
        return sorted(range(len(values)), key=lambda i: _rank(values[i]), reverse=descending)

    return build(x.shape, lambda i: order(lane(x, i, axis))[i[axis]])


def _sorted(axis: int, descending: bool, x: HostArray) -> HostArray:
    order = _order(axis, descending, x)
    return build(x.shape, lambda i: x[replaced(i, axis, order[i])])


@samples("argsort", dt.ORDERED)
def _argsort(dtype: DType) -> Iterator[Sample]:
    ties = typed([i % 2 for i in range(40)], dtype)
    twice = typed(elements(exact(awkward(dtype))) * 2, dtype)
    for x, axis in [
        (ordinary((3, 4), dtype), 0),
        (ties, -1),
        (twice, 0),
        (ordinary((2, 0), dtype), 1),
    ]:
        for descending in (False, True):
            call = f"(x, axis={axis}, descending={descending})"
            yield Sample(f"ab.argsort{call}", {"x": x}, partial(_order, axis, descending), dt.int64)
            reference = partial(_sorted, axis, descending)
            yield Sample(f"ab.sort{call}", {"x": x}, reference, dtype, smooth=x.ndim == 2)
    yield Sample("ab.argsort(x)", {"x": ordinary((), dtype)}, errors.ShapeError)


def _search(side: str, haystack: HostArray, needles: HostArray) -> HostArray:
    ranks = list(map(_rank, elements(haystack)))
    return each(lambda x: sum(r < _rank(x) or (side == "right" and r == _rank(x)) for r in ranks))(
        needles
    )


@samples("searchsorted", dt.ORDERED)
def _searchsorted(dtype: DType) -> Iterator[Sample]:
    values = awkward(dtype)
    listed = elements(exact(values))
    for side in ("left", "right"):
        for haystack, needles in [
            (listed * 2, values),
            (listed[:7], values[:, None]),
            ([], values[0, ...]),
        ]:
            inputs = {"x": typed(sorted(haystack, key=_rank), dtype), "y": needles}
            yield Sample(
                f"ab.searchsorted(x, y, side={side!r})", inputs, partial(_search, side), dt.int64
            )
    yield Sample("ab.searchsorted(x, x, side='up')", {"x": values}, errors.ArgumentError)
    yield Sample("ab.searchsorted(x, x)", {"x": values[None]}, errors.ShapeError)
