"""Samples of the elementwise ops."""

from __future__ import annotations

import cmath
import math
import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from abstract_api import errors
from abstract_api.backend import DType, HostArray, dtypes as dt
from abstract_conformance._samples import numbers
from abstract_conformance._samples.exact import each, elements, exact, largest, rounded, typed
from abstract_conformance._samples.inputs import awkward, floating, ordinary, unless_half
from abstract_conformance._samples.promotion import promoted
from abstract_conformance._samples.sample import Sample, samples

_BITS = dt.BOOLEAN | dt.INTEGRAL
_SHAPES: dict[int, list[tuple[tuple[int, ...], ...]]] = {
    1: [((),), ((0, 2),), ((2, 3),), ((67,),)],
    2: [((), ()), ((0, 2), (1,)), ((2, 1, 3), (4, 1)), ((67,), (67,)), ((3,), ())],
}


def _same(dtype: DType) -> DType:
    return dtype


def _bool(dtype: DType) -> DType:
    return dt.bool


def define(
    name: str,
    arity: int,
    dtypes: frozenset[DType],
    f: Callable[..., Any],
    result: Callable[[DType], DType] = _same,
    *,
    ulps: float = 0,
    scale: float = 0,
    within: tuple[float, float] = (-2, 2),
    signed_zeros: bool = True,
    exact_on_complex: bool = False,
) -> None:
    """Register an op that means `f` on `dtypes` and refuses the rest. `within` is its domain.

    Unless `f` is `exact_on_complex` numbers, their samples are in `complex_functions`.
    """
    names = "xy"[:arity]
    code = f"ab.{name}({', '.join(names)})"

    @samples(name, dt.ALL_DTYPES if exact_on_complex or not dtypes & dt.COMPLEX else dt.ORDERED)
    def generate(dtype: DType) -> Iterator[Sample]:
        if dtype not in dtypes:
            yield Sample(code, dict.fromkeys(names, ordinary((2,), dtype)), errors.DTypeError)
            return
        out = result(dtype)
        # Integers that are taken as floats are rounded first.
        reference = each(
            f if out is dtype or out is dt.bool else lambda *xs: f(*(rounded(x, out) for x in xs))
        )

        def sample(*arrays: HostArray, smooth: bool = False) -> Sample:
            inputs = dict(zip(names, arrays, strict=True))
            tolerance = unless_half(out, ulps)
            return Sample(
                code,
                inputs,
                reference,
                out,
                ulps=tolerance,
                scale=scale,
                signed_zeros=signed_zeros,
                smooth=smooth,
            )

        for shapes in _SHAPES[arity]:
            arrays = [ordinary(shape, dtype, i, within) for i, shape in enumerate(shapes)]
            yield sample(*arrays, smooth=arrays[0].size < 10 and _is_smooth(f, arrays, out))
        values = awkward(dtype)
        if arity == 1:
            yield sample(values)
            if dtype in dt.REAL_FLOATING:
                # Far out on the tails, and just past where exp overflows.
                edge = math.log(largest(dtype)) + 0.3
                yield sample(typed([edge, -edge, 8.7249, 10.671, 25.3] * 8, dtype))
            return
        values = values[::7] if dtype in dt.COMPLEX else values
        yield sample(values[:, None], values)
        # Frameworks have separate loops for whole arrays, and for a scalar on the right.
        yield sample(values.repeat(values.size), typed(values.tolist() * values.size, dtype))
        for scalar in (0.5, 2, -1) if dtype in dt.FLOATING else (0, 3):
            yield sample(values, typed(scalar, dtype))
        yield Sample(
            code, {"x": ordinary((2,), dtype), "y": ordinary((3,), dtype)}, errors.ShapeError
        )


def _is_smooth(f: Callable[..., Any], arrays: list[HostArray], dtype: DType) -> bool:
    """False if rounding has put an input on a step or a kink, where there is no slope to check."""
    if dtype not in dt.FLOATING:
        return False

    def bend(*xs: Any) -> Any:
        return abs(f(xs[0] + 1e-4, *xs[1:]) - 2 * f(*xs) + f(xs[0] - 1e-4, *xs[1:]))

    return all(value < 1e-5 for value in elements(each(bend)(*map(exact, arrays))))


