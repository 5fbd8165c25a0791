"""Samples of the functions that reshape, join, repeat, roll, pad and mask tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from abstract_api import errors
from abstract_api.backend import DType, HostArray, dtypes as dt
from abstract_conformance._samples.exact import Index, build, elements, replaced, stretched, typed
from abstract_conformance._samples.inputs import awkward, ordinary
from abstract_conformance._samples.sample import Sample, samples

Case = tuple[str, Sequence[Index], Any]


def moving(op: str, *cases: Case, symbolic: bool = True) -> None:
    """Register an op that only moves elements. A case is `(code, shapes of x y z, reference)`."""

    @samples(op)
    def generate(dtype: DType) -> Iterator[Sample]:
        for code, shapes, reference in cases:
            inputs = {"xyz"[i]: ordinary(shape, dtype, i) for i, shape in enumerate(shapes)}
            yield Sample(
                code,
                inputs,
                reference,
                dtype,
                smooth=not isinstance(reference, type),
                symbolic=symbolic,
            )
        # The first case again, on values whose every bit must survive.
        code, shapes, reference = cases[0]
        values = awkward(dtype)
        inputs = {"xyz"[i]: np.resize(np.roll(values, i), shape) for i, shape in enumerate(shapes)}
        yield Sample(code, inputs, reference, dtype, symbolic=symbolic)


def _reshaped(*shape: int) -> Callable[[HostArray], HostArray]:
    def reference(x: HostArray) -> HostArray:
        values = iter(elements(x))
        return build(shape, lambda _: next(values))

    return reference


moving(
    "reshape",
    ("ab.reshape(x, (6, -1))", [(2, 3, 5)], _reshaped(6, 5)),
    ("ab.reshape(x, (-1, x.shape[0]))", [(2, 3)], _reshaped(3, 2)),
    ("x.reshape(1, 1)", [()], _reshaped(1, 1)),
    ("ab.reshape(x, ())", [(1, 1)], _reshaped()),
    ("ab.reshape(x, [-1, 3])", [(2, 0)], _reshaped(0, 3)),
    ("ab.expand_dims(x, axis=(0, -1))", [(2, 3)], _reshaped(1, 2, 3, 1)),
    ("ab.squeeze(x, axis=-2)", [(2, 1, 3)], _reshaped(2, 3)),
    ("ab.reshape(x, (4, -1))", [(2, 3)], errors.ShapeError),
    ("ab.reshape(x, (-1, -1))", [(2, 3)], errors.ShapeError),
    ("ab.reshape(x, (-2, -3))", [(2, 3)], errors.ShapeError),
    ("ab.reshape(x, (0, -1))", [(0, 3)], errors.ShapeError),
    ("ab.expand_dims(x, axis=-2)", [()], errors.AxisError),
    ("ab.squeeze(x, axis=0)", [(2, 0)], errors.ShapeError),
)


def _permuted(*axes: int) -> Callable[[HostArray], HostArray]:
    return lambda x: build(
        [x.shape[axis] for axis in axes],
        lambda i: x[tuple(i[axes.index(axis)] for axis in range(x.ndim))],
    )


moving(
    "permute_dims",
    ("ab.permute_dims(x, (2, 0, 1))", [(2, 3, 5)], _permuted(2, 0, 1)),
    ("ab.permute_dims(x, [-1, 0])", [(0, 3)], _permuted(1, 0)),
    ("ab.permute_dims(x, ())", [()], _permuted()),
    ("x.mT", [(2, 3, 4)], _permuted(0, 2, 1)),
    ("x.T", [(2, 3)], _permuted(1, 0)),
    ("ab.moveaxis(x, (0, 1), (-1, 0))", [(2, 3, 4)], _permuted(1, 2, 0)),
    ("ab.permute_dims(x, (0, 0))", [(2, 2)], errors.ShapeError),
    ("ab.permute_dims(x, (0,))", [(2, 2)], errors.ShapeError),
)


def _broadcast(*shape: int) -> Callable[[HostArray], HostArray]:
    return lambda x: build(shape, lambda i: x[stretched(x.shape, i)])


moving(
    "broadcast_to",
    ("ab.broadcast_to(x, (2, 5, 3, 6))", [(5, 1, 6)], _broadcast(2, 5, 3, 6)),
    ("ab.broadcast_to(x, (2, 0))", [(1,)], _broadcast(2, 0)),
    ("ab.broadcast_to(x, ())", [()], _broadcast()),
    ("ab.broadcast_to(x, (3,))", [(2,)], errors.ShapeError),
    ("ab.broadcast_to(x, (3,))", [(1, 3)], errors.ShapeError),
    ("ab.broadcast_to(x, (-1,))", [(1,)], errors.ShapeError),
)


def _joined(axis: int) -> Callable[..., HostArray]:
    def reference(*parts: HostArray) -> HostArray:
        origins = [(part, i) for part in parts for i in range(part.shape[axis])]

        def element(index: Index) -> Any:
            part, i = origins[index[axis]]
            return part[replaced(index, axis, i)]

        return build(replaced(parts[0].shape, axis, len(origins)), element)

    return reference


moving(
    "concat",
    ("ab.concat([x, y, z], axis=-1)", [(3, 9), (3, 0), (3, 2)], _joined(1)),
    ("ab.concat((x, y))", [(2, 3), (1, 3)], _joined(0)),
    ("ab.concat([x])", [(2,)], _joined(0)),
    ("ab.concat([x, y], axis=None)", [(2, 2), ()], lambda x, y: elements(x) + elements(y)),
    ("ab.stack([x, y], axis=1)", [(3,), (3,)], lambda *xs: build((3, 2), lambda i: xs[i[1]][i[0]])),
    ("ab.concat([x, y])", [(2, 3), (2, 2)], errors.ShapeError),
    ("ab.concat([x, y])", [(2, 3), (0,)], errors.ShapeError),
    ("ab.concat([x, y])", [(), ()], errors.ShapeError),
    ("ab.stack([x, y])", [(2,), (3,)], errors.ShapeError),
)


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
