"""The elementary functions on vectors of float32 or float64, each to a few units in the last place.

Each reduces its argument to a small range, and sums a series there. Where that would lose digits
for unusual arguments, those lanes are given to the C library. No lane depends on another.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from abstract_native._codegen.builder import Function, Reg, Symbol, Variable

_Formula = Callable[..., Reg]


class _Format(NamedTuple):
    integer: str
    digits: int
    """The stored bits of the significand."""
    bias: int
    ln2: tuple[float, float]
    half_pi: tuple[float, float, float]
    """Like `ln2`, a sum of terms that each fit the format."""
    exp_range: tuple[float, float]
    """Outside it, `exp` is 0 or infinite."""


_FORMATS = {
    "float": _Format(
        integer="i32",
        digits=23,
        bias=127,
        ln2=(0.6931471824645996, -1.904654299957768e-09),
        half_pi=(1.5707963705062866, -4.371138828673793e-08, -1.7151245100058819e-15),
        exp_range=(-104, 89),
    ),
    "double": _Format(
        integer="i64",
        digits=52,
        bias=1023,
        ln2=(0.6931471805599453, 2.3190468138462996e-17),
        half_pi=(1.5707963267948966, 6.123233995736766e-17, -1.4973849048591698e-33),
        exp_range=(-746, 710),
    ),
}
# `erfc(a) * exp(a * a) * (a + k)` in powers of `(a - k) / (a + k)`, from mpmath's `chebyfit`.
# Each entry is k, the largest a, and the coefficients.
# fmt: off
_ERFC = {
    "float": (2, 10.2, (
        1.021582696, -0.6871609446, 0.2794726067, -0.036435473, -0.02151322649, 0.006430500036,
        0.003075336612, -0.0007068314408, -0.0005614077059, -7.123296764e-05,
    )),
    "double": (3, 27.3, (
        1.0740069070883398, -0.8833944531698836, 0.5902283571041004, -0.3104672619005679,
        0.11952776128737852, -0.02682723462448021, -0.0012124166293388978, 0.003034062001330056,
        -0.0005483096656409519, -0.0002767778469617213, 0.00010756130266736853,
        3.0398154542117973e-05, -1.746977301432074e-05, -4.749115898064739e-06,
        2.7632396420365318e-06, 9.983675313054794e-07, -4.043113715367734e-07,
        -2.3214853445411077e-07, 4.2355837961168575e-08, 4.85315162868905e-08,
        9.247592415993851e-10, -6.656616938558893e-09, -1.1549314407632698e-09,
        1.7645124940661083e-10,
    )),
}
# fmt: on


def _shared(formula: _Formula) -> _Formula:
    """Make a formula a function of its own for each vector type, so that it is compiled once."""

    @functools.cache
    def symbol(kind: str, lanes: int, arity: int) -> Symbol:
        fn = Function(formula.__name__.strip("_"), *[(kind, lanes)] * arity)
        return fn.finish(formula(*fn.arguments))

    @functools.wraps(formula)
    def call(x: Reg, *others: Reg) -> Reg:
        lanes = 1 << (x.lanes - 1).bit_length()
        operands = [y.resized(lanes) for y in (x, *others)]
        result = x.fn.call(symbol(x.kind, lanes, len(operands)), operands, x.kind, lanes)
        return result.resized(x.lanes)

    return call


def _in_double(formula: _Formula) -> _Formula:
    """`_shared`, for a formula that has too many roundings for float32."""
    shared = _shared(formula)

    def call(*xs: Reg) -> Reg:
        if xs[0].kind == "double":
            return shared(*xs)
        return shared(*(x.cast("fpext", "double") for x in xs)).cast("fptrunc", "float")

    return call


def _terms(x: Reg, single: int, double: int) -> range:
    return range(single if x.kind == "float" else double)


def _polynomial(x: Reg, coefficients: Sequence[float]) -> Reg:
    """The constant is the first coefficient. Odd and even terms are summed side by side."""

    def horner(z: Reg, part: Sequence[float], total: Reg | None = None) -> Reg:
        for c in reversed(part):
            total = z.like(c) if total is None else total.fma(z, c)
        assert total is not None
        return total

    if len(coefficients) < 8:
        return horner(x, coefficients)
    square = x * x
    tail = horner(square, coefficients[3::2]).fma(x, horner(square, coefficients[2::2]))
    return horner(x, coefficients[:2], tail)


def _nearest(x: Reg, factor: float) -> tuple[Reg, Reg]:
    """The integer nearest to `x * factor`, as a float and as an integer."""
    form = _FORMATS[x.kind]
    # The sum has no bits left for a fraction, so its lowest bits are that integer.
    magic = x.like(1.5 * 2**form.digits)
    total = x.fma(factor, magic)
    return total - magic, total.cast("bitcast", form.integer) - magic.cast("bitcast", form.integer)


def _two_to(n: Reg, kind: str) -> Reg:
    form = _FORMATS[kind]
    return ((n + form.bias) << form.digits).cast("bitcast", kind)


def _at_most(x: Reg, limit: float) -> Reg:
    """`min(x, limit)`, where a NaN stays NaN."""
    return (x > limit).select(limit, x)


def _by_c_library(name: str, unusual: Reg, result: Reg, *xs: Reg) -> Reg:
    """`result`, with its `unusual` lanes computed one at a time."""
    fn, patched = result.fn, Variable(result)
    with fn.when(unusual.any()):
        flags = unusual.cast("zext", "i32")
        with fn.loop(0, result.lanes) as i, fn.when(flags.lane(i).differs(0)):
            y = fn.call(name + "f" * (result.kind == "float"), [x.lane(i) for x in xs], result.kind)
            patched.set(patched.get().with_lane(i, y))
    return patched.get()


def _exp_parts(x: Reg) -> tuple[Reg, Reg]:
    """`p` and the integer `n` for which `exp(x)` is `(1 + p) * 2**n`."""
    high, low = _FORMATS[x.kind].ln2
    n, integer = _nearest(x, 1 / math.log(2))
    r = n.fma(-low, n.fma(-high, x))
    series = _polynomial(r, [1 / math.factorial(k + 2) for k in _terms(x, 6, 12)])
    return series.fma(r * r, r), integer


def _exp(x: Reg) -> Reg:
    lowest, highest = _FORMATS[x.kind].exp_range
    # An underflow is slow on some processors, and masked scores are all -inf.
    vanishes = x < lowest
    p, n = _exp_parts(vanishes.select(0, _at_most(x, highest)))
    half = n >> 1  # In two steps, since 2**n itself may be out of range.
    return vanishes.select(0, (p + 1) * _two_to(half, x.kind) * _two_to(n - half, x.kind))


def _moderate_expm1(x: Reg) -> Reg:
    """For `|x|` up to 80."""
    p, n = _exp_parts(x)
    scale = _two_to(n, x.kind)
    return scale.fma(p, scale - 1)


exp = _shared(_exp)


@_shared
def expm1(x: Reg) -> Reg:
    moderate = _moderate_expm1((x < -80).select(-80, _at_most(x, 80)))
    return x.equals(0).select(x, (x > 80).select(exp(x), moderate))


@_shared
def tanh(x: Reg) -> Reg:
    t = _moderate_expm1(_at_most(abs(x), 20) * 2)
    is_linear = abs(x) < 2.0 ** (-_FORMATS[x.kind].digits // 2 - 1)
    return is_linear.select(x, (t / (t + 2)).intrinsic("copysign", x))


def _half_exp(a: Reg) -> Reg:
    """`exp(a) / 2`, also where `exp(a)` overflows."""
    root = exp(a * 0.5)
    return root * 0.5 * root


@_in_double
def sinh(x: Reg) -> Reg:
    a = abs(x)
    t = _moderate_expm1(_at_most(a, 80))
    return (a > 80).select(_half_exp(a), (t + t / (t + 1)) * 0.5).intrinsic("copysign", x)


@_in_double
def cosh(x: Reg) -> Reg:
    a = abs(x)
    e = exp(a)
    return (a > 80).select(_half_exp(a), (e + 1 / e) * 0.5)


def _log_parts(x: Reg) -> tuple[Reg, Reg, Reg, Reg]:
    """`e`, `f`, `s` and `r`, where `x` is `(1 + f) * 2**e` and `log(1 + f)` is `s * (2 + r)`."""
    form = _FORMATS[x.kind]
    is_subnormal = x < 2.0 ** (1 - form.bias)
    bits = is_subnormal.select(x * 2.0**form.digits, x).cast("bitcast", form.integer)
    exponent = (bits - x.like(math.sqrt(0.5)).cast("bitcast", form.integer)) >> form.digits
    f = (bits - (exponent << form.digits)).cast("bitcast", x.kind) - 1
    exponent = is_subnormal.select(exponent - form.digits, exponent)
    e = (exponent if x.kind == "float" else exponent.cast("trunc", "i32")).cast("sitofp", x.kind)
    s = f / (f + 2)
    z = s * s
    return e, f, s, z * _polynomial(z, [2 / (2 * k + 3) for k in _terms(x, 4, 10)])


def _logarithm(x: Reg, result: Reg) -> Reg:
    """`result` where `x` is positive and finite."""
    special = x.equals(0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(result, special)


@_shared
def log(x: Reg) -> Reg:
    e, f, s, r = _log_parts(x)
    high, low = _FORMATS[x.kind].ln2
    return _logarithm(x, e.fma(high, e.fma(low, s.fma(r - f, f))))


@_in_double
def log2(x: Reg) -> Reg:
    e, f, s, r = _log_parts(x)
    return _logarithm(x, s.fma(r - f, f).fma(1 / math.log(2), e))


@_in_double
def log10(x: Reg) -> Reg:
    y = log(x) * (1 / math.log(10))
    # A power of ten must give its exponent exactly.
    return _by_c_library("log10", abs(y - y.intrinsic("roundeven")) < 1e-9, y, x)


@_shared
def log1p(x: Reg) -> Reg:
    u = x + 1
    y = log(u)
    corrected = ((u > 0) & (u < math.inf)).select(y + (x - (u - 1)) / u, y)
    return u.equals(1).select(x, corrected)


@_in_double
def asinh(x: Reg) -> Reg:
    a = abs(x)
    moderate = log1p(a + a * a / (a.fma(a, 1).intrinsic("sqrt") + 1))
    return (a > 1e9).select(log(a) + math.log(2), moderate).intrinsic("copysign", x)


@_in_double
def acosh(x: Reg) -> Reg:
    t = x - 1
    moderate = log1p(t + t.fma(t, t * 2).intrinsic("sqrt"))
    return (x < 1).select(math.nan, (x > 1e9).select(log(x) + math.log(2), moderate))


@_in_double
def atanh(x: Reg) -> Reg:
    a = abs(x)
    return (log1p(a * 2 / (1 - a)) * 0.5).intrinsic("copysign", x)


def _circular(name: str, x: Reg, combine: Callable[[Reg, Reg, Reg], Reg]) -> Reg:
    """`combine(sin(r), cos(r), n)`, where `x` is `r + n * pi / 2`."""
    n, integer = _nearest(x, 2 / math.pi)
    r = x
    for part in _FORMATS[x.kind].half_pi:
        r = n.fma(-part, r)
    z = r * r
    odd = [(-1) ** (k + 1) / math.factorial(2 * k + 3) for k in _terms(x, 4, 8)]
    even = [(-1) ** k / math.factorial(2 * k) for k in _terms(x, 6, 9)]
    sine = x.equals(0).select(x, _polynomial(z, odd).fma(r * z, r))
    result = combine(sine, _polynomial(z, even), integer)
    return _by_c_library(name, abs(x) > (1e4 if x.kind == "float" else 1e6), result, x)


def _in_quadrant(sine: Reg, cosine: Reg, n: Reg) -> Reg:
    y = (n & 1).equals(0).select(sine, cosine)
    return (n & 2).equals(0).select(y, -y)


@_shared
def sin(x: Reg) -> Reg:
    return _circular("sin", x, _in_quadrant)


@_shared
def cos(x: Reg) -> Reg:
    return _circular("cos", x, lambda sine, cosine, n: _in_quadrant(sine, cosine, n + 1))


@_in_double
def tan(x: Reg) -> Reg:
    def quotient(sine: Reg, cosine: Reg, n: Reg) -> Reg:
        is_even = (n & 1).equals(0)
        return is_even.select(sine, -cosine) / is_even.select(cosine, sine)

    return _circular("tan", x, quotient)


@_in_double
def atan(x: Reg) -> Reg:
    a = abs(x)
    is_large, is_small = a > 1 + math.sqrt(2), a < math.sqrt(2) - 1
    above = is_small.select(a, is_large.select(-1, a - 1))
    t = above / is_small.select(1, is_large.select(a, a + 1))
    z = t * t
    series = _polynomial(z, [(-1) ** (k + 1) / (2 * k + 3) for k in range(20)]).fma(t * z, t)
    quarters = is_small.select(0, is_large.select(1, a.like(0.5)))
    high, low, _ = _FORMATS["double"].half_pi
    return quarters.fma(high, quarters.fma(low, series)).intrinsic("copysign", x)


@_in_double
def asin(x: Reg) -> Reg:
    return atan(x / ((1 - x) * (x + 1)).intrinsic("sqrt"))


@_in_double
def acos(x: Reg) -> Reg:
    return atan(((1 - x) / (x + 1)).intrinsic("sqrt")) * 2


def _is_moderate(x: Reg) -> Reg:
    return (abs(x) > 1e-150) & (abs(x) < 1e150)


@_in_double
def atan2(y: Reg, x: Reg) -> Reg:
    angle = atan(y / x)
    angle = (x < 0).select(angle + y.like(math.pi).intrinsic("copysign", y), angle)
    return _by_c_library("atan2", ~(_is_moderate(x) & _is_moderate(y)), angle, y, x)


@_in_double
def hypot(x: Reg, y: Reg) -> Reg:
    square = x.fma(x, y * y)
    is_usual = (square > 1e-280) & (square < math.inf)
    return _by_c_library("hypot", ~is_usual, square.intrinsic("sqrt"), x, y)


@_in_double
def power(x: Reg, y: Reg) -> Reg:
    """`exp(y * log(x))`, with the logarithm kept as a sum of two numbers."""
    high, low = _FORMATS["double"].ln2
    e, f, s, r = _log_parts(x)
    s_error = (-s).fma(f, s.fma(-2, f)) / (f + 2)
    first, second = e * high, s * 2
    total = first + second
    rounding_errors = e.fma(high, -first) + ((first - total) + second)
    rest = rounding_errors + e.fma(low, s.fma(r, s_error * (r * 3 + 2)))
    log_high = total + rest
    log_low = (total - log_high) + rest
    t = y * log_high
    scale = _exp(t)
    result = scale.fma(y.fma(log_low, y.fma(log_high, -t)), scale)
    return _by_c_library("pow", ~((x > 0) & (x < math.inf) & (abs(t) < 64)), result, x, y)


@_shared
def erfc(x: Reg) -> Reg:
    k, largest, coefficients = _ERFC[x.kind]
    a = _at_most(abs(x), largest)
    t, square = 1 / (a + k), a * a
    gaussian = _exp(-square)
    gaussian = gaussian.fma((-a).fma(a, square), gaussian)  # What rounding took from the square.
    y = _polynomial((a - k) * t, coefficients) * t * gaussian
    return x.equals(0).select(1, (x < 0).select(2 - y, y))


@_shared
def erf(x: Reg) -> Reg:
    scale = 2 / math.sqrt(math.pi)
    taylor = [scale * (-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in _terms(x, 11, 19)]
    far = (1 - erfc(abs(x))).intrinsic("copysign", x)
    return (abs(x) < 1).select(x * _polynomial(x * x, taylor), far)


@_shared
def fmod(x: Reg, y: Reg) -> Reg:
    # The remainder is exact if the quotient is right. If that is one too large, the sign tells.
    a, b = abs(x), abs(y)
    quotient = (a / b).intrinsic("trunc")
    r = (-quotient).fma(b, a)
    r = (r < 0).select((1 - quotient).fma(b, a), r).intrinsic("copysign", x)
    is_usual = (quotient < 2.0 ** (_FORMATS[x.kind].digits - 1)) & (b < math.inf)
    return _by_c_library("fmod", ~is_usual, r, x, y)


@_shared
def integer_power(base: Reg, exponent: Reg) -> Reg:
    """By squaring. The exponent is taken as unsigned, and the result wraps."""
    fn = base.fn
    result, square, bits = map(Variable, (base.like(1), base, exponent))
    with fn.forever() as done:
        fn.jump(done, ~bits.get().differs(0).any())
        result.set((bits.get() & 1).equals(0).select(result.get(), result.get() * square.get()))
        square.set(square.get() * square.get())
        bits.set(bits.get().binary("lshr", 1))
    return result.get()


FUNCTIONS: dict[str, _Formula] = {
    "exp": exp,
    "expm1": expm1,
    "log": log,
    "log2": log2,
    "log10": log10,
    "log1p": log1p,
    "sin": sin,
    "cos": cos,
    "tan": tan,
    "asin": asin,
    "acos": acos,
    "atan": atan,
    "sinh": sinh,
    "cosh": cosh,
    "tanh": tanh,
    "asinh": asinh,
    "acosh": acosh,
    "atanh": atanh,
    "erf": erf,
    "erfc": erfc,
    "atan2": atan2,
    "hypot": hypot,
}
"""The functions above, by the name of their op."""