define("add", 2, dt.ALL_DTYPES, operator.add, exact_on_complex=True)
define("subtract", 2, dt.NUMERIC, operator.sub, exact_on_complex=True)
define("multiply", 2, dt.ALL_DTYPES, operator.mul)
define("divide", 2, dt.ALL_DTYPES, numbers.divide, floating, ulps=1, within=(0.5, 3))
define("floor_divide", 2, dt.REAL, numbers.floor_divide, ulps=2, within=(0.5, 3))
define("remainder", 2, dt.REAL, numbers.remainder, within=(0.5, 3))
define("pow", 2, dt.NUMERIC, numbers.power, ulps=4, within=(0.5, 3))
define("square", 1, dt.NUMERIC, lambda x: x * x)
define(
    "reciprocal",
    1,
    dt.ALL_DTYPES,
    lambda x: numbers.divide(1, x),
    floating,
    ulps=1,
    within=(0.5, 3),
)
define("negative", 1, dt.NUMERIC, operator.neg, exact_on_complex=True)
define("positive", 1, dt.NUMERIC, operator.pos, exact_on_complex=True)
define("abs", 1, dt.NUMERIC, abs)
define("sign", 1, dt.NUMERIC, numbers.sign)
define("maximum", 2, dt.ORDERED, numbers.extreme(max), signed_zeros=False)
define("minimum", 2, dt.ORDERED, numbers.extreme(min), signed_zeros=False)
define("floor", 1, dt.REAL, numbers.to_whole(math.floor))
define("ceil", 1, dt.REAL, numbers.to_whole(math.ceil))
define("trunc", 1, dt.REAL, numbers.to_whole(math.trunc))
define("round", 1, dt.NUMERIC, numbers.to_whole(round), exact_on_complex=True)
define("copysign", 2, dt.ORDERED, math.copysign, floating)
define("signbit", 1, dt.ORDERED, lambda x: math.copysign(1, x) < 0, _bool)
define("logaddexp", 2, dt.ORDERED, numbers.logaddexp, floating, ulps=4, scale=1, signed_zeros=False)

_AT_ZERO = {0.0: -math.inf}
for _name, _within, _poles in [
    *(
        (name, (-2, 2), None)
        for name in ["exp", "expm1", "sin", "cos", "atan", "sinh", "cosh", "tanh", "asinh"]
    ),
    *((name, (0.2, 3), _AT_ZERO) for name in ("log", "log2", "log10")),
    *((name, (-0.8, 0.8), None) for name in ("tan", "asin", "acos")),
    ("log1p", (-0.5, 2), {-1.0: -math.inf}),
    ("sqrt", (0.2, 3), None),
    ("acosh", (1.5, 4), None),
    ("atanh", (-0.8, 0.8), {1.0: math.inf, -1.0: -math.inf}),
]:
    _function = numbers.real_function(_name, _poles)
    define(_name, 1, dt.ALL_DTYPES, _function, floating, ulps=4, within=_within)
define("erf", 1, dt.ORDERED, numbers.real_function("erf"), floating, ulps=4)
define("erfc", 1, dt.ORDERED, numbers.real_function("erfc"), floating, ulps=16)
define("atan2", 2, dt.ORDERED, numbers.atan2, floating, ulps=4, within=(0.5, 3))
define("hypot", 2, dt.ORDERED, numbers.hypot, floating, ulps=2)

define("equal", 2, dt.ALL_DTYPES, operator.eq, _bool, exact_on_complex=True)
define("not_equal", 2, dt.ALL_DTYPES, operator.ne, _bool, exact_on_complex=True)
define("less", 2, dt.ORDERED, operator.lt, _bool)
define("less_equal", 2, dt.ORDERED, operator.le, _bool)
define("greater", 2, dt.ORDERED, operator.gt, _bool)
define("greater_equal", 2, dt.ORDERED, operator.ge, _bool)
define("isnan", 1, dt.ALL_DTYPES, cmath.isnan, _bool, exact_on_complex=True)
define("isinf", 1, dt.ALL_DTYPES, cmath.isinf, _bool, exact_on_complex=True)
define("isfinite", 1, dt.ALL_DTYPES, cmath.isfinite, _bool, exact_on_complex=True)

