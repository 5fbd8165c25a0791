"""`compare`: finding the first op at which backends disagree."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from abstract_api import tree
from abstract_api._array import namespace as xp
from abstract_api._array.index.gathering import SCATTER_ADD
from abstract_api._array.linalg.factorizations import QR
from abstract_api._array.linalg.products import MATMUL
from abstract_api._array.linalg.spectral import EIG, EIGH, SVD
from abstract_api._array.math.arithmetic import ADD, SUBTRACT
from abstract_api._array.reduce.cumulative import CUMULATIVE_SUM
from abstract_api._array.reduce.reductions import SUM
from abstract_api._array.reduce.statistics import MEAN
from abstract_api._array.tensor import Tensor, is_operand
from abstract_api._core import dtypes as dt
from abstract_api._core.host import HostArray, cast_array
from abstract_api._core.interfaces import AbstractContext, Handles
from abstract_api._core.op_record import OpRecord
from abstract_api._core.specs import TensorSpec
from abstract_api._dispatch.scope import Scope, restoring_scope
from abstract_api._parallel.context import ParallelContext
from abstract_api._plugins.registry import context
from abstract_api._support.call_site import SourceLine, user_line
from abstract_api._tools.observer import ObserverContext, values_of
from abstract_api.errors import ArgumentError
from abstract_api.rtti import isa

_SUMS = {ADD, SUBTRACT, SUM, MEAN, CUMULATIVE_SUM, SCATTER_ADD, MATMUL}
_UNIQUE_OUTPUT = {EIG: 0, EIGH: 0, SVD: 1, QR: 1}
"""For each op with outputs of arbitrary sign or order, the output whose magnitudes are unique."""


@dataclass(frozen=True)
class Comparison:
    """What `compare` found. It is true if the backends agree, and prints as a sentence."""

    summary: str
    op: str | None = None
    """The first op that differs."""
    source: SourceLine | None = None
    difference: float = 0.0
    """The largest absolute difference in that op's result."""

    def __bool__(self) -> bool:
        return self.op is None

    def __str__(self) -> str:
        return self.summary


class _Output(NamedTuple):
    op: str
    source: SourceLine
    spec: TensorSpec
    array: HostArray


@restoring_scope
def compare(
    f: Callable[..., Any],
    /,
    *args: Any,
    on: Sequence[AbstractContext | str] = ("numpy", "torch"),
    rtol: float | None = None,
) -> Comparison:
    """Run `f(*args)` on each backend, and find the first op whose result differs from the first's.

    Floats may differ by `rtol` times the largest magnitude in the result, or in a sum's terms: by
    default 1e-4 in single precision, 1e-10 in double, and 4 epsilons for 16 bits.
    """
    devices = [] if isinstance(on, str) else list(map(context, on))
    if len(devices) < 2:
        raise ArgumentError(f"compare: `on` must list two backends or more, not {on!r}")
    if rtol is not None and not rtol >= 0:
        raise ArgumentError(f"compare: `rtol` must be 0 or more, not {rtol}")
    for device in devices:
        if isa(device, ParallelContext):
            raise ArgumentError(f"compare: `on` takes the devices of {device} one by one")
    expected: list[_Output] = []
    _run(f, args, devices[0], lambda op, inputs, outputs: expected.extend(_values(op, outputs)))
    for device in devices[1:]:
        checker = _RunChecker(f"{devices[0]} and {device}", expected, rtol)
        _run(f, args, device, checker.check)
        if (difference := checker.first_difference()) is not None:
            return difference
    return Comparison(f"{', '.join(map(str, devices))} agree on all {len(expected)} values")


def _values(op: OpRecord | None, outputs: Handles) -> list[_Output]:
    name = op.name if op else "the result"
    return [_Output(name, user_line(), h.spec, values_of(h).copy()) for h in outputs]


def _run(
    f: Callable[..., Any],
    args: tuple[Any, ...],
    device: AbstractContext,
    visit: Callable[[OpRecord | None, Handles, Handles], Handles | None],
) -> None:
    moved = xp.to_device(args, device)
    observer = ObserverContext("compare", device, visit)
    with Scope(observer, device):
        results = tree.leaves(f(*moved))
    arrays = [
        x if isinstance(x, Tensor) else xp.asarray(x, device=device)
        for x in results
        if is_operand(x)
    ]
    visit(None, (), tuple(x.handle for x in arrays))


class _RunChecker:
    """Compares one run with the values of another.

    Some differences mean nothing: the sign of a singular vector, or the rounding that is left when
    terms cancel. There the run goes on with the other's values, so that nothing later is blamed.
    """

    def __init__(self, pair: str, expected: list[_Output], rtol: float | None) -> None:
        self._pair = pair
        self._expected = iter(expected)
        self._rtol = rtol
        self._found: Comparison | None = None

    def check(self, op: OpRecord | None, inputs: Handles, outputs: Handles) -> Handles | None:
        if self._found is not None:
            return None
        pairs = [(next(self._expected, None), value) for value in _values(op, outputs)]
        matched = [(a, b) for a, b in pairs if a and (a.op, a.spec) == (b.op, b.spec)]
        if len(matched) < len(pairs):
            self._found = self._other_path(pairs[0][1])
            return None
        if op in _UNIQUE_OUTPUT:
            a, b = (v._replace(array=np.sort(abs(v.array))) for v in matched[_UNIQUE_OUTPUT[op]])
            self._found = self._difference(a, b)
        else:
            differences = (self._difference(a, b) for a, b in matched)
            self._found = next((found for found in differences if found is not None), None)
            if self._found is None or op not in _SUMS:
                return None
            sizes = [_magnitude(values_of(h)) for h in inputs if h.dtype in dt.FLOATING]
            scale = math.prod(sizes) if op is MATMUL else max(sizes, default=0)
            self._found = self._difference(*matched[0], scale)
        device = outputs[0].device
        return tuple(device.constant(cast_array(a.array, a.spec.dtype)) for a, _ in matched)

    def first_difference(self) -> Comparison | None:
        if self._found is None and (left_over := next(self._expected, None)):
            return self._other_path(left_over)
        return self._found

    def _other_path(self, value: _Output) -> Comparison:
        summary = f"{self._pair} take different paths, at {value.op} on {value.source}"
        return Comparison(summary, value.op, value.source, math.inf)

    def _difference(self, a: _Output, b: _Output, scale: float = 0) -> Comparison | None:
        x, y, dtype = a.array, b.array, dt.real_dtype(a.spec.dtype)
        with np.errstate(all="ignore"):
            if dtype in dt.FLOATING:
                default = {dt.float32: 1e-4, dt.float64: 1e-10}.get(dtype, 4 * xp.finfo(dtype).eps)
                allowed = (default if self._rtol is None else self._rtol) * max(
                    _magnitude(x), scale
                )
                tied = (x == y) | (np.isnan(x) & np.isnan(y))
                gaps = np.where(tied, 0, np.nan_to_num(abs(x - y), nan=np.inf, posinf=np.inf))
            else:
                gaps, allowed = np.asarray(abs(x.astype(object) - y.astype(object)), float), 0
        if not (gaps > allowed).any():
            return None
        at = tuple(map(int, np.unravel_index(gaps.argmax(), gaps.shape)))
        summary = (
            f"{self._pair} first differ in {a.op} at {a.source}: by {gaps[at]:.3g} at {list(at)} "
            f"of a {a.spec}, {x[at]} against {y[at]}"
        )
        return Comparison(summary, a.op, a.source, float(gaps[at]))


def _magnitude(array: HostArray) -> float:
    return float(np.abs(array[np.isfinite(array)]).max(initial=0))
