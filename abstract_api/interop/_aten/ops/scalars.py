"""Arithmetic on sizes and other numbers, and the checks that a graph makes on them.

A size is an int, or a `Dim` under symbolic tracing. Results stay symbolic for as long as that gives
what Python's own arithmetic would. Any other traced number is a 0-d tensor, of float64 for a float.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any, NamedTuple

from abstract_api._array import namespace as xp
from abstract_api._array.define.arguments import sizes_agree
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.default_float import default_dtype
from abstract_api._core.dims import Dim, bounds, larger, smaller
from abstract_api.errors import ArgumentError, ShapeError, TracingError, UnsupportedError
from abstract_api.interop._aten.ops.operands import cast
from abstract_api.interop._aten.ops.table import OPS, aten
from abstract_api.interop._size_arithmetic import COMPARISONS, truncated_quotient

_LARGEST_DENOMINATOR = 1024


class Ratio(NamedTuple):
    """A float that is made of symbolic sizes, as in `ceil(length / 2)`, as a fraction.

    Python's float may be rounded, but never onto or across an integer, so both floor alike.
    """

    numerator: Any
    denominator: Any


def operand(value: Any) -> Any:
    """A number as ops on tensors take it."""
    if isinstance(value, Ratio):
        return cast(value.numerator, dt.float64) / cast(value.denominator, dt.float64)
    return value


def _ratio(value: Any) -> Ratio | None:
    if isinstance(value, int | Dim):
        return Ratio(value, 1)
    if isinstance(value, float) and math.isfinite(value):
        exact = Fraction(value)
        return (
            Ratio(*exact.as_integer_ratio()) if exact.denominator <= _LARGEST_DENOMINATOR else None
        )
    return value if isinstance(value, Ratio) else None


def _is_power_of_two(n: Any) -> bool:
    return isinstance(n, int) and abs(n).bit_count() == 1


# Of a / b and c / d. Only a power of two divides with no rounding, and each gives None where
# rounding may show in a floor: in Python, 2 / 49 * 49 is below 2.


def _sum(a: Any, b: Any, c: Any, d: Any) -> Ratio | None:
    return Ratio(a * d + c * b, b * d) if _is_power_of_two(b) or _is_power_of_two(d) else None


def _product(a: Any, b: Any, c: Any, d: Any) -> Ratio | None:
    exact = (b, d), (a, b), (c, d)
    return Ratio(a * c, b * d) if any(all(map(_is_power_of_two, pair)) for pair in exact) else None


def _quotient(a: Any, b: Any, c: Any, d: Any) -> Ratio | None:
    return Ratio(a * d, b * c) if _is_power_of_two(d) else None


def _of_conditions(f: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """`&` and `|` also apply to the bits of sizes, which a `Dim` cannot express."""
    return lambda a, b: f(a, b) if all(0 <= n <= 1 for n in (*bounds(a), *bounds(b))) else None


def _as_tensor(value: Any) -> Any:
    """A traced number as a tensor, with the 64 bits of Python's own."""
    x = cast(value, None) if isinstance(value, Dim) else operand(value)
    return cast(x, dt.float64) if isinstance(x, Tensor) and x.dtype in dt.REAL_FLOATING else x


def _define(
    name: str,
    on_numbers: Callable[..., Any],
    on_tensors: Callable[..., Any] | None = None,
    *,
    on_sizes: Callable[..., Any] | None = None,
    on_ratios: Callable[..., Any] | None = None,
) -> None:
    """Add an op on numbers. `on_sizes` and `on_ratios` may give None, to leave it to tensors."""

    def function(*values: Any) -> Any:
        if not any(isinstance(x, Dim | Ratio | Tensor) for x in values):
            return on_numbers(*values)
        result = None
        if on_sizes and all(isinstance(x, int | Dim) for x in values):
            result = on_sizes(*(int(x) if isinstance(x, bool) else x for x in values))
        elif on_ratios and None not in (ratios := list(map(_ratio, values))):
            result = on_ratios(*(part for ratio in ratios if ratio for part in ratio))
        if result is not None:
            return result
        with default_dtype(dt.float64):
            return (on_tensors or on_numbers)(*map(_as_tensor, values))

    OPS[f"scalar.{name}"] = function


