"""Adding a slice that was padded with zeros, without the zeros.

The gradient of `x[i]` is such an array, as large as `x`. With this rewrite, that of `n` slices
takes time in proportion to their size, and not to `n` times that of `x`.

Adding 0.0 changes only -0.0, and a sum is -0.0 only if both terms are. So the zeros can be left out
once the other term is known to hold no -0.0, which is so for a sum of slices that do not overlap.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from abstract_api._compiler.kernels.schedule import Value, byte_size
from abstract_api.backend import Signature, dtypes as dt

# Below this, one sum of whole arrays is quicker than the three steps that replace it.
_FEWEST_BYTES = 1 << 16


class PaddedSums:
    """Rewrites the sums of one function. `emit(name, *inputs, **attrs)` gives an op's result."""

    def __init__(self, emit: Callable[..., Value]) -> None:
        self._emit = emit
        self._without_negative_zero: set[Value] = set()

    def rewrite(self, add: Signature, inputs: Sequence[Value]) -> Value | None:
        """The sum of the two inputs as an update of one of them, or None."""
        (spec,) = add.outputs
        if byte_size(spec) < _FEWEST_BYTES or any(x.spec is not spec for x in inputs):
            return None
        inputs = list(map(self._cast_before_padding, inputs))
        for total, term in inputs, inputs[::-1]:
            if (key := _padded_key(term)) is None:
                continue
            if total not in self._without_negative_zero:
                first = _padded_key(total)
                if first is None or _overlap(first, key, spec.shape):
                    continue
                zero = self._emit("full", shape=(), fill_value=0, dtype=spec.dtype)
                total = self._emit("add", total, zero)
            part = self._emit("add", self._emit("slice", total, key=key), term.operands[1])
            result = self._emit("update_slice", total, part, key=key)
            self._without_negative_zero.add(result)
            return result
        return None

    def _cast_before_padding(self, value: Value) -> Value:
        """The gradient of a 16-bit slice is cast to float32 for the sum, which hides its zeros."""
        key = _padded_key(value.operands[0]) if value.made_by("astype") else None
        if key is None:
            return value
        zeros = self._emit("full", shape=value.shape, fill_value=0, dtype=value.dtype)
        part = self._emit("astype", value.operands[0].operands[1], dtype=value.dtype)
        return self._emit("update_slice", zeros, part, key=key)


def _padded_key(value: Value) -> Any:
    """The key of an array that is 0.0 outside it, or None."""
    if value.signature is None or not value.made_by("update_slice"):
        return None
    fill = value.operands[0].number
    is_zero = value.dtype in dt.REAL_FLOATING and fill == 0 and math.copysign(1, fill) > 0
    return value.signature.params["key"] if is_zero else None


def _overlap(first: Sequence[Any], second: Sequence[Any], shape: Sequence[int]) -> bool:
    """Whether two keys may select a common element."""

    def span(entry: int | slice, size: int) -> tuple[int, int]:
        taken = range(entry, entry + 1) if isinstance(entry, int) else range(size)[entry]
        return (min(taken[0], taken[-1]), max(taken[0], taken[-1])) if taken else (0, -1)

    ours, theirs = (
        map(span, [entry for entry in key if entry is not None], shape) for key in (first, second)
    )
    return all(a[0] <= b[1] and b[0] <= a[1] for a, b in zip(ours, theirs, strict=True))
