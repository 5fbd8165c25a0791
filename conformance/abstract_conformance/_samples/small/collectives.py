"""Samples of the collectives. Every rank has the same inputs, so they hold for any number."""

from __future__ import annotations

from collections.abc import Iterator

from abstract_api import errors
from abstract_api.backend import DType, HostArray, dtypes as dt
from abstract_conformance._samples.inputs import awkward, ordinary
from abstract_conformance._samples.sample import Sample, samples


def _same(x: HostArray) -> HostArray:
    return x


@samples("all_reduce")
def _all_reduce(dtype: DType) -> Iterator[Sample]:
    inputs = {"x": ordinary((2, 3), dtype)}
    largest = "ab.distributed.all_reduce(x, 'max')"
    if dtype in dt.COMPLEX:
        yield Sample(largest, inputs, errors.DTypeError)
    else:
        yield Sample(largest, {"x": awkward(dtype)}, _same, dtype, fresh=True)
    if dtype in dt.FLOATING:
        mean = "ab.distributed.all_reduce(x, 'mean')"
        yield Sample(mean, inputs, _same, dtype, ulps=2, smooth=True, fresh=True)
    yield Sample("ab.distributed.all_reduce(x, 'median')", inputs, errors.ArgumentError)


@samples("all_gather")
def _all_gather(dtype: DType) -> Iterator[Sample]:
    for x in (awkward(dtype), ordinary((2, 0), dtype)):
        yield Sample("ab.distributed.all_gather(x[None])[-1]", {"x": x}, _same, dtype, fresh=True)


@samples("reduce_scatter", dt.FLOATING)
def _reduce_scatter(dtype: DType) -> Iterator[Sample]:
    code = "ab.distributed.reduce_scatter(ab.distributed.all_gather(x, axis=1), 'mean', axis=-1)"
    yield Sample(code, {"x": ordinary((2, 3), dtype)}, _same, dtype, ulps=2, smooth=True)
    # Only an empty axis divides among any number of ranks without being gathered first.
    yield Sample("ab.distributed.reduce_scatter(x)", {"x": ordinary((0, 3), dtype)}, _same, dtype)


@samples("all_to_all")
def _all_to_all(dtype: DType) -> Iterator[Sample]:
    # The gathered axis divides among any number of ranks, and each piece of it is `x`.
    gathered = "ab.distributed.all_gather(x[None, None], axis=1)"
    code = f"ab.distributed.all_to_all({gathered}, split_axis=1, concat_axis=0)[-1, 0]"
    for x in (awkward(dtype), ordinary((2, 0), dtype)):
        yield Sample(code, {"x": x}, _same, dtype, fresh=True)
    if dtype in dt.FLOATING:
        yield Sample(code, {"x": ordinary((2, 3), dtype)}, _same, dtype, smooth=True)
    empty = {"x": ordinary((0, 3), dtype)}
    yield Sample("ab.distributed.all_to_all(x)", empty, _same, dtype)
    yield Sample("ab.distributed.all_to_all(x, concat_axis=2)", empty, errors.AxisError)


@samples("broadcast")
def _broadcast(dtype: DType) -> Iterator[Sample]:
    for x in (awkward(dtype), ordinary((), dtype)):
        yield Sample("ab.distributed.broadcast(x)", {"x": x}, _same, dtype, fresh=True)
    yield Sample("ab.distributed.broadcast(x, -1)", {"x": x}, errors.ArgumentError)


@samples("same_lanes", frozenset([dt.bool]))
def _same_lanes(dtype: DType) -> Iterator[Sample]:
    yield Sample("run('same_lanes', x)", {"x": ordinary((5,), dtype)}, _same, dtype, fresh=True)
