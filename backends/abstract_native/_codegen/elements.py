"""What each elementwise op does to a vector. There is a table for each kind of dtype."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from abstract_api.backend import DType, dtypes as dt
from abstract_native._codegen import maths
from abstract_native._codegen.builder import BITS, Function, Reg, mangled

_Table = dict[str, Callable[..., Reg]]
SIMPLE_POWERS = -2, -1, 0, 0.5, 1, 2, 3, 4
"""Exponents for which a few products or a root are accurate enough."""
_KINDS = {dt.bool: "i1", dt.float32: "float", dt.float64: "double"}


def kind_of(dtype: DType) -> str:
    """The type of a lane. 16-bit floats and complex numbers are only moved, as integers."""
    return _KINDS.get(dtype) or f"i{8 * dtype.numpy.itemsize}"


def literal(fn: Function, data: bytes, dtype: DType, lanes: int) -> Reg:
    """The element with these bytes, in every lane."""
    kind = kind_of(dtype)
    if dtype in _KINDS:
        number = np.frombuffer(data, dtype.numpy).item()
        if number == number:
            return fn.literal(number, kind, lanes)
        bits = f"i{BITS[kind]}"  # The bits of a NaN would not survive being a Python float.
        return fn.literal(int.from_bytes(data, "little"), bits, lanes).cast("bitcast", kind)
    return fn.literal(int.from_bytes(data, "little"), kind, lanes)


def convert(x: Reg, source: DType, target: DType) -> Reg:
    """`astype`. Floats saturate on their way to integers, and 16-bit ones go by way of float32."""
    kind = kind_of(target)
    if source is target:
        return x
    if source in dt.HALF:
        if source is dt.float16:
            wide = x.cast("bitcast", "half").cast("fpext", "float")
        else:
            wide = (x.cast("zext", "i32") << 16).cast("bitcast", "float")
        return convert(wide, dt.float32, target)
    if target in dt.HALF:
        return _to_half(convert(x, source, dt.float32), target)
    if target is dt.bool:
        return x.differs(0)
    if x.is_float and target in dt.FLOATING:
        return x.cast("fpext" if kind == "double" else "fptrunc", kind)
    if x.is_float:
        name = f"llvm.fpto{'su'[target in dt.UNSIGNED]}i.sat.{mangled(x, kind)}.{mangled(x)}"
        return x.fn.call(name, [x], kind, x.lanes)
    if target in dt.FLOATING:
        return x.cast("sitofp" if source in dt.SIGNED else "uitofp", kind)
    if BITS[kind] > BITS[x.kind]:
        return x.cast("sext" if source in dt.SIGNED else "zext", kind)
    return x if kind == x.kind else x.cast("trunc", kind)


def _to_half(x: Reg, target: DType) -> Reg:
    if target is dt.float16:
        return x.cast("fptrunc", "half").cast("bitcast", "i16")
    bits = x.cast("bitcast", "i32")
    to_even = bits + ((bits >> 16) & 1) + 0x7FFF
    return (x.differs(x).select(bits | 0x400000, to_even) >> 16).cast("trunc", "i16")


def _remainder(a: Reg, b: Reg) -> Reg:
    r = maths.fmod(a, b)
    return r.equals(0).select(
        a.like(0).intrinsic("copysign", b), ((r < 0) ^ (b < 0)).select(r + b, r)
    )


def _floor_divide(a: Reg, b: Reg) -> Reg:
    r, plain = maths.fmod(a, b), a / b
    quotient = (a - r) / b
    quotient = (r.differs(0) & ((r < 0) ^ (b < 0))).select(quotient - 1, quotient)
    whole = quotient.intrinsic("floor")
    whole = (quotient - whole > 0.5).select(whole + 1, whole)
    whole = quotient.equals(0).select(a.like(0).intrinsic("copysign", plain), whole)
    return ((abs(a) < math.inf) & (abs(b) < math.inf) & b.differs(0)).select(whole, plain)


def _small_power(x: Reg, n: int) -> Reg:
    if n < 2:
        return x if n else x.like(1)
    half = _small_power(x, n // 2)
    return half * half * x if n % 2 else half * half


def _float_power(x: Reg, y: Reg) -> Reg:
    if y.number not in SIMPLE_POWERS:
        return maths.power(x, y)
    if y.number == 0.5:
        return x.equals(-math.inf).select(math.inf, x.intrinsic("sqrt") + 0.0)
    return _small_power(x if y.number >= 0 else 1 / x, abs(int(y.number)))


def _signed_division(a: Reg, b: Reg) -> tuple[Reg, Reg]:
    """The quotient, rounded down, and the remainder. The processor traps on 0 and on MIN / -1."""
    if b.number is not None and b.number > 0 and b.number & (b.number - 1) == 0:
        return a >> b.number.bit_length() - 1, a & b.number - 1
    is_special = b.equals(0) | b.equals(-1)
    divisor = b if b.number not in (None, 0, -1) else is_special.select(1, b)
    quotient = a.binary("sdiv", divisor)
    rest = a - quotient * divisor
    is_above = rest.differs(0) & ((rest ^ b) < 0)
    quotient = is_special.select(a * b, is_above.select(quotient - 1, quotient))
    return quotient, is_above.select(rest + b, rest)


def _unsigned_division(name: str) -> Callable[[Reg, Reg], Reg]:
    return lambda a, b: b.equals(0).select(
        0, a.binary(name, b if b.number else b.equals(0).select(1, b))
    )


def _unsigned_power(x: Reg, y: Reg) -> Reg:
    return _small_power(x, y.number) if y.number in range(9) else maths.integer_power(x, y)


def _signed_power(x: Reg, y: Reg) -> Reg:
    return ((y < 0) & abs(x).differs(1)).select(0, _unsigned_power(x, y))


def _shift(name: str) -> Callable[[Reg, Reg], Reg]:
    def shift(x: Reg, count: Reg) -> Reg:
        width = BITS[x.kind]
        if count.number in range(width):
            return x.binary(name, count)
        fits = count.compare("ult", width)
        shifted = x.binary(name, fits.select(count, width - 1))
        return shifted if name == "ashr" else fits.select(shifted, 0)

    return shift


def _comparisons(less: str, at_most: str) -> _Table:
    return {
        "equal": Reg.equals,
        "not_equal": Reg.differs,
        "less": lambda a, b: a.compare(less, b),
        "less_equal": lambda a, b: a.compare(at_most, b),
        "greater": lambda a, b: b.compare(less, a),
        "greater_equal": lambda a, b: b.compare(at_most, a),
    }


def _intrinsics(**names: str) -> _Table:
    return {op: lambda x, *rest, name=name: x.intrinsic(name, *rest) for op, name in names.items()}


_MOVES: _Table = {"copy": lambda x: x, "where": Reg.select}
_ARITHMETIC: _Table = {
    **_MOVES,
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
    "square": lambda x: x * x,
}
_BITWISE: _Table = {
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_invert": operator.invert,
}
_INTEGER: _Table = {
    **_ARITHMETIC,
    **_BITWISE,
    **dict.fromkeys(["floor", "round"], _MOVES["copy"]),
    "bitwise_left_shift": _shift("shl"),
}
_FLOAT: _Table = {
    **_ARITHMETIC,
    **_comparisons("olt", "ole"),
    **_intrinsics(abs="fabs", sqrt="sqrt", floor="floor", ceil="ceil", trunc="trunc"),
    **_intrinsics(round="roundeven", copysign="copysign"),
    **maths.FUNCTIONS,
    "divide": operator.truediv,
    "floor_divide": _floor_divide,
    "remainder": _remainder,
    "pow": _float_power,
    "maximum": lambda a, b: ((a > b) | a.differs(a)).select(a, b),
    "minimum": lambda a, b: ((a < b) | a.differs(a)).select(a, b),
    "isnan": lambda x: x.differs(x),
    "isinf": lambda x: abs(x).equals(math.inf),
    "isfinite": lambda x: abs(x) < math.inf,
}
_SIGNED: _Table = {
    **_INTEGER,
    **_comparisons("slt", "sle"),
    **_intrinsics(maximum="smax", minimum="smin"),
    "abs": Reg.__abs__,
    "floor_divide": lambda a, b: _signed_division(a, b)[0],
    "remainder": lambda a, b: _signed_division(a, b)[1],
    "pow": _signed_power,
    "bitwise_right_shift": _shift("ashr"),
}
_UNSIGNED: _Table = {
    **_INTEGER,
    **_comparisons("ult", "ule"),
    **_intrinsics(maximum="umax", minimum="umin"),
    "abs": _MOVES["copy"],
    "floor_divide": _unsigned_division("udiv"),
    "remainder": _unsigned_division("urem"),
    "pow": _unsigned_power,
    "bitwise_right_shift": _shift("lshr"),
}
_BOOL: _Table = {
    **_MOVES,
    **_BITWISE,
    **_comparisons("ult", "ule"),
    **dict.fromkeys(["add", "maximum", "logical_or"], operator.or_),
    **dict.fromkeys(["multiply", "minimum", "logical_and"], operator.and_),
    "logical_not": operator.invert,
}
TABLES: dict[DType, _Table] = {
    **dict.fromkeys(dt.ALL_DTYPES, _MOVES),
    **dict.fromkeys([dt.float32, dt.float64], _FLOAT),
    **dict.fromkeys(dt.SIGNED, _SIGNED),
    **dict.fromkeys(dt.UNSIGNED, _UNSIGNED),
    dt.bool: _BOOL,
}
"""For each dtype, its elementwise ops by name."""


def apply(op: str, operands: Sequence[Reg], dtype: DType, result: DType) -> Reg:
    """An op on operands of `dtype`. Besides those of `TABLES`, it may be a cast."""
    if op == "astype":
        return convert(operands[0], dtype, result)
    if op == "bitcast":
        (x,), kind = operands, kind_of(result)
        return x if x.kind == kind else x.cast("bitcast", kind)
    return TABLES[dtype][op](*operands)


def cost(op: str) -> int:
    """Roughly the cycles that an op takes for one vector."""
    if op in maths.FUNCTIONS or op in ("pow", "floor_divide", "remainder"):
        return 20
    return 5 if op in ("divide", "sqrt") else 1
