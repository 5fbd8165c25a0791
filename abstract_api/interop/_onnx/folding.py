"""Shape arithmetic, which is done on the host so that it gives ints and `Dim`s.

Shape(x)                  [batch, length, 384]
Gather(_, 1)              length
Concat(Unsqueeze(_), -1)  [length, -1], which a Reshape can use while it is traced
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from abstract_api._array import namespace as xp
from abstract_api._array.define.arguments import sizes_agree
from abstract_api._core import dtypes as dt
from abstract_api._core.dims import Dim, Size, bounds, larger, smaller
from abstract_api._core.dtypes import DType
from abstract_api._dispatch.scope import Scope
from abstract_api._plugins.registry import context
from abstract_api.interop._onnx.element_types import NAMES, OURS
from abstract_api.interop._onnx.graph import Node
from abstract_api.interop._onnx.values import (
    MAX_FOLDED,
    Ratio,
    Symbolic,
    Value,
    dtype_of_value,
    elements,
    is_known,
    known,
)
from abstract_api.interop._size_arithmetic import COMPARISONS, differs, truncated_quotient

Run = Callable[[Sequence[Value]], Sequence[Value]]
"""Runs the node's own function on other inputs."""

_MOVING = {
    *("Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Reshape", "Slice", "Split"),
    *("Squeeze", "Tile", "Transpose", "Unsqueeze"),
}
"""Ops that only move the elements of their first input."""
_DATA_OPERANDS = {"ScatterElements": (0, 2), "ScatterND": (0, 2), "Pad": (0, 2)}
_COMPUTING = {
    *("Abs", "Add", "And", "Cast", "CastLike", "Ceil", "Clip", "Concat", "ConstantOfShape"),
    *("CumSum", "Div", "Equal", "Exp", "Floor", "Greater", "GreaterOrEqual", "Less"),
    *("LessOrEqual", "Log", "Max", "Min", "Mod", "Mul", "Neg", "Not", "Or", "Pow", "Range"),
    *("Reciprocal", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceSum", "Round", "Sign", "Sqrt"),
    *("Sub", "Sum", "Where", "Xor", "ArgMax", "ArgMin", "BitShift", "BitwiseAnd", "BitwiseOr"),
    *("Compress", "NonZero", "TopK"),
}
FOLDED = {*_MOVING, *_DATA_OPERANDS, *_COMPUTING}


class _NotASizeError(Exception):
    """The result cannot be written with `Dim`s, so it is left to tensors."""


def fold(node: Node, inputs: Sequence[Value], run: Run) -> Sequence[Value] | None:
    """The results of a node as known values, or None if it has to run on tensors."""
    if node.op not in FOLDED:
        return None
    if node.op == "CastLike":  # The second input is there for its dtype alone.
        inputs = [inputs[0], np.zeros((), dtype_of_value(inputs[1]).numpy)]
    if node.op == "Gather" and _is_assertion(*inputs):
        run(inputs)  # It may raise, so it stays in a graph though nothing reads it.
        return [inputs[0].reshape(())]
    if not all(x is None or (is_known(x) and x.size <= MAX_FOLDED) for x in inputs):
        return None
    try:
        if _growth(node, inputs) > MAX_FOLDED:
            return None
        if not any(isinstance(x, Symbolic) for x in inputs):
            return _on_host(run, inputs)
        if node.op == "Gather" and isinstance(inputs[1], Symbolic):
            return [_looked_up(*inputs)]
        if node.op in _MOVING or node.op in _DATA_OPERANDS or node.op == "Concat":
            return _moved(node, inputs, run)
        if node.op in _REDUCTIONS:
            return [_reduced(node, inputs)]
        return [_elementwise(node, inputs)]
    except _NotASizeError:
        return None


def _is_assertion(table: Value, index: Value) -> bool:
    """Whether a Gather can give only one integer, or else fail. `to_onnx` writes its checks so."""
    is_one = isinstance(table, np.ndarray) and table.shape == (1,) and table.dtype.kind == "i"
    return is_one and not is_known(index) and not index.shape


def _on_host(run: Run, inputs: Sequence[Value]) -> list[Value]:
    with Scope(None, context("numpy")):
        return [np.asarray(result) for result in run(inputs)]


def _growth(node: Node, inputs: Sequence[Value]) -> float:
    """About the size of the result, for an op that can make much out of little."""
    sizes = {"ConstantOfShape": inputs, "Range": inputs, "Expand": inputs[1:], "Tile": inputs[1:]}
    operands = inputs[1:2] if node.op == "Pad" else sizes.get(node.op)
    if not operands:
        return 0
    if any(isinstance(x, Symbolic) for x in operands):
        raise _NotASizeError
    numbers = [n for x in operands for n in elements(x)]
    if node.op == "Range":
        start, limit, delta = numbers
        return float((limit - start) / delta) if delta else 0
    return float(math.prod(abs(n) + (node.op == "Pad") for n in numbers))


def _moved(node: Node, inputs: Sequence[Value], run: Run) -> list[Value]:
    """Run the op on the positions of the elements, and then look those up."""
    data = range(len(inputs)) if node.op == "Concat" else _DATA_OPERANDS.get(node.op, (0,))
    if node.attributes.get("reduction", "none") != "none" or "value" in node.attributes:
        raise _NotASizeError
    items: list[Any] = [0]  # What Pad adds by default.
    operands = list(inputs)
    for position, x in enumerate(inputs):
        if position in data and x is not None:
            operands[position] = np.arange(len(items), len(items) + x.size).reshape(x.shape)
            items += elements(x)
        elif isinstance(x, Symbolic):
            raise _NotASizeError
    dtype = dtype_of_value(inputs[0])
    return [known([items[i] for i in y.flat], y.shape, dtype) for y in _on_host(run, operands)]


def _looked_up(table: Value, index: Symbolic) -> Value:
    """An element of a short vector of sizes. The graph checks the index at each call."""
    dtype = dtype_of_value(table)
    if len(table.shape) != 1 or table.size > 8 or index.size > 1 or dtype not in dt.INTEGRAL:
        raise _NotASizeError
    (at,), items = elements(index), elements(table)
    if not sizes_agree(xp.zeros(()), [_clipped(at, -len(items), len(items) - 1)], [at]):
        raise _NotASizeError
    terms = (item * (1 - differs(at % len(items), i)) for i, item in enumerate(items))
    return known([sum(terms)], index.shape, dtype)


def _truncated(a: Size, b: Size) -> Size:
    if bounds(b)[0] < 0 or bounds(b)[1] == 0:
        raise _NotASizeError
    return truncated_quotient(a, b)


def _power(a: Size, b: Size) -> Size:
    if isinstance(b, Dim) or not 0 <= b <= 4:
        raise _NotASizeError
    return math.prod([a] * b)


def _clipped(x: Size, low: Size | None = None, high: Size | None = None) -> Size:
    x = x if low is None else larger(x, low)
    return x if high is None else smaller(x, high)


_OF_SIZES: dict[str, Callable[..., Size]] = {
    "Abs": abs,
    "Add": lambda a, b: a + b,
    "Clip": _clipped,
    "Div": _truncated,
    "Max": lambda *sizes: functools.reduce(larger, sizes),
    "Min": lambda *sizes: functools.reduce(smaller, sizes),
    "Mod": lambda a, b: a % b,
    "Mul": lambda a, b: a * b,
    "Neg": lambda a: -a,
    "Pow": _power,
    "Sub": lambda a, b: a - b,
    "Where": lambda condition, a, b: condition * a + (1 - condition) * b,
}
_TESTS: dict[str, Callable[..., Size]] = {
    "And": smaller,
    "Equal": COMPARISONS["eq"],
    "Greater": COMPARISONS["gt"],
    "GreaterOrEqual": COMPARISONS["ge"],
    "Less": COMPARISONS["lt"],
    "LessOrEqual": COMPARISONS["le"],
    "Not": lambda a: 1 - a,
    "Or": larger,
    "Xor": differs,
}
_REDUCTIONS = {"ReduceMax": "Max", "ReduceMin": "Min", "ReduceProd": "Mul", "ReduceSum": "Add"}


def _exact(x: Ratio | float) -> tuple[Size, int]:
    """A numerator and a denominator, if a float holds their quotient without rounding."""
    if isinstance(x, Ratio):
        if x.denominator.bit_count() == 1 and x.denominator <= 64:
            return x.numerator, x.denominator
    elif abs(x) <= 4096 and (x * 64) % 1 == 0:
        return float(x).as_integer_ratio()
    raise _NotASizeError


def _of_floats(op: str, *operands: Any) -> Ratio | float:
    """Arithmetic on sizes that were cast to floats, as exporters write for a resize or a split."""
    if op in ("Floor", "Ceil"):
        (x,), sign = operands, 1 if op == "Floor" else -1
        if not isinstance(x, Ratio):
            return float(sign * np.floor(sign * x))
        n, d = sign * (sign * x.numerator // x.denominator), 1
    elif op in ("Add", "Sub", "Mul", "Div"):
        (a, p), (b, q) = map(_exact, operands)
        if op == "Div" and (isinstance(b, Dim) or b <= 0):
            raise _NotASizeError
        n = {"Add": a * q + b * p, "Sub": a * q - b * p, "Mul": a * b, "Div": a * q}[op]
        d = p * int(b) if op == "Div" else p * q
    else:
        raise _NotASizeError
    return Ratio(n, d) if isinstance(n, Dim) else n / d


def _cast(dtype: DType, x: Any) -> Any:
    if not isinstance(x, Dim | Ratio):
        if not math.isfinite(x):
            raise _NotASizeError
        return np.asarray(x).astype(dtype.numpy).item()
    if dtype in (dt.float32, dt.float64):
        return x if isinstance(x, Ratio) else Ratio(x, 1)
    if dtype in (dt.int32, dt.int64):
        return _truncated(x.numerator, x.denominator) if isinstance(x, Ratio) else x
    if dtype is dt.bool:
        return differs(x.numerator if isinstance(x, Ratio) else x, 0)
    raise _NotASizeError


def _elementwise(node: Node, inputs: Sequence[Value]) -> Value:
    op, f = node.op, None
    dtype = dtype_of_value(inputs[1 if op in ("Where", "CastLike") else 0])
    if op in ("Cast", "CastLike"):
        target = OURS.get(NAMES.get(node.attributes["to"], "")) if op == "Cast" else dtype
        if target is not None:
            dtype, inputs, f = target, inputs[:1], functools.partial(_cast, target)
    elif any(x is not None and dtype_of_value(x) in dt.FLOATING for x in inputs):
        f = functools.partial(_of_floats, op)
    elif op in _TESTS:
        dtype, f = dt.bool, _TESTS[op]  # type: ignore[assignment]
    elif not any(node.attributes.values()):  # Mod with fmod=1 rounds another way.
        f = _OF_SIZES.get(op)  # type: ignore[assignment]
    if f is None:
        raise _NotASizeError
    arrays = np.broadcast_arrays(*(x.items if isinstance(x, Symbolic) else x for x in inputs))
    columns = [[int(n) if isinstance(n, bool) else n for n in elements(x)] for x in arrays]
    return known([f(*row) for row in zip(*columns, strict=True)], arrays[0].shape, dtype)


def _reduced(node: Node, inputs: Sequence[Value]) -> Value:
    x, attributes = inputs[0], node.attributes
    if len(x.shape) != 1 or x.dtype in dt.FLOATING or attributes.get("noop_with_empty_axes"):
        raise _NotASizeError
    total = functools.reduce(_OF_SIZES[_REDUCTIONS[node.op]], elements(x))
    return known([total], (1,) if attributes.get("keepdims", 1) else (), x.dtype)
