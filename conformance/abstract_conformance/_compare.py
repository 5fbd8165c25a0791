"""Holding a result against what was expected."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

import abstract_api as ab
from abstract_api.backend import DType, dtypes as dt
from abstract_api.rtti import isa
from abstract_conformance._exact import FORMATS, exact, positions, spacing
from abstract_conformance._samples import Sample


def require(condition: object, message: str) -> None:
    """Fail the check unless `condition` holds. Unlike `assert`, this survives `python -O`."""
    if not condition:
        raise AssertionError(message)


def require_equal(found: object, expected: object, what: str = "the result") -> None:
    """Fail the check unless the two are equal."""
    require(found == expected, f"{what} is {found!r}, not {expected!r}")


def compare(result: ab.Tensor, sample: Sample, device: ab.AbstractContext) -> None:
    """Require the sample's value, dtype and shape, both as inferred and as computed."""
    dtype, expected = sample.dtype, sample.expected
    assert dtype is not None
    array = np.asarray(result)
    require_equal(result.device, device, "the device")
    require_equal((result.dtype, result.shape), (dtype, expected.shape), "the inferred spec")
    require_equal(
        (array.dtype.name, array.shape), (dtype.name, expected.shape), "the computed spec"
    )
    if array.tobytes() == expected.astype(array.dtype).tobytes():
        return
    found = exact(array)
    flushes = isa(device, ab.ImmediateContext) and device.flushes_subnormals
    for index in positions(expected.shape):
        wanted = expected[index]
        if not _close(found[index], wanted, dtype, sample, flushes):
            where = f"at {list(index)}, " if index else ""
            allowed = f" within {sample.ulps} ULP" if sample.ulps and dtype in dt.FLOATING else ""
            raise AssertionError(f"{where}got {found[index]!r}, expected {wanted!r}{allowed}")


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
    if found == wanted or (flushes and found == 0 and _is_flushed(wanted, dtype)):
        return not sample.signed_zeros or math.copysign(1, found) == math.copysign(1, wanted)
    allowed = sample.ulps * spacing(max(abs(wanted), sample.scale), dtype)
    return math.isfinite(wanted) and bool(abs(found - wanted) <= allowed)


def _is_flushed(value: float, dtype: DType) -> bool:
    """Whether it is subnormal where it is computed, which for a 16-bit float is in float32."""
    return abs(value) < math.ldexp(1, FORMATS[dt.float32 if dtype in dt.HALF else dtype][1])
