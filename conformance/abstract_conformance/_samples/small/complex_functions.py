"""Samples of elementwise ops on complex numbers.

Finite values are held to mpmath. At zeros, infinities and NaN the standard follows C99, as does
Python's cmath; the cases that either leaves open are left out.
"""

from __future__ import annotations

import cmath
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

from abstract_api.backend import DType, dtypes as dt
from abstract_conformance._samples.exact import each, elements, exact, largest, typed
from abstract_conformance._samples.inputs import awkward, complex_of, ordinary
from abstract_conformance._samples.numbers import mp
from abstract_conformance._samples.sample import Sample, samples


def _precise(f: Callable[..., Any]) -> Callable[..., Any]:
    return each(lambda *zs: complex(f(*map(mp.mpc, zs))))


def _smooth_samples(
    code: str, f: Callable[..., Any], dtype: DType, arity: int = 1
) -> Iterator[Sample]:
    for shapes in [((), ()), ((0,), (1,)), ((2, 3), (3,)), ((67,), (67,))]:
        inputs = {"xy"[i]: ordinary(shapes[i], dtype, i) for i in range(arity)}
        yield Sample(
            code, inputs, _precise(f), dtype, ulps=16, signed_zeros=False, smooth=shapes[0] != (67,)
        )


def _c99(name: str) -> Callable[[complex], complex | None]:
    def special(z: complex) -> complex | None:
        try:
            result: complex = getattr(cmath, name)(z)
        except (ValueError, OverflowError):
            return None
        # Beside a NaN, signs are mostly unspecified.
        return None if cmath.isnan(z) or cmath.isnan(result) else result

    return special


def _function(name: str, f: Callable[[Any], Any], special: Callable[[complex], Any] | None) -> None:
    @samples(name, dt.COMPLEX)
    def generate(dtype: DType) -> Iterator[Sample]:
        code = f"ab.{name}(x)"
        yield from _smooth_samples(code, f, dtype)
        small = typed([1e-10 + 2e-10j, -1e-5 + 1e-7j, 3e-3 - 1e-3j, 20 + 1j, -3 + 40j], dtype)
        yield Sample(code, {"x": small}, _precise(f), dtype, ulps=16, signed_zeros=False)
        if special:
            values = [z for z in elements(exact(awkward(dtype))) if special(z) is not None]
            values = [z for z in values if not (z.real and z.imag and cmath.isfinite(z))]
            yield Sample(
                code, {"x": typed(values, dtype)}, each(special), dtype, ulps=16, signed_zeros=False
            )
        yield Sample(code, {"x": typed([complex(math.nan, math.nan)], dtype)}, lambda x: x, dtype)


_IN_CMATH = "exp log log10 sqrt sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"
for _name in _IN_CMATH.split():
    _function(_name, getattr(mp, _name), _c99(_name))
_function("expm1", mp.expm1, None)
_function("log1p", mp.log1p, None)
_function("log2", lambda z: mp.log(z, 2), None)
_function("square", lambda z: z * z, None)
_function("reciprocal", lambda z: 1 / z, None)
_function("sign", mp.sign, lambda z: z / abs(z) if z and cmath.isfinite(z) else None if z else 0j)


def _of_two(name: str, f: Callable[[Any, Any], Any]) -> None:
    samples(name, dt.COMPLEX)(lambda dtype: _smooth_samples(f"ab.{name}(x, y)", f, dtype, 2))


_of_two("multiply", operator.mul)
_of_two("divide", operator.truediv)
_of_two("pow", operator.pow)


@samples("divide", dt.COMPLEX)
def _large_quotients(dtype: DType) -> Iterator[Sample]:
    size = largest(dt.real_dtype(dtype)) ** 0.75
    inputs = {
        name: typed([z * size, z / size] * 8, dtype) for name, z in [("x", 3 + 1j), ("y", 1 - 2j)]
    }
    yield Sample("x / y", inputs, _precise(operator.truediv), dtype, ulps=4)


@samples("pow", dt.COMPLEX)
def _powers_of_zero(dtype: DType) -> Iterator[Sample]:
    inputs = {"x": typed([0, 0, 1j, 1j], dtype), "y": typed([0, 2, 0, 3], dtype)}
    yield Sample("x ** y", inputs, lambda x, y: [1, 0, 1, -1j], dtype, ulps=4, signed_zeros=False)


def _of_parts(name: str, f: Callable[[Any], Any], real: bool, ulps: float = 0) -> None:
    @samples(name, dt.COMPLEX if name == "abs" else dt.NUMERIC)
    def generate(dtype: DType) -> Iterator[Sample]:
        out = dt.real_dtype(dtype) if real else dtype
        for x in (awkward(dtype), ordinary((2, 3), dtype), ordinary((), dtype)):
            yield Sample(f"ab.{name}(x)", {"x": x}, each(f), out, ulps=ulps, smooth=x.ndim != 1)


_of_parts("abs", lambda z: math.hypot(z.real, z.imag), real=True, ulps=2)
_of_parts("real", lambda z: z.real, real=True)
_of_parts("imag", lambda z: z.imag, real=True)
_of_parts("conj", lambda z: z.conjugate(), real=False)


@samples("complex", dt.WIDE_REAL_FLOATING)
def _complex(dtype: DType) -> Iterator[Sample]:
    out = complex_of(dtype)
    for x, y in [
        (awkward(dtype)[:, None], awkward(dtype)),
        (ordinary((3,), dtype), ordinary((), dtype)),
    ]:
        yield Sample(
            "run('complex', x, y)", {"x": x, "y": y}, each(complex), out, smooth=x.ndim == 1
        )


def _signed_zero(name: str, z: complex, expected: complex) -> None:
    @samples(name, dt.COMPLEX)
    def generate(dtype: DType) -> Iterator[Sample]:
        inputs = {"x": typed([z, z.conjugate()], dtype)}
        yield Sample(
            f"ab.{name}(x)", inputs, lambda x: [expected, expected.conjugate()], dtype, ulps=1
        )


_signed_zero("acos", 0j, complex(math.pi / 2, -0.0))
_signed_zero("tanh", complex(math.inf, 2), 1 + 0j)
