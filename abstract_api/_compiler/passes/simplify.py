"""Algebraic simplification, by rewrites that give the same bits for every input.

    a = x * 1
    b = negative(negative(a))     ->    y = exp(x)
    y = exp(b)

That includes NaN, infinities and -0.0. So `x + 0`, `x * 0`, `x - x` and regrouping are left alone
for floats. Complex numbers are left alone altogether: times 1, an infinite part turns into NaN.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from abstract_api._array.conversion import ASTYPE, BITCAST, CONSTANT, COPY
from abstract_api._array.creation import FULL
from abstract_api._array.index.slicing import SLICE
from abstract_api._array.linalg.products import MATMUL
from abstract_api._array.math.arithmetic import ADD, DIVIDE, MULTIPLY, NEGATIVE, POSITIVE, SUBTRACT
from abstract_api._array.math.bitwise import LOGICAL_NOT
from abstract_api._array.math.comparisons import WHERE
from abstract_api._array.math.complex_numbers import IMAG, REAL
from abstract_api._array.shape.joining import CONCAT
from abstract_api._array.shape.manipulation import BROADCAST_TO, PERMUTE_DIMS, RESHAPE
from abstract_api._array.stop_gradient import STOP_GRADIENT
from abstract_api._compiler.ir import Step, Value, byte_size
from abstract_api._core import dtypes as dt
from abstract_api._core.op_record import OpRecord, Signature

Emit = Callable[..., Value]
"""`emit(op, *inputs, **attrs)` lowers an op, which is itself simplified, and gives its result."""
Rule = Callable[..., Value | None]
"""`rule(emit, signature, *inputs)` gives a cheaper way to the op's result, or None."""


class Simplifier:
    """Applies `RULES` to the ops of one region as they are lowered."""

    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self._views: set[Value] = set()
        """The results that may view a parameter, a constant, or memory of another size."""

    def rewrite(self, signature: Signature, inputs: Sequence[Value]) -> Value | None:
        """A cheaper way to the op's one result, or None."""
        op, emit = signature.op, self._emit
        if op is COPY:  # A temporary is as good as its copy.
            return None if self._is_borrowed(inputs[0]) else inputs[0]
        simpler = RULES[op](emit, signature, *inputs) if op in RULES else None
        # Moved ahead of a copy, `real` and `imag` would give a view of what was to be copied.
        if simpler or not op.elementwise or op in (REAL, IMAG):
            return simpler
        simpler = _before_broadcasting(emit, signature, inputs)
        return simpler or _before_permuting(emit, signature, inputs)

    def note_view(self, step: Step) -> None:
        """Take note of a new step whose results may be views of its inputs."""
        if step.op is ASTYPE:  # A cast that is not simplified away changes the dtype, so it copies.
            return
        if (
            step.signature.functions
            or byte_size(step.outputs[0].spec) != byte_size(step.inputs[0].spec)
            or any(self._is_borrowed(x) or x.made_by(CONSTANT) for x in step.inputs)
        ):
            self._views.update(step.outputs)

    def _is_borrowed(self, value: Value) -> bool:
        return value.producer is None or value in self._views


def _before_broadcasting(emit: Emit, signature: Signature, inputs: Sequence[Value]) -> Value | None:
    """An elementwise op broadcasts by itself, so it can read what its inputs were spread from."""
    sources = [_unbroadcast(emit, value) for value in inputs]
    if all(source is value for source, value in zip(sources, inputs, strict=True)):
        return None
    result = emit(signature.op, *sources, **signature.attrs)
    return result if result.spec is signature.outputs[0] else _as_result(emit, signature, result)


def _unbroadcast(emit: Emit, value: Value) -> Value:
    step = value.producer
    if step is not None and step.op in (COPY, BROADCAST_TO):
        return _unbroadcast(emit, step.inputs[0])
    if value.made_by(FULL) and value.shape:
        return emit(FULL, shape=(), fill_value=value.fill, dtype=value.dtype)
    return value


