"""Samples of derivatives that are easily lost: in tails, at infinities, and in sums of 16 bits."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import mpmath

from abstract_api.backend import DType, dtypes as dt
from abstract_conformance._samples.exact import each, typed
from abstract_conformance._samples.inputs import ordinary, unless_half
from abstract_conformance._samples.sample import Sample, returning, samples

_FORWARD = "ab.jvp(lambda x: {}, (x,), (ab.ones_like(x),))[1]"
_REVERSE = "d(lambda x: {}, x)"


def _slope(f: Callable[[Any], Any], x: float) -> float:
    with mpmath.workprec(200):
        return float(mpmath.diff(f, mpmath.mpf(x)))


def _slopes(
    subject: str, code: str, f: Callable[[Any], Any], points: list[float], ulps: float = 8
) -> None:
    """Both derivatives of an elementwise function, each to its own last digits."""

    @samples(subject, dt.REAL_FLOATING)
    def generate(dtype: DType) -> Iterator[Sample]:
        for way in _REVERSE, _FORWARD:
            yield Sample(
                way.format(code),
                {"x": typed(points, dtype)},
                each(partial(_slope, f)),
                dtype,
                ulps=unless_half(dtype, ulps),
                signed_zeros=False,
            )


_slopes("tanh", "ab.tanh(x)", mpmath.tanh, [0, 2.5, -3.5, 5, -10, 20])
_slopes("sigmoid", "ab.nn.sigmoid(x)", mpmath.sigmoid, [0, 4, 7, -7, 10, 20, -40])
_slopes("softplus", "ab.nn.softplus(x)", lambda x: mpmath.log1p(mpmath.exp(x)), [-40, -7, 0, 9])
_slopes("expm1", "ab.expm1(x)", mpmath.expm1, [-20, -7, 3])
_slopes("tan", "ab.tan(x)", mpmath.tan, [1.3, 1.55, -4.7])
_slopes("erf", "ab.erf(x)", mpmath.erf, [2.3, -2.9], ulps=16)
_slopes("atan", "ab.atan(x)", mpmath.atan, [0.3, 300, -1000])
# The relative error of exp(x) is |x| times that of x.
_slopes("gelu", "ab.nn.gelu(x)", lambda x: x * mpmath.ncdf(x), [-7, -5.5, -3, 3], ulps=64)
_slopes(
    "gelu_tanh",
    "ab.nn.gelu(x, approximate=True)",
    lambda x: x * mpmath.sigmoid(mpmath.sqrt(8 / mpmath.pi) * (x + mpmath.mpf("0.044715") * x**3)),
    [-6, -5, -3, 3],
    ulps=64,
)


def _backward(name: str, f: Callable[[Any], Any]) -> None:
    @samples(name, dt.REAL_FLOATING)
    def generate(dtype: DType) -> Iterator[Sample]:
        sample = partial(Sample, f"run({name!r}, g, x)", dtype=dtype, ulps=unless_half(dtype, 8))
        for g, x in [((), ()), ((2, 1), (3,))]:
            inputs = {"g": ordinary(g, dtype, 1), "x": ordinary(x, dtype)}
            yield sample(inputs, each(lambda g, x: g * _slope(f, x)), smooth=True)
        ends = typed([-math.inf, -1e4, 1e4, math.inf, math.nan], dtype)
        yield sample({"g": typed(3, dtype), "x": ends}, returning([0, 0, 0, 0, math.nan]))


_backward("tanh_backward", mpmath.tanh)
_backward("sigmoid_backward", mpmath.sigmoid)


def _known(
    subject: str, code: str, x: Any, expected: Any, dtypes: frozenset[DType], **more: Any
) -> None:
    @samples(subject, dtypes)
    def generate(dtype: DType) -> Iterator[Sample]:
        inputs = {"x": typed(x, dtype)}
        yield Sample(code, inputs, returning(expected), dtype, signed_zeros=False, **more)


_INF, _NAN = math.inf, math.nan
_ROWS = [[0, 0, -_INF, -_INF], [-_INF] * 4, [_INF, 3, _INF, -_INF], [_NAN, 0, 0, _INF]]
_LOGSUMEXP = "ab.logsumexp(x, axis=1)"
_SHARES = [[0.5, 0.5, 0, 0], [0.25] * 4, [0.5, 0, 0.5, 0], [_NAN] * 4]
_known("logsumexp", _REVERSE.format(_LOGSUMEXP), _ROWS, _SHARES, dt.REAL_FLOATING)
_known("logsumexp", _FORWARD.format(_LOGSUMEXP), _ROWS, [1, 1, 1, _NAN], dt.REAL_FLOATING)
_known(
    "logsumexp",
    _REVERSE.format(f"{_REVERSE.format(_LOGSUMEXP)}[:, 0]"),
    _ROWS[:3],
    [[0.25, -0.25, 0, 0], [0] * 4, [0] * 4],
    dt.REAL_FLOATING,
)
_known(
    "logsumexp",
    "ab.logsumexp(ab.concat([x[:1], ab.tile(x[1:], (50_000,))]))",
    [0, -20],
    math.log1p(50_000 * math.exp(-20)),
    dt.REAL_FLOATING,
    ulps=8,
    large=True,
)
_known(
    "logaddexp",
    _REVERSE.format("ab.logaddexp(x[:, 0], x[:, 1])"),
    [[-_INF, -_INF], [-_INF, 2], [_INF, 2], [_INF, _INF], [_INF, -_INF]],
    [[0.5, 0.5], [0, 1], [1, 0], [0.5, 0.5], [1, 0]],
    dt.REAL_FLOATING,
)

# On the way, these products leave the range of float16.
_FAR_APART = [2.0**-14, 2.0**-14, 2.0**14, 2.0**14]
_known("prod", _REVERSE.format("ab.prod(x)"), _FAR_APART, _FAR_APART[::-1], dt.REAL_FLOATING)

# In 16 bits, each 1 alone is too small to change 4096.
_known("add", _REVERSE.format("sum([x] * 32) + x * 4096"), [0.0], [4128], dt.HALF)
_known("slice", _REVERSE.format("sum(x[0] for _ in range(32)) + x[0] * 4096"), [0], [4128], dt.HALF)

# Through its vectors, a factorisation has no derivative where values repeat. The values have one.
for _subject, _vectors, _values in [
    ("eigh", "ab.linalg.eigh(x)[1]", "ab.linalg.eigh(x)[0]"),
    ("svd", "ab.linalg.svd(x).U", "ab.linalg.svd(x).S"),
]:
    _repeated = partial(
        _known, _subject, x=[[2, 0], [0, 2]], dtypes=dt.WIDE_REAL_FLOATING, needs="linalg"
    )
    _repeated(_REVERSE.format(_vectors), expected=[[_NAN] * 2] * 2)
    _repeated(_FORWARD.format(_vectors), expected=[[_NAN] * 2] * 2)
    _repeated(_REVERSE.format(f"{_values} ** 2"), expected=[[4, 0], [0, 4]], ulps=8, scale=4)
