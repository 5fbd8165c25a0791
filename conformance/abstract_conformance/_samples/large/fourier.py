"""Large samples of the Fourier transforms."""

from __future__ import annotations

import cmath
import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from abstract_api.backend import DType, HostArray, dtypes as dt
from abstract_conformance._samples.exact import Index, replaced
from abstract_conformance._samples.inputs import complex_of
from abstract_conformance._samples.large.arithmetic import product, wide
from abstract_conformance._samples.large.inputs import noise
from abstract_conformance._samples.large_sample import LargeSample, case, large_samples
from abstract_conformance._samples.small.fourier import KINDS

# Powers of two, products of small primes, and lengths with a large prime factor.
_FEW: list[tuple[Index, int]] = [((2, 8192), 1), ((16_384,), 0), ((131, 33), 0)]
_MORE: list[tuple[Index, int]] = [
    ((8192, 2), 0),
    ((3, 4200, 2), 1),
    ((16 * 257,), 0),
    ((4099, 6), 1),
    ((2**13 * 9,), 0),
]


def _dft(x: HostArray, roots: HostArray) -> HostArray:
    """The transform of each row, by Cooley and Tukey's recursion. `roots` are those of unity."""
    rows, n = x.shape
    radix = next(p for p in range(2, n + 1) if n % p == 0)
    k: HostArray = np.arange(n)
    if radix == n:
        return product(x, roots[k[:, None] * k % n])
    parts = x.reshape(rows, -1, radix).swapaxes(1, 2).reshape(rows * radix, -1)
    inner = _dft(parts, roots[::radix]).reshape(rows, radix, 1, -1)
    k = k.reshape(radix, -1)
    terms = [inner[:, j] * roots[j * k % n] for j in range(radix)]
    result: HostArray = sum(terms[1:], terms[0])
    return result.reshape(rows, n)


def _transform(name: str, n: int, axis: int, x: HostArray) -> HostArray:
    sign, half_in, half_out = KINDS[name]
    x = np.moveaxis(wide(x), axis, -1)
    if half_in:
        x = np.concatenate([x, x[..., (n - 1) // 2 : 0 : -1].conj()], -1)
    roots = np.array([cmath.rect(1, sign * math.tau * k / n) for k in range(n)])
    y = _dft(x.reshape(-1, n), roots).reshape(x.shape) / (n if sign == 1 else 1)
    # The real part leaves out what the imaginary parts of the first and last terms add.
    return np.moveaxis(y.real if half_in else y[..., : n // 2 + 1] if half_out else y, -1, axis)


def _generate(name: str, dtype: DType) -> Iterator[LargeSample]:
    half_in = KINDS[name][1]
    out = dt.real_dtype(dtype) if half_in else complex_of(dtype)
    sample = partial(case, dtype=out, ulps=16, cancels=True, needs="fft")
    is_main = dt.real_dtype(dtype) is dt.float32 and "h" not in name
    for shape, axis in _FEW + _MORE * is_main:
        n = shape[axis]
        x = noise(replaced(shape, axis, n // 2 + 1) if half_in else shape, dtype)
        code = f"ab.fft.{name}(x, n={n}, axis={axis})"
        yield sample(code, {"x": x}, _transform(name, n, axis, x))
    if name == "fft":
        x = noise((131, 96), dtype)
        yield sample(
            "ab.fft.fftn(x)", {"x": x}, _transform(name, 131, 0, _transform(name, 96, 1, x))
        )


for _name, (_, _, _half_out) in KINDS.items():
    _dtypes = [dt.float32, dt.float64] if _half_out else [dt.complex64, dt.complex128]
    large_samples(_name, *_dtypes[: 1 if "h" in _name else 2])(partial(_generate, _name))
