"""Samples of the ops that make, cast and pass on tensors."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator
from functools import partial
from typing import Any

from abstract_api import errors
from abstract_api.backend import DType, dtypes as dt
from abstract_conformance._samples.exact import build, each, elements, exact, rounded, typed
from abstract_conformance._samples.inputs import awkward, ordinary
from abstract_conformance._samples.sample import Sample, literal, returning, samples


def _cast(target: DType, x: Any) -> Any:
    if isinstance(x, float) and target in dt.INTEGRAL:
        low, high = dt.integer_range(target)
        return 0 if math.isnan(x) else int(max(low, min(x, high)))
    return x


@samples("astype")
def _astype(dtype: DType) -> Iterator[Sample]:
    edges = [
        sign * (2.0**bits + d)
        for bits in (7, 8, 15, 16, 31, 32, 63, 64)
        for d in (-1, 0)
        for sign in (1, -1)
    ]
    values = typed(elements(exact(awkward(dtype))) + edges * (dtype in dt.FLOATING), dtype)
    yield Sample("run('astype', x, dtype=x.dtype)", {"x": values}, lambda x: x, dtype)
    for target in dt.in_order(dt.ALL_DTYPES - {dtype}):
        if dtype in dt.COMPLEX and target in dt.REAL:
            yield Sample(f"ab.astype(x, ab.{target})", {"x": values}, errors.DTypeError)
            continue
        code, reference = f"ab.astype(x, ab.{target})", each(partial(_cast, target))
        yield Sample(code, {"x": values}, reference, target)
        yield Sample(code, {"x": ordinary((), dtype)}, reference, target, smooth=True)


_STRUCT_CODES = {
    **dict(zip(dt.in_order(dt.INTEGRAL), "bhiqBHIQ", strict=True)),
    dt.float16: "e",
    dt.float32: "f",
    dt.float64: "d",
}


def _reinterpret(source: DType, target: DType, x: Any) -> Any:
    # A bfloat16 is the upper half of a float32.
    data = (
        struct.pack("<f", x)[2:]
        if source is dt.bfloat16
        else struct.pack(f"<{_STRUCT_CODES[source]}", x)
    )
    if target is dt.bfloat16:
        return struct.unpack("<f", b"\0\0" + data)[0]
    return struct.unpack(f"<{_STRUCT_CODES[target]}", data)[0]


@samples("bitcast", dt.REAL)
def _bitcast(dtype: DType) -> Iterator[Sample]:
    for target in dt.in_order(dt.REAL):
        code = f"run('bitcast', x, dtype=ab.{target})"
        for x in (ordinary((2, 3), dtype), ordinary((), dtype)):
            if target.bits != dtype.bits:
                yield Sample(code, {"x": x}, errors.DTypeError)
                break
            yield Sample(code, {"x": x}, each(partial(_reinterpret, dtype, target)), target)


def _identity(op: str, code: str, smooth: bool = True) -> None:
    @samples(op)
    def generate(dtype: DType) -> Iterator[Sample]:
        yield Sample(code, {"x": awkward(dtype)}, lambda x: x, dtype)
        for shape in [(), (0, 2), (2, 3)]:
            yield Sample(code, {"x": ordinary(shape, dtype)}, lambda x: x, dtype, smooth=smooth)


_identity("copy", "ab.asarray(x, copy=True)")
_identity("from_dlpack", "ab.from_dlpack(x, copy=True)")
_identity("stop_gradient", "ab.stop_gradient(x)", smooth=False)
_identity("call", "ab.trace(lambda y: y[...], ab.TensorSpec(None, x.dtype))(x)")


@samples("constant")
def _constants(dtype: DType) -> Iterator[Sample]:
    values = elements(exact(awkward(dtype)))
    cases: list[Any] = [values, values[-1], [[], []]]
    for data in cases:
        yield Sample(f"ab.asarray({literal(data)}, dtype=ab.{dtype})", {}, returning(data), dtype)
    yield Sample(f"ab.asarray([[1], [1, 0]], dtype=ab.{dtype})", {}, errors.ShapeError)


@samples("full")
def _full(dtype: DType) -> Iterator[Sample]:
    for value in elements(exact(awkward(dtype)))[:: 7 if dtype in dt.COMPLEX else 1]:
        yield Sample(
            f"ab.full(2, {literal(value)}, dtype=ab.{dtype})", {}, returning([value] * 2), dtype
        )
    for name, value in [("zeros", 0), ("ones", 1), ("empty", 0)]:
        for shape in [(), (0, 2), (2, 3)]:
            expected = returning(build(shape, returning(value)))
            yield Sample(f"ab.{name}({shape}, dtype=ab.{dtype})", {}, expected, dtype)
            yield Sample(f"ab.{name}_like(x)", {"x": ordinary(shape, dtype)}, expected, dtype)
    x = ordinary((3,), dtype)
    yield Sample("ab.full_like(x, x.shape[0])", {"x": x}, returning([rounded(3, dtype)] * 3), dtype)
    yield Sample(f"ab.zeros((2, -1), dtype=ab.{dtype})", {}, errors.ShapeError, dtype)
    if dtype in dt.INTEGRAL:
        beyond = dt.integer_range(dtype)[1] + 1
        yield Sample(f"ab.full(2, {beyond}, dtype=ab.{dtype})", {}, errors.RangeError, dtype)


@samples("iota", dt.REAL)
def _iota(dtype: DType) -> Iterator[Sample]:
    for bounds in [(5,), (0,), (3, 1), (2, 11, 3), (9, 2, -2)]:
        code = f"ab.arange({', '.join(map(str, bounds))}, dtype=ab.{dtype})"
        yield Sample(code, {}, returning(list(range(*bounds))), dtype)
    x = {"x": ordinary((5,), dtype)}
    yield Sample("ab.arange(1, 2 * x.shape[0], 4, dtype=x.dtype)", x, returning([1, 5, 9]), dtype)
    diagonal = build((2, 5), lambda i: i[1] - i[0] == 1)
    yield Sample("ab.eye(2, x.shape[0], k=1, dtype=x.dtype)", x, returning(diagonal), dtype)
