"""Large samples of matrix products."""

from __future__ import annotations

from collections.abc import Iterator

from abstract_api.backend import DType, dtypes as dt
from abstract_conformance._samples.exact import Index
from abstract_conformance._samples.inputs import unless_half
from abstract_conformance._samples.large.arithmetic import product, total, transposed, wide
from abstract_conformance._samples.large.inputs import LONG, noise
from abstract_conformance._samples.large_sample import LargeSample, case, large_samples

_SHAPES: list[tuple[Index, Index]] = [
    ((131, 67), (67, 133)),
    # Tensor cores take only multiples of 8.
    ((64, 256), (256, 136)),
    ((9, 4099), (4099, 7)),
    ((2, 3, 77, 64), (2, 1, 64, 33)),
]
_THIN: list[tuple[Index, Index]] = [
    ((1, 517), (517, 131)),
    ((131, 517), (517, 1)),
    ((LONG, 3), (3, 2)),
    ((2, 3), (3, LONG)),
    ((2, LONG), (LONG, 3)),
    ((LONG, 1, 2), (LONG, 2, 2)),
]


def _tolerance(dtype: DType) -> dict[str, float]:
    # TF32, or a sum in 16 bits, is off by a hundred times as much.
    return {"ulps": unless_half(dtype, 32), "cancels": True}


@large_samples("matmul", dt.int32, dt.float16, dt.bfloat16, dt.float32, dt.float64, dt.complex64)
def _matmul(dtype: DType) -> Iterator[LargeSample]:
    for left, right in _SHAPES + _THIN * (dtype is dt.float32):
        x, y = noise(left, dtype), noise(right, dtype, 1)
        yield case("x @ y", {"x": x, "y": y}, product(wide(x), wide(y)), dtype, **_tolerance(dtype))


@large_samples("linear", dt.bfloat16, dt.float32)
def _linear(dtype: DType) -> Iterator[LargeSample]:
    for rows, size, out in (154, 128, 72), (4099, 33, 5):
        shapes = {"x": (rows, size), "w": (out, size), "c": (out,), "g": (rows, out)}
        inputs = {name: noise(shape, dtype, 1) for name, shape in shapes.items()}
        x, w, c, g = map(wide, inputs.values())
        y, code = product(x, w.T) + c, "run('linear', x, w, c)"
        yield case(code, inputs, y, dtype, **_tolerance(dtype))
        slopes = product(g, w), product(g.T, x), total(g, 0)[0]
        gradients = f"ab.vjp(lambda x, w, c: {code}, x, w, c)[1](g)"
        yield case(gradients, inputs, slopes, dtype, **_tolerance(dtype))


@large_samples("einsum", dt.float32)
def _einsum(dtype: DType) -> Iterator[LargeSample]:
    x, y = noise((2, 77, 3, 64), dtype), noise((2, 33, 3, 64), dtype, 1)
    expected = product(wide(x).swapaxes(1, 2), transposed(wide(y).swapaxes(1, 2)))
    code = "ab.einsum('bqhd,bkhd->bhqk', x, y)"
    yield case(code, {"x": x, "y": y}, expected, dtype, **_tolerance(dtype))


@large_samples("vecdot", dt.float32, dt.complex64)
def _vecdot(dtype: DType) -> Iterator[LargeSample]:
    for shape, axis in ((17, 4099), -1), ((4099, 17), -2):
        x, y = noise(shape, dtype), noise(shape, dtype, 1)
        expected = total(wide(x).conj() * wide(y), axis).squeeze(axis)
        code = f"ab.vecdot(x, y, axis={axis})"
        yield case(code, {"x": x, "y": y}, expected, dtype, **_tolerance(dtype))
