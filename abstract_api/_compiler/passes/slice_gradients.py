"""Adding a slice that was padded with zeros, without the zeros.

    padded = update_slice(zeros, g, key)     ->    part = slice(total, key) + g
    y = total + padded                             y = update_slice(total, part, key)

The gradient of `x[i]` is such an array, as large as `x`. With this rewrite, the gradient of `n`
slices takes time in proportion to their size, and not to `n` times the size of `x`.

Adding 0.0 changes only -0.0, and a sum is -0.0 only if both terms are. So the zeros can be left out
once the other term is known to hold no -0.0, which is so for a sum of slices that do not overlap.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from abstract_api._array.conversion import ASTYPE
from abstract_api._array.creation import FULL
from abstract_api._array.index.slicing import SLICE, UPDATE_SLICE
from abstract_api._array.math.arithmetic import ADD
from abstract_api._compiler.ir import Step, Value, byte_size
from abstract_api._compiler.passes.simplify import Emit
from abstract_api._core import dtypes as dt
from abstract_api._core.op_record import Signature

# Below this, one sum of whole arrays is quicker than the three steps that replace it.
_FEWEST_BYTES = 1 << 16


class SliceGradients:
    """Rewrites the sums of one region as they are lowered."""

    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self._without_negative_zero: set[Value] = set()

    def rewrite(self, signature: Signature, inputs: Sequence[Value]) -> Value | None:
        """A sum of the two inputs as an update of one of them, or None."""
        if signature.op is not ADD:
            return None
        (spec,), emit = signature.outputs, self._emit
        if byte_size(spec) < _FEWEST_BYTES or any(x.spec is not spec for x in inputs):
            return None
        inputs = list(map(self._cast_before_padding, inputs))
        for total, term in inputs, inputs[::-1]:
            if (padding := _padding(term)) is None:
                continue
            key = padding.params["key"]
            if total not in self._without_negative_zero:
                first = _padding(total)
                if first is None or _overlap(first.params["key"], key, spec.shape):
                    continue
                total = emit(ADD, total, emit(FULL, shape=(), fill_value=0, dtype=spec.dtype))
            part = emit(ADD, emit(SLICE, total, key=key), padding.inputs[1])
            result = emit(UPDATE_SLICE, total, part, key=key)
            self._without_negative_zero.add(result)
            return result
        return None

    def _cast_before_padding(self, value: Value) -> Value:
        """The gradient of a 16-bit slice is cast to float32 for the sum, which hides its zeros."""
        cast = value.made_by(ASTYPE)
        if cast is None or (padding := _padding(cast.inputs[0])) is None:
            return value
        zeros = self._emit(FULL, shape=value.shape, fill_value=0, dtype=value.dtype)
        part = self._emit(ASTYPE, padding.inputs[1], dtype=value.dtype)
        return self._emit(UPDATE_SLICE, zeros, part, key=padding.params["key"])


def _padding(value: Value) -> Step | None:
    """The step that gives `value`, if that writes a slice into an array of 0.0."""
    step = value.made_by(UPDATE_SLICE)
    if step is None or value.dtype not in dt.REAL_FLOATING:
        return None
    fill = step.inputs[0].fill
    return step if fill == 0 and math.copysign(1, fill) > 0 else None


def _overlap(first: Sequence[Any], second: Sequence[Any], shape: Sequence[int]) -> bool:
    """Whether two keys may select a common element."""

    def span(entry: int | slice, size: int) -> tuple[int, int]:
        taken = range(entry, entry + 1) if isinstance(entry, int) else range(size)[entry]
        return (min(taken[0], taken[-1]), max(taken[0], taken[-1])) if taken else (0, -1)

    ours, theirs = (
        map(span, [entry for entry in key if entry is not None], shape) for key in (first, second)
    )
    return all(a[0] <= b[1] and b[0] <= a[1] for a, b in zip(ours, theirs, strict=True))
