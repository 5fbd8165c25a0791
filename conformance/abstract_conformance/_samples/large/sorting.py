"""Large samples of sorting, searching and sets, against Python's `sorted`, `bisect` and `dict`."""

from __future__ import annotations

import bisect
import math
from collections import Counter
from collections.abc import Iterator

import numpy as np

from abstract_api.backend import DType, HostArray, dtypes as dt
from abstract_conformance._samples.large.arithmetic import wide
from abstract_conformance._samples.large.inputs import LONG, integers, lanes, noise, with_ties
from abstract_conformance._samples.large_sample import LargeSample, case, large_samples


def _ranks(x: HostArray) -> HostArray:
    """Numbers in the same order, where a NaN of either sign is above infinity."""
    values = wide(x)
    return np.where(values != values, math.inf, np.where(values == math.inf, 1e300, values))


def _order(x: HostArray, axis: int, descending: bool = False) -> HostArray:
    keys = np.moveaxis(_ranks(x), axis, -1)
    places = range(keys.shape[-1])
    rows = keys.reshape(-1, len(places)).tolist()
    order = [sorted(places, key=row.__getitem__, reverse=descending) for row in rows]
    return np.moveaxis(np.array(order).reshape(keys.shape), -1, axis)


@large_samples("argsort", dt.uint8, dt.int64, dt.bfloat16, dt.float32, dt.float64)
def _argsort(dtype: DType) -> Iterator[LargeSample]:
    for shape, axis in lanes(dtype):
        x = with_ties(shape, dtype)
        yield case(f"ab.argsort(x, axis={axis})", {"x": x}, _order(x, axis), dt.int64)
        if x.size < LONG or (x.ndim == 1 and dtype is dt.float32):
            expected = np.take_along_axis(x, _order(x, axis, descending=True), axis)
            yield case(f"ab.sort(x, axis={axis}, descending=True)", {"x": x}, expected, dtype)


@large_samples("top_k", dt.bfloat16, dt.float32)
def _top_k(dtype: DType) -> Iterator[LargeSample]:
    for shape, axis, k in [((2, 50_257), 1, 50), ((4099, 3), 0, 131), ((4099, 8), 1, 2)]:
        x = noise(shape, dtype)
        expected = _order(x, axis, descending=True).take(range(k), axis)
        yield case(f"ab.top_k(x, {k}, axis={axis}).indices", {"x": x}, expected, dt.int64)


@large_samples("searchsorted", dt.int32, dt.float32)
def _searchsorted(dtype: DType) -> Iterator[LargeSample]:
    for length, shape in [(131, (LONG,)), (LONG, (33, 131))]:
        x, y = with_ties((length,), dtype), with_ties(shape, dtype, 2)
        x = x[_order(x, 0)]
        ranks, needles = _ranks(x).tolist(), _ranks(y).ravel().tolist()
        for side, find in ("left", bisect.bisect_left), ("right", bisect.bisect_right):
            expected = np.reshape([find(ranks, needle) for needle in needles], shape)
            code = f"ab.searchsorted(x, y, side={side!r})"
            yield case(code, {"x": x, "y": y}, expected, dt.int64)


@large_samples("unique", dt.int32, dt.float32)
def _unique(dtype: DType) -> Iterator[LargeSample]:
    for x in with_ties((4099,), dtype), integers((LONG,), 4099).astype(dtype.numpy):
        # Each NaN is a value of its own, and they come last in their order.
        keys = [(0, v) if v == v else (1, i) for i, v in enumerate(x.tolist())]
        counts, first = Counter(keys), {key: i for i, key in reversed(list(enumerate(keys)))}
        place = {key: i for i, key in enumerate(sorted(counts))}
        indices = [first[key] for key in place]
        expected = indices, [place[key] for key in keys], [counts[key] for key in place]
        yield case("ab.unique_all(x)[1:]", {"x": x}, expected, dt.int64, traceable=False)
        yield case("ab.unique_values(x)", {"x": x}, x[indices], dtype, traceable=False)


@large_samples("isin", dt.int32, dt.float32)
def _isin(dtype: DType) -> Iterator[LargeSample]:
    for length, others in (LONG, 33), (4099, 4099):
        x, y = with_ties((length,), dtype), with_ties((others,), dtype, 2)
        members = set(y.tolist())
        expected = [v == v and v in members for v in x.tolist()]
        yield case("ab.isin(x, y)", {"x": x, "y": y}, expected, dt.bool)


@large_samples("nonzero", dt.bool, dt.float32)
def _nonzero(dtype: DType) -> Iterator[LargeSample]:
    x = with_ties((131, 517), dtype)
    found = [divmod(i, 517) for i, v in enumerate(x.ravel().tolist()) if v]
    expected = tuple(zip(*found, strict=True))
    yield case("ab.nonzero(x)", {"x": x}, expected, dt.int64, traceable=False)


@large_samples("masks", dt.float32)
def _masks(dtype: DType) -> Iterator[LargeSample]:
    inputs = {"x": noise((LONG,), dtype), "m": noise((LONG,), dt.bool, 1)}
    pairs = list(zip(*(x.tolist() for x in inputs.values()), strict=True))
    yield case("x[m]", inputs, [v for v, kept in pairs if kept], dtype, traceable=False)
    yield case("x.at[m].set(0)", inputs, [0 if hit else v for v, hit in pairs], dtype)