def _to_int(f: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda x: cast(f(x), dt.int64)


def _size_power(base: Any, exponent: Any) -> Any:
    return math.prod([base] * exponent) if isinstance(exponent, int) and exponent >= 0 else None


def _round(x: Tensor, digits: int | None = None) -> Tensor:
    if digits is not None:
        raise TracingError(
            "Python's round of a number to some digits cannot be traced. Call the model eagerly, "
            "or round a tensor in it."
        )
    return cast(xp.round(x), dt.int64)


for _name, _on_ratios in {
    "add": _sum,
    "sub": lambda a, b, c, d: _sum(a, b, -c, d),
    "mul": _product,
    "neg": lambda a, b: Ratio(-a, b),
    **dict.fromkeys(["floordiv", "mod", "pos", "abs"]),
}.items():
    _define(_name, _f := getattr(operator, _name), on_sizes=_f, on_ratios=_on_ratios)

for _name, _on_sizes in COMPARISONS.items():
    _define(_name, getattr(operator, _name), on_sizes=_on_sizes)

_define("and_", operator.and_, on_sizes=_of_conditions(smaller))
_define("or_", operator.or_, on_sizes=_of_conditions(larger))
_define("truediv", operator.truediv, on_ratios=_quotient)
_define("pow", operator.pow, on_sizes=_size_power)
_define("lshift", operator.lshift, on_sizes=lambda a, b: a * 2**b)
_define("rshift", operator.rshift, on_sizes=lambda a, b: a // 2**b)
_define("sym_not", operator.not_, xp.logical_not, on_sizes=lambda a: 1 - a)
_define("sym_max", max, xp.maximum, on_sizes=larger)
_define("sym_min", min, xp.minimum, on_sizes=smaller)
_define("sym_float", float, lambda x: x * 1.0, on_ratios=Ratio)
_define(
    "sym_ite", lambda c, a, b: a if c else b, xp.where, on_sizes=lambda c, a, b: b + c * (a - b)
)
_define("floor", math.floor, _to_int(xp.floor), on_ratios=operator.floordiv)
_define("ceil", math.ceil, _to_int(xp.ceil), on_ratios=lambda a, b: -(-a // b))
_define("trunc", math.trunc, _to_int(xp.trunc), on_ratios=truncated_quotient)
_define("round", round, _round)
for _name in ("sqrt", "log2", "sin", "cos", "tan", "sinh", "cosh", "tanh", "asin", "acos", "atan"):
    _define(f"sym_{_name}", getattr(math, _name), getattr(xp, _name))
OPS["scalar.sym_int"] = OPS["scalar.trunc"]
OPS["scalar.sym_sum"] = lambda terms: sum(terms)
OPS["scalar.after_token"] = lambda result, count: [None, *(result if count > 1 else [result])]
OPS["scalar.getitem"] = operator.getitem


def evaluate(expression: Any, sizes: Mapping[str, Any]) -> Any:
    """The value of a number, a symbol's name, or a list such as `["add", "s0", 1]`."""
    if isinstance(expression, list):
        name, *operands = expression
        return OPS[f"scalar.{name}"](*(evaluate(x, sizes) for x in operands))
    if isinstance(expression, str) and expression not in sizes:
        raise UnsupportedError(
            "the model reads the strides or the offset of a tensor, and those depend on data"
        )
    return sizes[expression] if isinstance(expression, str) else expression


def holds(condition: Any) -> bool:
    """Whether a condition on sizes can hold. A traced function checks an open one at each call."""
    if isinstance(condition, Dim):
        return sizes_agree(xp.zeros(()), [condition], [1])
    return bool(condition)


@aten("sym_size.int")
def size(x: Tensor, dim: int) -> Any:
    return x.shape[dim]


@aten("sym_numel")
def numel(x: Tensor) -> Any:
    return math.prod(x.shape)


@aten("sym_stride.int sym_storage_offset sym_is_contiguous")
def layout(*_: Any, in_torch: Any) -> Any:
    """Our tensors have no layout in memory, so the export records the answer."""
    return in_torch


@aten("_local_scalar_dense")
def item(x: Tensor) -> Any:
    x = xp.reshape(xp.stop_gradient(x), ())
    try:
        return x.item()
    except TracingError:
        return cast(x, dt.int64) if x.dtype in dt.INTEGRAL else x


@aten("_assert_scalar _assert_async _assert_async.msg")
def check(condition: Any, message: str = "an assertion failed") -> None:
    if isinstance(condition, Tensor):
        condition = item(cast(condition, dt.bool))
    if isinstance(condition, Tensor):
        # A graph has no assertion, but it keeps an indexing that may raise.
        xp.take(xp.zeros(1), cast(~condition, dt.int64)[None])
    elif not holds(condition):
        raise ArgumentError(f"the imported model refuses these arguments: {message}")


@aten("sym_constrain_range sym_constrain_range_for_size")
def constrain_range(size: Any, *, min: int | None = None, max: int | None = None) -> None:
    for name, limit in (("ge", min), ("le", max)):
        if limit is not None and not holds(OPS[f"scalar.{name}"](size, limit)):
            raise ShapeError(f"the imported model needs a size from {min} to {max}, not {size}")
