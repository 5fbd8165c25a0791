"""Rewrites that give the same result for every input, also for NaN, infinities and -0.0.

So `x + 0`, `x * 0`, `x - x` and regrouping are left alone for floats, and complex numbers are left
alone altogether: their product with 1 turns an infinite part into NaN.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from abstract_api._compiler.kernels.schedule import Value
from abstract_api.backend import Signature, dtypes as dt

Emit = Callable[..., Value]
"""`emit(name, *inputs, **attrs)` gives the result of an op, itself simplified."""

# These exist to copy, or would give a view of what a copy was taken from.
_KEEP_INPUT = ("copy", "real", "imag")


def simplify(emit: Emit, signature: Signature, inputs: Sequence[Value]) -> Value | None:
    """A cheaper way to the op's one result, or None."""
    rule = _RULES.get(signature.op.name)
    simpler = rule and rule(emit, signature, *inputs)
    if simpler is None and signature.op.elementwise and signature.op.name not in _KEEP_INPUT:
        return _on_less_data(emit, signature, inputs) or _before_permuting(emit, signature, inputs)
    return simpler


def _on_less_data(emit: Emit, signature: Signature, inputs: Sequence[Value]) -> Value | None:
    """An elementwise op broadcasts by itself, so it can read what its inputs were spread from."""
    sources = [_source(emit, value) for value in inputs]
    if all(source is value for source, value in zip(sources, inputs, strict=True)):
        return None
    result = emit(signature.op.name, *sources, **signature.attrs)
    return result if result.spec is signature.outputs[0] else _dense(emit, signature, result)


def _before_permuting(emit: Emit, signature: Signature, inputs: Sequence[Value]) -> Value | None:
    """A chain is quickest in the order of memory, so `f(x.T)` becomes `f(x).T`."""
    arrays = [value for value in inputs if value.shape]
    if not arrays or not all(value.made_by("permute_dims") for value in arrays):
        return None
    orders = {tuple(value.signature.params["axes"]) for value in arrays if value.signature}
    # A product can take over the transpose that follows it.
    if len(orders) > 1 or any(value.operands[0].made_by("matmul") for value in arrays):
        return None
    sources = [value.operands[0] if value.shape else value for value in inputs]
    result = emit(signature.op.name, *sources, **signature.attrs)
    return emit("permute_dims", result, axes=orders.pop())


def _source(emit: Emit, value: Value) -> Value:
    if value.signature is None:
        return value
    name = value.signature.op.name
    if name in ("copy", "broadcast_to"):
        return _source(emit, value.operands[0])
    if name == "full" and value.shape:
        return emit("full", shape=(), fill_value=value.number, dtype=value.dtype)
    return value


def _dense(emit: Emit, signature: Signature, x: Value) -> Value:
    """`x` as the op's result: of its shape, and in no parameter's memory."""
    return emit("copy", emit("broadcast_to", x, shape=signature.outputs[0].shape))


def _unchanged(emit: Emit, signature: Signature, x: Value) -> Value | None:
    return x if x.spec is signature.outputs[0] else None


def _copy(emit: Emit, signature: Signature, x: Value) -> Value | None:
    return None if x.borrowed and x.constant is None else x


def _reshape(emit: Emit, signature: Signature, x: Value) -> Value | None:
    if x.spec is not signature.outputs[0] and x.made_by("reshape"):
        return emit("reshape", x.operands[0], shape=signature.outputs[0].shape)
    return _unchanged(emit, signature, x)


def _permute(emit: Emit, signature: Signature, x: Value) -> Value | None:
    axes = signature.params["axes"]
    if list(axes) == sorted(axes):
        return x
    if x.signature is None or not x.made_by("permute_dims"):
        return None
    earlier = x.signature.params["axes"]
    return emit("permute_dims", x.operands[0], axes=[earlier[axis] for axis in axes])


def _is_everything(signature: Signature) -> bool:
    """Whether the key selects the whole of the first input, in order."""
    whole = tuple(slice(0, size, 1) for size in signature.inputs[0].shape)
    return bool(signature.params["key"] == whole)


def _slice(emit: Emit, signature: Signature, x: Value) -> Value | None:
    return x if _is_everything(signature) else None


def _concat(emit: Emit, signature: Signature, *parts: Value) -> Value | None:
    alone = len(parts) == 1 and parts[0].spec is signature.outputs[0]
    return emit("copy", parts[0]) if alone else None


def _astype(emit: Emit, signature: Signature, x: Value) -> Value | None:
    dtype = signature.outputs[0].dtype
    if dtype in dt.HALF and x.dtype is dt.float32 and x.made_by("astype"):
        return emit("copy", x.operands[0]) if x.operands[0].dtype is dtype else None
    return _unchanged(emit, signature, x)


def _involution(emit: Emit, signature: Signature, x: Value) -> Value | None:
    return emit("copy", x.operands[0]) if x.made_by(signature.op.name) else None


def _neutral(number: float, *, commutes: bool) -> Callable[..., Value | None]:
    """The rule for an op that leaves one operand as it is when the other is `number`."""

    def is_neutral(value: Value) -> bool:
        if value.number != number or value.dtype in dt.COMPLEX:
            return False
        return value.dtype in dt.INTEGRAL or _sign(value.number) == _sign(number)

    def rule(emit: Emit, signature: Signature, a: Value, b: Value) -> Value | None:
        if is_neutral(b):
            return _dense(emit, signature, a)
        return _dense(emit, signature, b) if commutes and is_neutral(a) else None

    return rule


def _sign(number: float) -> float:
    return math.copysign(1, number)


def _where(emit: Emit, signature: Signature, condition: Value, a: Value, b: Value) -> Value | None:
    if condition.number is None and a is not b:
        return None
    return _dense(emit, signature, a if condition.number else b)


_RULES: dict[str, Callable[..., Any]] = {
    "stop_gradient": _unchanged,
    "astype": _astype,
    "bitcast": _unchanged,
    "broadcast_to": _unchanged,
    "copy": _copy,
    "positive": lambda emit, signature, x: emit("copy", x),
    "reshape": _reshape,
    "permute_dims": _permute,
    "slice": _slice,
    "concat": _concat,
    "negative": _involution,
    "logical_not": _involution,
    "add": _neutral(-0.0, commutes=True),
    "subtract": _neutral(0.0, commutes=False),
    "multiply": _neutral(1, commutes=True),
    "divide": _neutral(1, commutes=False),
    "where": _where,
}
