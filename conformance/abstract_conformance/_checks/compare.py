"""Comparing a result with what was expected."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

import abstract_api as ab
from abstract_api.backend import DType, HostArray, dtypes as dt
from abstract_api.rtti import isa
from abstract_conformance._checks.watch import WATCH
from abstract_conformance._samples.exact import FORMATS, Index, exact, positions, spacing
from abstract_conformance._samples.large_sample import LargeSample
from abstract_conformance._samples.sample import Sample


def require(condition: object, message: str) -> None:
    """Fail the check unless `condition` holds. Unlike `assert`, this survives `python -O`."""
    if not condition:
        raise AssertionError(message)


def require_equal(found: object, expected: object, what: str = "the result") -> None:
    """Fail the check unless the two are equal."""
    require(found == expected, f"{what} is {found!r}, not {expected!r}")


def compare(result: Any, sample: Sample, device: ab.AbstractContext) -> None:
    """Require the sample's value, dtype and shape, both as inferred and as computed."""
    if not isinstance(sample, LargeSample):
        _compare_one(result, sample.expected, sample, device)
        return
    results = ab.tree.leaves(result)
    require_equal(len(results), len(sample.reference), "the number of results")
    for i, (one, expected) in enumerate(zip(results, sample.reference, strict=True)):
        scale = _largest(expected) if sample.cancels else sample.scale
        try:
            _compare_one(one, expected, replace(sample, scale=scale), device)
        except AssertionError as error:
            shapes = ", ".join(f"{name}{list(x.shape)}" for name, x in sample.inputs.items())
            which = f"in result {i}, " if len(results) > 1 else ""
            raise AssertionError(
                f"{which}{error}" + (f", for {shapes}" if shapes else "")
            ) from None


def _compare_one(
    result: ab.Tensor, expected: HostArray, sample: Sample, device: ab.AbstractContext
) -> None:
    dtype = sample.dtype
    assert dtype is not None
    array = np.asarray(result)
    require_equal(result.device, device, "the device")
    require_equal((result.dtype, result.shape), (dtype, expected.shape), "the inferred spec")
    require_equal(
        (array.dtype.name, array.shape), (dtype.name, expected.shape), "the computed spec"
    )
    if dtype in dt.FLOATING:
        WATCH.worst_ulps = WATCH.worst_ulps or 0.0
    if array.tobytes() == expected.astype(array.dtype).tobytes():
        return
    flushes = isa(device, ab.ImmediateContext) and device.flushes_subnormals
    indices: Iterable[Index] = positions(expected.shape)
    if dtype in dt.FLOATING:
        errors = _errors(array, expected, sample, flushes)
        WATCH.worst_ulps = max(WATCH.worst_ulps or 0.0, float(errors.max(initial=0)))
    if isinstance(sample, LargeSample):  # It takes too long to ask `_close` about each element.
        doubtful = errors > sample.ulps if dtype in dt.FLOATING else array != expected
        if not (indices := list(map(tuple, np.argwhere(doubtful).tolist()))):
            return
    found, expected = exact(array), exact(expected)
    for index in indices:
        wanted = expected[index]
        if not _close(found[index], wanted, dtype, sample, flushes):
            where = f"at {list(index)}, " if index else ""
            allowed = f" within {sample.ulps} ULP" if sample.ulps and dtype in dt.FLOATING else ""
            raise AssertionError(f"{where}got {found[index]!r}, expected {wanted!r}{allowed}")


def _magnitudes(x: HostArray) -> HostArray:
    """The size of the greater part of each element, or 0 where that is not finite."""
    x = x.astype(complex if x.dtype.kind == "c" else float)
    sizes = np.maximum(abs(x.real), abs(x.imag))
    return np.where(np.isfinite(sizes), sizes, 0)


def _largest(x: HostArray) -> float:
    return float(_magnitudes(x).max())


def _errors(found: HostArray, wanted: HostArray, sample: Sample, flushes: bool) -> HostArray:
    """The error of each float in ULPs. It is infinite for a wrong NaN, infinity or sign of zero."""
    assert sample.dtype is not None
    is_complex = sample.dtype in dt.COMPLEX
    precision, lowest, _ = FORMATS[dt.real_dtype(sample.dtype)]
    errors = np.zeros(wanted.shape)
    with np.errstate(all="ignore"):
        found, wanted = (x.astype(complex if is_complex else float) for x in (found, wanted))
        sizes = np.maximum(_magnitudes(wanted), max(sample.scale, math.ldexp(1, lowest)))
        unit = np.ldexp(1.0, np.frexp(sizes)[1] - precision)
        for part in (np.real, np.imag)[: 1 + is_complex]:
            a, b = part(found), part(wanted)
            agrees = a == b
            if flushes:
                agrees |= (a == 0) & (abs(b) < _smallest_normal(dt.real_dtype(sample.dtype)))
            error = np.where(agrees | (np.isnan(a) & np.isnan(b)), 0, abs(a - b) / unit)
            is_wrong = np.isnan(error) | (
                agrees & (np.signbit(a) != np.signbit(b)) & sample.signed_zeros
            )
            errors = np.maximum(errors, np.where(is_wrong, math.inf, error))
    return errors


def _close(found: Any, wanted: Any, dtype: DType, sample: Sample, flushes: bool = False) -> bool:
    if dtype not in dt.FLOATING:
        return bool(found == wanted)
    if dtype in dt.COMPLEX:
        # Each part is held to the size of the whole number.
        parts = wanted.real, wanted.imag
        scale = max([sample.scale, *(abs(part) for part in parts if math.isfinite(part))])
        whole = replace(sample, scale=scale)
        pairs = zip((found.real, found.imag), parts, strict=True)
        return all(_close(a, b, dt.real_dtype(dtype), whole, flushes) for a, b in pairs)
    if math.isnan(wanted) or math.isnan(found):
        return math.isnan(wanted) and math.isnan(found)
    if found == wanted or (flushes and found == 0 and abs(wanted) < _smallest_normal(dtype)):
        return not sample.signed_zeros or math.copysign(1, found) == math.copysign(1, wanted)
    allowed = sample.ulps * spacing(max(abs(wanted), sample.scale), dtype)
    return math.isfinite(wanted) and bool(abs(found - wanted) <= allowed)


def _smallest_normal(dtype: DType) -> float:
    """Where the dtype is computed, which for a 16-bit float is in float32."""
    return math.ldexp(1, FORMATS[dt.float32 if dtype in dt.HALF else dtype][1])