define("bitwise_and", 2, _BITS, operator.and_)
define("bitwise_or", 2, _BITS, operator.or_)
define("bitwise_xor", 2, _BITS, operator.xor)
define("bitwise_invert", 1, _BITS, lambda x: not x if isinstance(x, bool) else ~x)
define("bitwise_left_shift", 2, dt.INTEGRAL, numbers.shift_left)
define("bitwise_right_shift", 2, dt.INTEGRAL, numbers.shift_right)
define("logical_and", 2, dt.ALL_DTYPES, lambda a, b: bool(a and b), _bool, exact_on_complex=True)
define("logical_or", 2, dt.ALL_DTYPES, lambda a, b: bool(a or b), _bool, exact_on_complex=True)
define(
    "logical_xor", 2, dt.ALL_DTYPES, lambda a, b: bool(a) != bool(b), _bool, exact_on_complex=True
)
define("logical_not", 1, dt.ALL_DTYPES, operator.not_, _bool, exact_on_complex=True)


@samples("where")
def _where(dtype: DType) -> Iterator[Sample]:
    code, choose = "ab.where(c, x, y)", each(lambda c, x, y: x if c else y)
    for c, x, y in [((), (), ()), ((0,), (1,), ()), ((2, 3), (3,), (2, 1)), ((3,), (2, 3), ())]:
        inputs = {"c": ordinary(c, dt.bool), "x": ordinary(x, dtype), "y": ordinary(y, dtype, 1)}
        yield Sample(code, inputs, choose, dtype, smooth=True)
    values = awkward(dtype)
    yield Sample(
        code, {"c": awkward(dt.bool)[:, None], "x": values, "y": values[::-1]}, choose, dtype
    )
    yield Sample(code, {"c": typed([1], dt.int64), "x": values, "y": values}, errors.DTypeError)


@samples("nextafter", dt.REAL_FLOATING)
def _nextafter(dtype: DType) -> Iterator[Sample]:
    inputs = {"x": awkward(dtype)[:, None], "y": awkward(dtype)}
    yield Sample("ab.nextafter(x, y)", inputs, each(partial(numbers.nextafter, dtype)), dtype)


def _clip(x: Any, low: Any, high: Any) -> Any:
    return numbers.extreme(min)(numbers.extreme(max)(x, low), high)


@samples("clip", dt.REAL)
def _clips(dtype: DType) -> Iterator[Sample]:
    few = awkward(dtype)[::4]
    for arrays in [
        (few[:, None, None], few[:, None], few),
        [ordinary((4,), dtype, i) for i in range(3)],
    ]:
        inputs = dict(zip("xyz", arrays, strict=True))
        smooth = arrays[0].ndim == 1
        yield Sample(
            "ab.clip(x, y, z)", inputs, each(_clip), dtype, signed_zeros=False, smooth=smooth
        )
    x = {"x": awkward(dtype)}
    yield Sample("ab.clip(x, -(2**70), 2)", x, each(lambda x: _clip(x, -(2**70), 2)), dtype)
    if dtype in dt.FLOATING:
        yield Sample("ab.clip(x, 0, 2)", x, each(lambda x: min(max(x, 0), 2)), dtype)
        yield Sample("ab.clip(x, None, ab.nan)", x, each(lambda x: math.nan), dtype)
        x3 = {"x": ordinary((2, 3), dtype)}
        yield Sample("ab.clip(x, -1, 1)", x3, each(lambda x: _clip(x, -1, 1)), dtype, smooth=True)
    yield Sample("ab.clip(x)", x, lambda x: x, dtype)


@samples("promotion")
def _promotion(dtype: DType) -> Iterator[Sample]:
    for other in dt.in_order(dt.ALL_DTYPES):
        inputs = {"x": typed([1, 0], dtype), "y": typed(1, other)}
        common = promoted(dtype, other)
        yield Sample(
            "x * y", inputs, (lambda x, y: [1, 0]) if common else errors.DTypeError, common
        )


@samples("sqrt", dt.REAL_FLOATING)
def _rsqrt(dtype: DType) -> Iterator[Sample]:
    inputs = {"x": ordinary((2, 3), dtype, within=(0.1, 9))}
    yield Sample("ab.rsqrt(x)", inputs, each(lambda x: x**-0.5), dtype, ulps=2, smooth=True)
