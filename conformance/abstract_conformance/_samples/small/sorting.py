"""Samples of masks, sets, sorting and searching."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

from abstract_api import errors
from abstract_api.backend import DType, HostArray, dtypes as dt
from abstract_conformance._samples.exact import (
    build,
    each,
    elements,
    exact,
    lane,
    positions,
    replaced,
    typed,
)
from abstract_conformance._samples.inputs import awkward, ordinary
from abstract_conformance._samples.numbers import is_nan
from abstract_conformance._samples.sample import Sample, returning, samples

_MASK = typed([[1, 0, 1], [0, 0, 1]], dt.bool)


@samples("true_first", dt.BOOLEAN | {dt.int32})
def _true_first(dtype: DType) -> Iterator[Sample]:
    for count, expected in [(0, []), (2, [0, 2]), (5, [0, 2, 1])]:
        reference = returning(expected) if dtype is dt.bool else errors.DTypeError
        yield Sample(
            f"run('true_first', x, count={count})",
            {"x": typed([1, 0, 1], dtype)},
            reference,
            dt.int64,
        )


@samples("masks")
def _masks(dtype: DType) -> Iterator[Sample]:
    inputs = {"x": ordinary((2, 3), dtype), "m": _MASK}
    eager_only = partial(Sample, dtype=dtype, smooth=True, traceable=False)
    yield eager_only("x[m]", inputs, lambda x, m: [x[0, 0], x[0, 2], x[1, 2]])
    yield eager_only("x[:, m[0]]", inputs, lambda x, m: [[a, c] for a, _, c in x])
    yield eager_only("x[m[0, 1]]", inputs, lambda x, m: build((0, 2, 3), lambda i: 0))
    yield eager_only(
        "x.at[m].set(x[1])", inputs, lambda x, m: [[x[1, 0], x[0, 1], x[1, 1]], list(x[1])]
    )
    yield eager_only(
        "ab.repeat(x[0], ab.sum(m, axis=0))", inputs, lambda x, m: [x[0, 0], x[0, 2], x[0, 2]]
    )
    # These have shapes that do not depend on the data.
    yield Sample("x.at[x == 1].set(0)", {"x": ordinary((0, 3), dtype)}, lambda x: x, dtype)
    yield Sample("x.at[m].set(0)", inputs, each(lambda x, m: 0 if m else x), dtype, smooth=True)
    yield Sample(
        "x.at[m[:, 0]].set(x[1])", inputs, lambda x, m: [list(x[1])] * 2, dtype, smooth=True
    )
    yield Sample(
        "x[1, [True, False, True]]", inputs, lambda x, m: [x[1, 0], x[1, 2]], dtype, smooth=True
    )
    yield Sample("x[m[0]]", inputs, errors.IndexingError, symbolic=False)


def _repeated(dtype: DType) -> HostArray:
    values = elements(exact(awkward(dtype)))
    values = [z for z in values if not is_nan(z)][::5] if dtype in dt.COMPLEX else values
    return typed([values, values[::-1]], dtype)


@samples("nonzero")
def _nonzero(dtype: DType) -> Iterator[Sample]:
    for x in (_repeated(dtype), ordinary((0, 2), dtype)):
        yield Sample(
            "ab.stack(ab.nonzero(x))",
            {"x": x},
            lambda x: [[i[axis] for i in positions(x.shape) if x[i]] for axis in range(2)],
            dt.int64,
            traceable=False,
        )
    yield Sample("ab.nonzero(x)", {"x": ordinary((), dtype)}, errors.ShapeError)


def _unique(field: str, x: HostArray) -> Any:
    flat = elements(x)
    first = [flat.index(v) if v == v else i for i, v in enumerate(flat)]
    ranks = {
        i: (1, 0, 0, i) if is_nan(flat[i]) else (0, flat[i].real, flat[i].imag, i) for i in first
    }
    indices = sorted(ranks, key=ranks.__getitem__)
    inverse = iter(map(indices.index, first))
    return {
        "values": [flat[i] for i in indices],
        "indices": indices,
        "inverse_indices": build(x.shape, lambda _: next(inverse)),
        "counts": list(map(first.count, indices)),
    }[field]


@samples("unique")
def _uniques(dtype: DType) -> Iterator[Sample]:
    for x in (_repeated(dtype), ordinary((0,), dtype), ordinary((), dtype)):
        for code, field in [
            ("unique_values(x)", "values"),
            ("unique_all(x).indices", "indices"),
            ("unique_inverse(x).inverse_indices", "inverse_indices"),
            ("unique_counts(x).counts", "counts"),
        ]:
            out = dtype if field == "values" else dt.int64
            yield Sample(f"ab.{code}", {"x": x}, partial(_unique, field), out, traceable=False)


@samples("isin")
def _isin(dtype: DType) -> Iterator[Sample]:
    def reference(x: HostArray, y: HostArray) -> HostArray:
        return each(lambda a: any(a == b for b in elements(y)))(x)

    x = _repeated(dtype)
    for y in (x[0, ::2], x[0, :0], x[0, 1, ...]):
        yield Sample("ab.isin(x, y)", {"x": x, "y": y}, reference, dt.bool)
    yield Sample("ab.isin(x, 1, invert=True)", {"x": x}, each(lambda a: a != 1), dt.bool)


@samples("top_k", dt.REAL)
def _top_k(dtype: DType) -> Iterator[Sample]:
    x = {"x": typed([[1, 3, 2, 3], [4, 0, 0, 5]], dtype)}
    yield Sample("ab.top_k(x, 2).indices", x, lambda x: [[1, 3], [3, 0]], dt.int64)
    yield Sample(
        "ab.top_k(x, 1, axis=0, mode='smallest').values",
        x,
        lambda x: [[x[0, 0], x[1, 1], x[1, 2], x[0, 3]]],
        dtype,
        smooth=True,
    )
    yield Sample("ab.top_k(x, 5).values", x, errors.ShapeError)


@samples("searchsorted", frozenset([dt.int32, dt.float32]))
def _of_a_fixed_size(dtype: DType) -> Iterator[Sample]:
    inputs = {"x": typed([3, 0, 1, 3], dtype)}
    yield Sample("ab.unique(x, size=4, fill_value=9)", inputs, returning([0, 1, 3, 9]), dtype)
    yield Sample("ab.nonzero(x, size=4)[0]", inputs, returning([0, 2, 3, 0]), dt.int64)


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