def _before_permuting(emit: Emit, signature: Signature, inputs: Sequence[Value]) -> Value | None:
    """Elementwise ops are quickest in the order of memory, so `f(x.T)` becomes `f(x).T`."""
    permutes = {}
    for value in inputs:
        if value.shape:
            step = value.made_by(PERMUTE_DIMS)
            # A product can take over the transpose that follows it.
            if step is None or step.inputs[0].made_by(MATMUL):
                return None
            permutes[value] = step
    orders = {tuple(step.params["axes"]) for step in permutes.values()}
    if len(orders) != 1:
        return None
    sources = [permutes[value].inputs[0] if value.shape else value for value in inputs]
    return emit(PERMUTE_DIMS, emit(signature.op, *sources, **signature.attrs), axes=orders.pop())


def _as_result(emit: Emit, signature: Signature, x: Value) -> Value:
    """`x` as the op's result: of its shape, and in no parameter's memory."""
    return emit(COPY, emit(BROADCAST_TO, x, shape=signature.outputs[0].shape))


def _unchanged(emit: Emit, signature: Signature, x: Value) -> Value | None:
    return x if x.spec is signature.outputs[0] else None


def _reshape(emit: Emit, signature: Signature, x: Value) -> Value | None:
    if x.spec is not signature.outputs[0] and (earlier := x.made_by(RESHAPE)):
        return emit(RESHAPE, *earlier.inputs, shape=signature.outputs[0].shape)
    return _unchanged(emit, signature, x)


def _permute(emit: Emit, signature: Signature, x: Value) -> Value | None:
    axes = signature.params["axes"]
    if list(axes) == sorted(axes):
        return x
    if earlier := x.made_by(PERMUTE_DIMS):
        return emit(PERMUTE_DIMS, *earlier.inputs, axes=[earlier.params["axes"][i] for i in axes])
    return None


def _slice(emit: Emit, signature: Signature, x: Value) -> Value | None:
    everything = tuple(slice(0, size, 1) for size in x.shape)
    return x if signature.params["key"] == everything else None


def _concat(emit: Emit, signature: Signature, *parts: Value) -> Value | None:
    alone = len(parts) == 1 and parts[0].spec is signature.outputs[0]
    return emit(COPY, parts[0]) if alone else None


def _astype(emit: Emit, signature: Signature, x: Value) -> Value | None:
    dtype = signature.outputs[0].dtype
    if dtype in dt.HALF and x.dtype is dt.float32 and (widening := x.made_by(ASTYPE)):
        return emit(COPY, *widening.inputs) if widening.inputs[0].dtype is dtype else None
    return _unchanged(emit, signature, x)


def _involution(emit: Emit, signature: Signature, x: Value) -> Value | None:
    earlier = x.made_by(signature.op)
    return emit(COPY, *earlier.inputs) if earlier else None


def _neutral(number: float, *, commutes: bool) -> Rule:
    """The rule for an op that leaves one operand as it is when the other is `number`."""

    def is_neutral(value: Value) -> bool:
        if value.fill != number or value.dtype in dt.COMPLEX:
            return False
        has_same_sign = math.copysign(1, value.fill) == math.copysign(1, number)
        return has_same_sign or value.dtype in dt.INTEGRAL

    def rule(emit: Emit, signature: Signature, a: Value, b: Value) -> Value | None:
        if is_neutral(b):
            return _as_result(emit, signature, a)
        return _as_result(emit, signature, b) if commutes and is_neutral(a) else None

    return rule


def _where(emit: Emit, signature: Signature, condition: Value, a: Value, b: Value) -> Value | None:
    if condition.fill is None and a is not b:
        return None
    return _as_result(emit, signature, a if condition.fill else b)


RULES: dict[OpRecord, Rule] = {
    STOP_GRADIENT: _unchanged,
    ASTYPE: _astype,
    BITCAST: _unchanged,
    BROADCAST_TO: _unchanged,
    POSITIVE: lambda emit, signature, x: emit(COPY, x),
    RESHAPE: _reshape,
    PERMUTE_DIMS: _permute,
    SLICE: _slice,
    CONCAT: _concat,
    NEGATIVE: _involution,
    LOGICAL_NOT: _involution,
    ADD: _neutral(-0.0, commutes=True),
    SUBTRACT: _neutral(0.0, commutes=False),
    MULTIPLY: _neutral(1, commutes=True),
    DIVIDE: _neutral(1, commutes=False),
    WHERE: _where,
}
