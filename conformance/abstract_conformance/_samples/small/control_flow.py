"""Samples of the ops that hold functions."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

from abstract_api import errors
from abstract_api.backend import DType, HostArray, dtypes as dt
from abstract_conformance._samples.exact import build, each, elements, typed
from abstract_conformance._samples.inputs import awkward, ordinary
from abstract_conformance._samples.sample import Sample, samples


def _pair(shape: tuple[int, ...], dtype: DType) -> dict[str, HostArray]:
    return {"x": ordinary(shape, dtype), "y": ordinary(shape, dtype, 1)}


@samples("cond")
def _cond(dtype: DType) -> Iterator[Sample]:
    code = "ab.cond(p, lambda a: a * y, lambda a: a, x)"
    for taken, shape in [(True, (2, 3)), (False, ()), (True, (0,))]:
        inputs = {"p": typed(taken, dt.bool), **_pair(shape, dtype)}
        reference = each(lambda p, x, y: x * y if p else x)
        yield Sample(code, inputs, reference, dtype, ulps=2, smooth=True)
    lookup = "ab.cond(i < 4, lambda: x[i], lambda: x[0])"
    x = ordinary((4,), dtype)
    yield Sample(lookup, {"i": typed(9, dt.int64), "x": x}, lambda i, x: x[0], dtype, smooth=True)
    yield Sample("ab.cond(True, lambda: x, lambda: x[0])", {"x": x}, errors.ShapeError)


def _swapped(count: HostArray, x: HostArray, y: HostArray) -> HostArray:
    return y if count[()] % 2 else x


@samples("while_loop")
def _while_loop(dtype: DType) -> Iterator[Sample]:
    code = "ab.while_loop(lambda c: c[0] < n, lambda c: (c[0] + 1, c[2], c[1]), (0, x, y))[1]"
    for count, shape in [(3, (2, 3)), (0, ()), (2, (0,))]:
        inputs = {"n": typed(count, dt.int64), **_pair(shape, dtype)}
        yield Sample(code, inputs, _swapped, dtype, smooth=True)


def _running_products(reverse: bool, x: HostArray, y: HostArray) -> HostArray:
    def element(index: tuple[int, ...]) -> Any:
        before = range(len(x) - 1, index[0], -1) if reverse else range(index[0])
        factors = [x[(i, *index[1:])] for i in before]
        return list(itertools.accumulate(factors, lambda a, b: a * b, initial=y[index[1:]]))[-1]

    return build(x.shape, element)


@samples("scan")
def _scan(dtype: DType) -> Iterator[Sample]:
    for shape, reverse in [((3, 2), False), ((3,), True), ((0, 2), False)]:
        code = f"ab.scan(lambda c, a: (c * a, c), y, x, reverse={reverse})[1]"
        inputs = {"x": ordinary(shape, dtype), "y": ordinary(shape[1:], dtype, 1)}
        yield Sample(code, inputs, partial(_running_products, reverse), dtype, ulps=4, smooth=True)
    last = "ab.scan(lambda c, a: (a, None), x[0], x)[0]"
    yield Sample(last, {"x": awkward(dtype)}, lambda x: elements(x)[-1], dtype)


@samples("remat")
def _remat(dtype: DType) -> Iterator[Sample]:
    code, reference = "ab.remat(lambda a: a * y)(x)", each(lambda x, y: x * y)
    yield Sample(code, _pair((2, 3), dtype), reference, dtype, ulps=2, smooth=True)


@samples("custom_vjp", dt.FLOATING)
def _custom_vjp(dtype: DType) -> Iterator[Sample]:
    inputs, reference = {"x": ordinary((2, 3), dtype)}, each(lambda x: x * x * x)
    yield Sample("cube(x)", inputs, reference, dtype, ulps=4, smooth=True, refuses="jvp")


@samples("custom_jvp", dt.FLOATING)
def _custom_jvp(dtype: DType) -> Iterator[Sample]:
    inputs, reference = {"x": ordinary((2, 3), dtype)}, each(lambda x: x * x)
    yield Sample("squared(x)", inputs, reference, dtype, ulps=2, smooth=True)
