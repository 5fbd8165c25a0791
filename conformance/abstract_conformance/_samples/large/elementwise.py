"""Large samples of elementwise ops. They draw from the small ones, whose results are exact."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from abstract_api.backend import DType, HostArray, dtypes as dt
from abstract_conformance._samples.exact import Index
from abstract_conformance._samples.large.inputs import LONG, integers, noise
from abstract_conformance._samples.large_sample import LargeSample, case, large_samples
from abstract_conformance._samples.sample import Sample, samples_of

_SEE_THE_SIGN_OF_NAN = "copysign", "signbit"


def _like(small: Sample, inputs: dict[str, HostArray], expected: HostArray) -> LargeSample:
    assert small.dtype is not None
    tolerance = {"ulps": small.ulps, "scale": small.scale, "signed_zeros": small.signed_zeros}
    return case(small.code, inputs, expected, small.dtype, **tolerance)


def _results(small: Sample) -> HostArray:
    assert small.dtype is not None
    return small.expected.astype(small.dtype.numpy)


def _drawn(group: Sequence[Sample], shape: Index, negates_nans: bool) -> LargeSample:
    """Each element is one of the elements of these samples."""

    def draw(arrays: list[HostArray]) -> HostArray:
        pairs = zip(arrays, group, strict=True)
        table = np.concatenate([np.broadcast_to(x, s.expected.shape).ravel() for x, s in pairs])
        return table[integers(shape, len(table))]

    inputs = {name: draw([s.inputs[name] for s in group]) for name in group[0].inputs}
    for x in inputs.values():
        if negates_nans and dt.as_dtype(x.dtype) in dt.REAL_FLOATING:
            x[(x != x) & (integers(shape, 2, 1) == 1)] = -math.nan
    return _like(group[0], inputs, draw(list(map(_results, group))))


def _column_by_row(small: Sample) -> LargeSample:
    """From a sample of a column `x` and a row `y`."""
    x, y = small.inputs.values()
    rows, columns = integers((131,), len(x)), integers((517,), len(y))
    return _like(small, {"x": x[rows], "y": y[columns]}, _results(small)[rows][:, columns])


def _enlarged(subject: str, dtype: DType) -> Iterator[LargeSample]:
    valid = [s for s in samples_of(subject, dtype) if not s.raises]
    # An op's first sample is a plain call.
    plain = [s for s in valid if s.code == valid[0].code]
    by_tolerance = defaultdict(list)
    for small in plain:
        by_tolerance[small.ulps, small.scale, small.signed_zeros].append(small)
    for group in by_tolerance.values():
        for shape in [(LONG,), (33, 131)] if dtype is dt.float32 else [(LONG,)]:
            yield _drawn(group, shape, subject not in _SEE_THE_SIGN_OF_NAN)
    for small in plain:
        if list(small.inputs) == ["x", "y"] and small.inputs["x"].shape[1:] == (1,):
            yield _column_by_row(small)


_ARITHMETIC = "add subtract multiply divide pow abs negative square"
_COMPARISONS = "equal not_equal less less_equal greater greater_equal maximum minimum where clip"
_ACTIVATIONS = "relu sigmoid silu gelu gelu_tanh"
_BITS = "bitwise_and bitwise_or bitwise_xor bitwise_invert"
for _names, _dtypes in [
    (_ARITHMETIC, [dt.int32, dt.bfloat16, dt.float32, dt.complex64]),
    (_COMPARISONS, [dt.int64, dt.bfloat16, dt.float32]),
    ("floor_divide remainder sign", [dt.int32, dt.float32]),
    ("add multiply exp log sqrt tanh", [dt.float16, dt.float64]),
    ("exp log sqrt tanh erf reciprocal isnan isfinite", [dt.bfloat16, dt.float32]),
    ("expm1 log1p log2 log10 logaddexp erfc hypot", [dt.float32]),
    ("sin cos tan asin acos atan atan2 sinh cosh asinh acosh atanh", [dt.float32]),
    ("floor ceil trunc round copysign signbit nextafter isinf", [dt.float32]),
    ("exp conj real imag", [dt.complex64]),
    (_BITS, [dt.bool, dt.uint8, dt.int64]),
    ("bitwise_left_shift bitwise_right_shift", [dt.int32, dt.uint32, dt.uint64]),
    ("logical_and logical_or logical_xor logical_not", [dt.bool]),
    (f"{_ACTIVATIONS} leaky_relu elu softplus log_sigmoid", [dt.bfloat16, dt.float32]),
    (" ".join(f"{n}_backward" for n in [*_ACTIVATIONS.split(), "tanh"]), [dt.bfloat16, dt.float32]),
]:
    for _name in _names.split():
        large_samples(_name, *_dtypes)(partial(_enlarged, _name))

_CAST_TO = dt.bool, dt.uint8, dt.int32, dt.int64, dt.float16, dt.bfloat16, dt.float32


def _conversions(subject: str, dtype: DType) -> Iterator[LargeSample]:
    for small in samples_of(subject, dtype):
        if not small.raises and small.dtype in _CAST_TO and small.inputs["x"].ndim:
            yield _drawn([small], (LONG,), negates_nans=subject == "astype")


large_samples("astype", dt.int64, dt.bfloat16, dt.float32, dt.float64)(
    partial(_conversions, "astype")
)
large_samples("bitcast", dt.int32, dt.float32)(partial(_conversions, "bitcast"))


@large_samples("copy", dt.bool, dt.bfloat16, dt.float32)
def _copy(dtype: DType) -> Iterator[LargeSample]:
    x = noise((131, 517), dtype)
    yield case("ab.asarray(x, copy=True)", {"x": x}, x, dtype)


@large_samples("iota", dt.int32, dt.float32)
def _iota(dtype: DType) -> Iterator[LargeSample]:
    yield case(f"ab.arange({LONG}, dtype=ab.{dtype})", {}, list(range(LONG)), dtype)


@large_samples("full", dt.uint8, dt.float32)
def _full(dtype: DType) -> Iterator[LargeSample]:
    yield case(f"ab.full({LONG}, 7, dtype=ab.{dtype})", {}, [7] * LONG, dtype)
