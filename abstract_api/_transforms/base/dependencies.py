"""Which inputs each output of a function depends on.

The rules of control flow use this to leave out zero tangents and needless batch axes.
A set of inputs is an int, with a bit for each.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from abstract_api._core import dtypes as dt
from abstract_api._core.attributes import Attrs
from abstract_api._core.host import HostArray
from abstract_api._core.interfaces import (
    AbstractContext,
    AbstractFunction,
    AbstractTensorHandle,
    Handles,
)
from abstract_api._core.op_record import OpRecord
from abstract_api._core.specs import TensorSpec, spec_of
from abstract_api._dispatch.scope import Scope, placement
from abstract_api._dispatch.transform import TransformContext
from abstract_api._transforms.base.higher_order import HigherOrderOp


def union(sets: Iterable[int]) -> int:
    """The inputs that are in any of these sets."""
    return functools.reduce(operator.or_, sets, 0)


def reached_by(dependencies: Sequence[int], inputs: Iterable[bool]) -> list[bool]:
    """Which outputs depend on one of the flagged inputs."""
    flagged = union(1 << i for i, flag in enumerate(inputs) if flag)
    return [bool(own & flagged) for own in dependencies]


def leading_to(
    dependencies: Sequence[int], outputs: Iterable[bool], among: Sequence[bool]
) -> list[bool]:
    """Which of the inputs flagged in `among` one of the flagged outputs depends on."""
    found = union(own for own, flag in zip(dependencies, outputs, strict=True) if flag)
    return [flag and bool(found >> i & 1) for i, flag in enumerate(among)]


def _composed(dependencies: Sequence[int], inputs: Sequence[int]) -> list[int]:
    """What each output depends on, if each input in turn depends on its set in `inputs`."""
    return [
        union(theirs for i, theirs in enumerate(inputs) if own >> i & 1) for own in dependencies
    ]


def looped(dependencies: Sequence[int], carries: int, count: int) -> list[int]:
    """A loop's dependencies, from its body's. The first `carries` of `count` inputs are carried."""
    inputs = [1 << i for i in range(count)]
    while True:
        outputs = _composed(dependencies, inputs)
        carried = [a | b for a, b in zip(inputs[:carries], outputs, strict=False)]
        if carried == inputs[:carries]:
            return carried + outputs[carries:]
        inputs[:carries] = carried


class _DependencyHandle(AbstractTensorHandle):
    __slots__ = ("dependencies",)
    dependencies: int


class _DependencyContext(TransformContext):
    """Runs no op, and only propagates dependencies from its inputs to its outputs."""

    def __init__(self, by_gradient: bool) -> None:
        super().__init__("dependencies", placement())
        self._by_gradient = by_gradient

    def home(self, device: AbstractContext) -> AbstractContext:
        return self

    def value(self, spec: TensorSpec, dependencies: int) -> _DependencyHandle:
        handle = _DependencyHandle()
        handle.context = self
        handle.spec = spec
        handle.dependencies = (
            0 if self._by_gradient and spec.dtype not in dt.FLOATING else dependencies
        )
        return handle

    def constant(self, array: HostArray) -> AbstractTensorHandle:
        return self.value(spec_of(array.shape, dt.as_dtype(array.dtype)), 0)

    def execute(self, op: OpRecord, inputs: Any, attrs: Attrs) -> Handles:
        specs = op.resolve(tuple([handle.spec for handle in inputs]), attrs).outputs
        given = [handle.dependencies for handle in inputs]
        if isinstance(op, HigherOrderOp):
            found = _composed(op.dependencies(self._by_gradient, **attrs), given)
        else:
            found = [union(given) if op.differentiable or not self._by_gradient else 0] * len(specs)
        return tuple(map(self.value, specs, found))


def depends_on(
    f: Callable[[Handles], Handles], specs: Sequence[TensorSpec], flagged: Sequence[bool]
) -> bool:
    """Whether a result of `f`, called on values of these specs, depends on a flagged one."""
    tracker = _DependencyContext(by_gradient=False)
    with Scope(tracker, tracker):
        outputs: Any = f(tuple(map(tracker.value, specs, flagged)))
    return any(handle.dependencies for handle in outputs)


def dependencies_of(by_gradient: bool, *, function: AbstractFunction) -> Sequence[int]:
    """For each output, the inputs that it depends on, or that a gradient can flow back to."""
    key = "dependencies", by_gradient
    found: list[int] | None = function.derived.get(key)
    if found is None:
        tracker = _DependencyContext(by_gradient)
        inputs = [tracker.value(spec, 1 << i) for i, spec in enumerate(function.input_specs)]
        with Scope(tracker, tracker):
            outputs: Any = function.inline(tuple(inputs))
        found = function.derived.put(key, [handle.dependencies for handle in outputs])
    return found
