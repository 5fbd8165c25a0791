"""Samples of the ops that change shapes, and that join tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from abstract_api import errors
from abstract_api.backend import DType, HostArray
from abstract_conformance._samples.exact import Index, build, elements, replaced, stretched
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
