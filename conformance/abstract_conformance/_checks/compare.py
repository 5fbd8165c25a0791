"""Comparing a result with what was expected."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

import abstract_api as ab
from abstract_api.backend import DType, HostArray, dtypes as dt
from abstract_api.rtti import isa
from abstract_conformance._checks.watch import WATCH
from abstract_conformance._samples.exact import FORMATS, exact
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
    allowed = ""
    if dtype in dt.FLOATING:
        flushes = isa(device, ab.ImmediateContext) and device.flushes_subnormals
        errors = _errors(array, expected, sample, flushes)
        WATCH.worst_ulps = max(WATCH.worst_ulps or 0.0, float(errors.max(initial=0)))
        is_wrong = errors > sample.ulps
        allowed = f" within {sample.ulps} ULP" if sample.ulps else ""
    else:
        is_wrong = array != expected
    if np.any(is_wrong):
        index = tuple(np.argwhere(is_wrong)[0].tolist())
        where = f"at {list(index)}, " if index else ""
        found, wanted = exact(array)[index], exact(expected)[index]
        raise AssertionError(f"{where}got {found!r}, expected {wanted!r}{allowed}")


def _magnitudes(x: HostArray) -> HostArray:
    """The size of the greater finite part of each element, or 0 if it has none."""
    x = x.astype(complex)
    real, imag = (np.where(np.isfinite(part), abs(part), 0) for part in (x.real, x.imag))
    return np.asarray(np.maximum(real, imag))


def _largest(x: HostArray) -> float:
    return float(_magnitudes(x).max())


def _errors(found: HostArray, wanted: HostArray, sample: Sample, flushes: bool) -> HostArray:
    """The error of each float in ULPs. It is infinite for a wrong NaN, infinity or sign of zero.

    Each part of a complex number is held to the size of the whole number.
    """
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
            # A difference must not underflow to an error of 0, which an exact sample would allow.
            distance = np.maximum(abs(a - b) / unit, math.ulp(0))
            error = np.where(agrees | (np.isnan(a) & np.isnan(b)), 0, distance)
            has_wrong_sign = agrees & (np.signbit(a) != np.signbit(b)) & sample.signed_zeros
            errors = np.maximum(errors, np.where(np.isnan(error) | has_wrong_sign, math.inf, error))
    return errors


def _smallest_normal(dtype: DType) -> float:
    """Where the dtype is computed, which for a 16-bit float is in float32."""
    return math.ldexp(1, FORMATS[dt.float32 if dtype in dt.HALF else dtype][1])
