"""Samples of the functions that repeat, roll, pad and mask."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from abstract_api import errors
from abstract_api.backend import DType, HostArray, dtypes as dt
from abstract_conformance._samples.exact import build, elements, typed
from abstract_conformance._samples.inputs import ordinary
from abstract_conformance._samples.sample import Sample, samples
from abstract_conformance._samples.small.manipulation import moving


def _rows(*picks: int) -> Callable[[HostArray], HostArray]:
    return lambda x: build((len(picks), *x.shape[1:]), lambda i: x[(picks[i[0]], *i[1:])])


moving(
    "tile",
    ("ab.tile(x, (2, 1, 3))", [(2, 3)], lambda x: build((2, 2, 9), lambda i: x[i[1], i[2] % 3])),
    ("ab.tile(x, [0])", [(2, 3)], lambda x: build((2, 0), lambda i: 0)),
    ("ab.tile(x, (-1,))", [(2,)], errors.ArgumentError),
)
moving(
    "repeat",
    ("ab.repeat(x, 2, axis=0)", [(3, 4)], _rows(0, 0, 1, 1, 2, 2)),
    ("ab.repeat(x, [2, 0, 1], axis=0)", [(3, 2)], _rows(0, 0, 2)),
    ("ab.repeat(x, 3)", [(1, 2)], lambda x: [x[0, 0]] * 3 + [x[0, 1]] * 3),
    ("ab.repeat(x, [1, 2])", [(3,)], errors.ShapeError),
    ("ab.repeat(x, [2**62] * 4)", [(4,)], errors.ShapeError),
    ("ab.repeat(x, [1, -2])", [(2,)], errors.ArgumentError),
)
moving(
    "roll",
    (
        "ab.roll(x, (1, -6), axis=(0, 1))",
        [(3, 5)],
        lambda x: build((3, 5), lambda i: x[i[0] - 1, i[1] - 4]),
    ),
    (
        "ab.roll(x, 2)",
        [(2, 3)],
        lambda x: build((2, 3), lambda i: elements(x)[3 * i[0] + i[1] - 2]),
    ),
    ("ab.roll(x, 1, axis=0)", [(0,)], lambda x: x),
)
moving(
    "pad",
    ("ab.pad(x, ((2, 4), (0, 0)), 'reflect')", [(3, 5)], _rows(2, 1, 0, 1, 2, 1, 0, 1, 2)),
    ("ab.pad(x, (2, 4), 'symmetric')", [(3,)], _rows(1, 0, 0, 1, 2, 2, 1, 0, 0)),
    ("ab.pad(x, 2, 'wrap')", [(3,)], _rows(1, 2, 0, 1, 2, 0, 1)),
    ("ab.pad(x, [1, 2], 'edge')", [(2,)], _rows(0, 0, 1, 1, 1)),
    ("ab.pad(x, 1, 'reflect')", [(1,)], _rows(0, 0, 0)),
    (
        "ab.pad(x, (1, 0), constant_values=1)",
        [(1, 2)],
        lambda x: [[1, 1, 1], [1, x[0, 0], x[0, 1]]],
    ),
    ("ab.pad(x, -1)", [(2,)], errors.ArgumentError),
)
moving(
    "triangles",
    (
        "ab.tril(x, k=1)",
        [(2, 3, 5)],
        lambda x: build(x.shape, lambda i: x[i] if i[2] <= i[1] + 1 else 0),
    ),
    (
        "ab.triu(x, k=-1)",
        [(4, 2)],
        lambda x: build(x.shape, lambda i: x[i] if i[1] >= i[0] - 1 else 0),
    ),
    ("ab.tril(x)", [(2,)], errors.ShapeError),
)
moving(
    "meshgrid",
    ("ab.meshgrid(x, y)[0]", [(9,), (2,)], lambda x, y: build((2, 9), lambda i: x[i[1]])),
    (
        "ab.meshgrid(x, y, indexing='ij')[1]",
        [(3,), (2,)],
        lambda x, y: build((3, 2), lambda i: y[i[1]]),
    ),
    ("ab.broadcast_arrays(x, y)[1]", [(3, 1), (2,)], lambda x, y: build((3, 2), lambda i: y[i[1]])),
)


@samples("diff", dt.NUMERIC)
def _diff(dtype: DType) -> Iterator[Sample]:
    x = {"x": ordinary((2, 3), dtype)}
    options = partial(Sample, ulps=2, scale=4, signed_zeros=False, smooth=True)
    yield options("ab.diff(x, n=2)", x, lambda x: [[c - 2 * b + a] for a, b, c in x], dtype)
    yield options(
        "ab.diff(x[0, :2], prepend=0, append=x[1, :1])",
        x,
        lambda x: [x[0, 0], x[0, 1] - x[0, 0], x[1, 0] - x[0, 1]],
        dtype,
    )
    yield Sample("ab.diff(x, n=10**12)", x, lambda x: [[], []], dtype, symbolic=False)
    yield Sample("ab.diff(x, n=-1)", x, errors.ArgumentError)


@samples("linspace", dt.FLOATING)
def _linspace(dtype: DType) -> Iterator[Sample]:
    yield Sample(
        f"ab.linspace(-1, 2, 5, dtype=ab.{dtype})", {}, lambda: [-1, -0.25, 0.5, 1.25, 2], dtype
    )
    yield Sample(
        f"ab.linspace(1, 0, 4, endpoint=False, dtype=ab.{dtype})",
        {},
        lambda: [1, 0.75, 0.5, 0.25],
        dtype,
    )
    yield Sample(f"ab.linspace(3, 4, 1, dtype=ab.{dtype})", {}, lambda: [3], dtype)
    yield Sample(f"ab.arange(0.5, 2, 0.5, dtype=ab.{dtype})", {}, lambda: [0.5, 1, 1.5], dtype)


@samples("swapaxes", frozenset([dt.int32, dt.float32]))
def _merged_and_swapped(dtype: DType) -> Iterator[Sample]:
    inputs = {"x": typed([[[1, 2], [3, 4]], [[5, 6], [7, 8]]], dtype)}

    def expected(x: Any) -> Any:
        return [[x[i, j, k] for j in (0, 1) for i in (0, 1)] for k in (0, 1)]

    yield Sample("ab.flatten(ab.swapaxes(x, 0, -1), 1)", inputs, expected, dtype, smooth=True)
