"""Samples of the ops behind `ab.special`, against mpmath."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from abstract_api import errors
from abstract_api.backend import DType, dtypes as dt
from abstract_conformance._samples.exact import each, typed
from abstract_conformance._samples.inputs import ordinary, unless_half
from abstract_conformance._samples.numbers import mp
from abstract_conformance._samples.sample import Sample, returning, samples

inf, nan = math.inf, math.nan
_Rows = Sequence[Sequence[float]]


def _define(
    op: str,
    call: str,
    f: Callable[..., Any],
    ulps: float,
    hard: _Rows,
    limits: _Rows,
    within: tuple[float, float] = (0.1, 0.9),
    scale: float = 0,
) -> None:
    """Each row of `hard` has the arguments, and each of `limits` the result after them."""
    code, names = f"ab.special.{call}", "xyz"[: len(hard[0])]
    reference = each(lambda *xs: float(f(*map(mp.mpf, xs))))

    @samples(op, dt.REAL_FLOATING | {dt.complex64})
    def generate(dtype: DType) -> Iterator[Sample]:
        def columns(rows: _Rows) -> dict[str, Any]:
            return {name: typed([row[i] for row in rows], dtype) for i, name in enumerate(names)}

        if dtype in dt.COMPLEX:
            yield Sample(code, columns(hard), errors.DTypeError)
            return
        tolerance = unless_half(dtype, ulps)
        plain = {name: ordinary((2, 2)[i % 2 :], dtype, i, within) for i, name in enumerate(names)}
        yield Sample(code, plain, reference, dtype, ulps=tolerance, smooth=True)
        if dtype not in dt.HALF:
            yield Sample(code, columns(hard), reference, dtype, ulps=tolerance, scale=scale)
            expected = returning([row[-1] for row in limits])
            yield Sample(code, columns(limits), expected, dtype, ulps=1, signed_zeros=False)


def _each(*values: float) -> _Rows:
    return [(value,) for value in values]


_define(
    "gammaln",
    "gammaln(x)",
    lambda x: mp.log(abs(mp.gamma(x))),
    16,
    _each(
        1e-30, 0.5, 0.998, 1.001, 1.25, 1.999, 2.5, 7.75, 8.25, 170.5, 1e30, -0.5, -1e-20, -20.25
    ),
    [(1, 0), (2, 0), (0, inf), (-3, inf), (inf, inf), (-inf, inf), (nan, nan)],
    scale=0.125,  # Near 1 and 2, where it is 0, math libraries bound the absolute error.
)
_define(
    "polygamma",
    "digamma(x)",
    mp.digamma,
    16,
    _each(1e-30, 1, 1.4609375, 2, 9.5, 1e30, -0.25, -100.75),
    [(0, -inf), (-2, nan), (inf, inf), (nan, nan)],
)
_define(
    "polygamma",
    "polygamma(1, x)",
    lambda x: mp.psi(1, x),
    16,
    _each(1e-10, 1, 12.5, 1e30, -0.5, -7.125),
    [(0, inf), (-2, inf), (inf, 0), (nan, nan)],
)
_define(
    "polygamma",
    "polygamma(4, x)",
    lambda x: mp.psi(4, x),
    32,
    _each(1e-3, 3, 100, -2.25),
    [(inf, 0)],
    (1, 3),
)
_define(
    "erfcx",
    "erfcx(x)",
    lambda x: mp.exp(x * x) * mp.erfc(x),
    16,
    _each(-5, -1, 1e-20, 3.875, 4, 9, 27, 1e4),
    [(0, 1), (inf, 0), (-inf, inf), (-40, inf), (nan, nan)],
    (-2, 6),
)
_define(
    "erfinv",
    "erfinv(x)",
    mp.erfinv,
    16,
    _each(1e-30, -1e-3, 0.49, 0.51, -0.999, 1 - 2**-24),
    [(0, 0), (1, inf), (-1, -inf), (1.5, nan), (nan, nan)],
    (-0.9, 0.9),
)
_define(
    "ndtri",
    "ndtri(x)",
    lambda p: mp.findroot(lambda x: mp.log(mp.ncdf(x) / p), -mp.sqrt(-mp.log(p))),
    16,
    _each(1e-36, 1e-8, 0.24, 0.26, 0.4999, 0.99),
    [(0.5, 0), (0, -inf), (1, inf), (-0.1, nan), (1.1, nan), (nan, nan)],
)
for _n in (0, 1):
    _define(
        f"i{_n}e",
        f"i{_n}e(x)",
        partial(lambda n, x: mp.besseli(n, x) * mp.exp(-abs(x)), _n),
        32,
        _each(1e-20, -1, 8.9, 9.1, -18.9, 19.1, 1e3, 1e30),
        [(0, 1 - _n), (inf, 0), (-inf, 0), (nan, nan)],
        (-25, 25),
    )

_GAMMA = [
    (1e-6, 0.5),
    (0.5, 1e-8),
    (1, 3),
    (3, 4.5),
    (5, 20),
    (30, 31),
    (500, 480),
    (2e5, 2e5 + 99),
]
_GAMMA_LIMITS = [
    (1, 0, 0),
    (0, 1, 1),
    (2, inf, 1),
    (inf, 2, 0),
    (-1, 1, nan),
    (1, -1, nan),
    (nan, 1, nan),
]
_define(
    "gammainc",
    "gammainc(x, y)",
    lambda a, x: 1 - mp.gammainc(a, x, mp.inf, regularized=True),
    128,
    _GAMMA,
    _GAMMA_LIMITS,
    (0.5, 5),
)
_define(
    "gammaincc",
    "gammaincc(x, y)",
    lambda a, x: mp.gammainc(a, x, mp.inf, regularized=True),
    128,
    _GAMMA,
    [(a, x, 1 - p) for a, x, p in _GAMMA_LIMITS],
    (0.5, 5),
)
_define(
    "betainc",
    "betainc(x, y, z)",
    lambda a, b, x: mp.betainc(a, b, 0, x, regularized=True),
    128,
    [(0.5, 0.5, 1e-9), (2, 3, 0.5), (1, 40, 0.0625), (40, 0.5, 0.96875), (200, 300, 0.375)],
    [(1, 2, 0, 0), (1, 2, 1, 1), (1, 2, 1.5, nan), (-1, 2, 0.5, nan), (1, nan, 0.5, nan)],
)
