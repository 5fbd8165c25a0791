"""Samples of the Fourier transforms, against the sums that define them."""

from __future__ import annotations

import cmath
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from abstract_api import errors
from abstract_api.backend import DType, HostArray, dtypes as dt
from abstract_conformance._samples.exact import Index, build, lane, replaced
from abstract_conformance._samples.inputs import complex_of, ordinary
from abstract_conformance._samples.sample import Sample, returning, samples
from abstract_conformance._samples.small.manipulation import moving

# The sign of the exponent, and whether the input and the output are halves of Hermitian sequences.
KINDS = {
    "fft": (-1, False, False),
    "ifft": (1, False, False),
    "rfft": (-1, False, True),
    "irfft": (1, True, False),
    "hfft": (-1, True, False),
    "ihfft": (1, False, True),
}


def _transform(name: str, n: int | None, axis: int, norm: str, x: HostArray) -> HostArray:
    sign, half_in, half_out = KINDS[name]
    points = n or (2 * (x.shape[axis] - 1) if half_in else x.shape[axis])
    power = 0.5 if norm == "ortho" else (norm == "backward") == (sign == 1)

    def element(index: Index) -> Any:
        values = lane(x, index, axis) + [0] * points
        if half_in:
            values = [
                values[j] if 2 * j <= points else values[points - j].conjugate()
                for j in range(points)
            ]
        turns = (sign * (j * index[axis] % points) / points for j in range(points))
        total = sum(v * cmath.exp(2j * math.pi * t) for v, t in zip(values, turns, strict=False))
        return (total.real if half_in else total) / points**power

    return build(replaced(x.shape, axis, points // 2 + 1 if half_out else points), element)


def _over_two_axes(name: str, sizes: tuple[Any, Any], x: HostArray) -> HostArray:
    first = partial(_transform, "ifft" if name[0] == "i" else "fft", sizes[0], 0, "backward")
    last = partial(_transform, name, sizes[1], 1, "backward")
    return last(first(x)) if name == "irfft" else first(last(x))


def _define(name: str) -> None:
    _, half_in, half_out = KINDS[name]

    @samples(name, dt.FLOATING | {dt.int32})
    def generate(dtype: DType) -> Iterator[Sample]:
        x = ordinary((3, 4), dtype)
        if half_out and dtype in dt.COMPLEX:
            yield Sample(f"ab.fft.{name}(x)", {"x": x}, errors.DTypeError)
            return
        out = complex_of(dtype)
        out = dt.real_dtype(out) if half_in else out

        def sample(code: str, x: HostArray, reference: Callable[..., Any]) -> Sample:
            scale = 32 if dtype in dt.INTEGRAL else 8
            return Sample(
                code,
                {"x": x},
                reference,
                out,
                ulps=16,
                scale=scale,
                signed_zeros=False,
                smooth=True,
                needs="fft",
            )

        for n, axis, norm in [
            (None, -1, "backward"),
            (5, 0, "ortho"),
            (2, 1, "forward"),
            (1, 1, "backward"),
        ]:
            code = f"ab.fft.{name}(x, n={n}, axis={axis}, norm={norm!r})"
            yield sample(code, x, partial(_transform, name, n, axis, norm))
        yield sample(
            f"ab.fft.{name}(x)",
            ordinary((0, 3), dtype),
            partial(_transform, name, None, 1, "backward"),
        )
        if dtype in (dt.float32, dt.complex128):
            for size in (64, 67):
                long = ordinary((size,), dtype)
                reference = partial(_transform, name, None, 0, "ortho")
                yield replace(
                    sample(f"ab.fft.{name}(x, norm='ortho')", long, reference), smooth=False
                )
        if "h" not in name:
            yield sample(f"ab.fft.{name}n(x)", x, partial(_over_two_axes, name, (None, None)))
            yield sample(
                f"ab.fft.{name}n(x, s=[2, 5], axes=[0, 1])",
                x,
                partial(_over_two_axes, name, (2, 5)),
            )
        yield Sample(f"ab.fft.{name}(x, n=0)", {"x": x}, errors.ShapeError)
        yield Sample(f"ab.fft.{name}(x, norm='up')", {"x": x}, errors.ArgumentError)


for _name in KINDS:
    _define(_name)


@samples("fftfreq", dt.REAL_FLOATING)
def _frequencies(dtype: DType) -> Iterator[Sample]:
    for name, cycles in [("fftfreq", [0, 1, 2, -2, -1]), ("rfftfreq", [0, 1, 2])]:
        code = f"ab.fft.{name}(x.shape[0], d=0.5, dtype=x.dtype)"
        expected = returning([k / 2.5 for k in cycles])
        yield Sample(code, {"x": ordinary((5,), dtype)}, expected, dtype, ulps=1)


moving(
    "fftshift",
    ("ab.fft.fftshift(x)", [(5, 4)], lambda x: build((5, 4), lambda i: x[i[0] - 2, i[1] - 2])),
    ("ab.fft.ifftshift(x, axes=0)", [(5,)], lambda x: build((5,), lambda i: x[i[0] - 3])),
)
