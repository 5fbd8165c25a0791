"""`compare`: finding the first op at which backends disagree."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from abstract_api import tree
from abstract_api._array import namespace as xp
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.host import HostArray
from abstract_api._core.interfaces import AbstractContext, Handles
from abstract_api._core.op import OpRecord
from abstract_api._core.source import SourceLine, user_line
from abstract_api._core.specs import TensorSpec
from abstract_api._dispatch.plugins import context
from abstract_api._dispatch.scope import Scope
from abstract_api._tools.observer import ObserverContext, values_of
from abstract_api.errors import ArgumentError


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


class _Value(NamedTuple):
    op: str
    source: SourceLine
    spec: TensorSpec
    array: HostArray


def compare(
    f: Callable[..., Any],
    /,
    *args: Any,
    on: Sequence[AbstractContext | str] = ("numpy", "torch"),
    rtol: float | None = None,
) -> Comparison:
    """Run `f(*args)` on each backend, and find the first op whose result differs from the first's.

    Floats may differ by `rtol` times the largest magnitude in the result: by default 1e-4 in single
    precision, 1e-10 in double, and 4 epsilons for 16 bits. Every intermediate value is kept.
    """
    devices = [] if isinstance(on, str) else list(map(context, on))
    if len(devices) < 2:
        raise ArgumentError(f"compare: `on` must list two backends or more, not {on!r}")
    expected = _run(f, args, devices[0])
    for device in devices[1:]:
        pair = f"{devices[0]} and {device}"
        for a, b in itertools.zip_longest(expected, _run(f, args, device)):
            first = a or b
            if a is None or b is None or (a.op, a.spec) != (b.op, b.spec):
                summary = f"{pair} take different paths, at {first.op} on {first.source}"
                return Comparison(summary, first.op, first.source, float("inf"))
            if (found := _difference(a, b, rtol)) is not None:
                size, index = found
                summary = (
                    f"{pair} first differ in {a.op} at {a.source}: by {size:.3g} at {list(index)} "
                    f"of a {a.spec}, {a.array[index]} against {b.array[index]}"
                )
                return Comparison(summary, a.op, a.source, size)
    return Comparison(f"{', '.join(map(str, devices))} agree on all {len(expected)} values")


def _run(f: Callable[..., Any], args: tuple[Any, ...], device: AbstractContext) -> list[_Value]:
    values: list[_Value] = []

    def keep(name: str, handles: Handles) -> None:
        values.extend(_Value(name, user_line(), h.spec, values_of(h).copy()) for h in handles)

    def after(op: OpRecord, inputs: Handles, outputs: Handles) -> None:
        keep(op.name, outputs)

    moved = xp.to_device(args, device)
    with Scope(ObserverContext("compare", device, after), device):
        results = tree.leaves(f(*moved))
    keep("the result", tuple(x.handle for x in results if isinstance(x, Tensor)))
    return values


def _difference(a: _Value, b: _Value, rtol: float | None) -> tuple[float, tuple[int, ...]] | None:
    """The size and the place of the largest difference, if it is beyond the tolerance."""
    x, y, dtype = a.array, b.array, dt.real_dtype(a.spec.dtype)
    with np.errstate(all="ignore"):
        if dtype in dt.FLOATING:
            if rtol is None:
                rtol = {dt.float32: 1e-4, dt.float64: 1e-10}.get(dtype) or 4 * xp.finfo(dtype).eps
            tied = (x == y) | (np.isnan(x) & np.isnan(y))
            gaps = np.where(tied, 0, np.nan_to_num(np.abs(x - y), nan=np.inf, posinf=np.inf))
            allowed = rtol * np.abs(x[np.isfinite(x)]).max(initial=0)
        else:
            gaps, allowed = np.asarray(np.abs(x.astype(object) - y.astype(object)), float), 0
    if not (gaps > allowed).any():
        return None
    index = tuple(map(int, np.unravel_index(gaps.argmax(), gaps.shape)))
    return float(gaps[index]), index
