"""If, Loop and Scan, and the sequences and optionals that they pass around.

Eagerly they run in Python, so shapes may change from step to step. Traced, they become `cond`,
`scan` and `while_loop`.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from abstract_api._array import namespace as xp
from abstract_api._array.tensor import Tensor
from abstract_api._core.dims import Dim, larger, same
from abstract_api._dispatch.immediate import ImmediateContext
from abstract_api._dispatch.scope import home, placement
from abstract_api._transforms.control.cond import cond
from abstract_api._transforms.control.scan import scan
from abstract_api._transforms.control.while_loop import while_loop
from abstract_api._transforms.jit.trace import infer_shapes
from abstract_api.errors import ArgumentError, IndexingError, ShapeError, TracingError
from abstract_api.interop._onnx.ops.shapes import Split
from abstract_api.interop._onnx.ops.table import Ints, Static, Tensors, op, raw_op
from abstract_api.interop._onnx.values import (
    Symbolic,
    Value,
    as_tensor,
    elements,
    is_known,
    readable,
)
from abstract_api.rtti import isa

_Subgraph = Callable[..., list[Value]]
_Values = tuple[Value, ...]
_MAX_UNROLLED = 1024


class _UndecidedError(Exception):
    """Whether the loop goes on is known only when the graph runs."""


def _is_traced() -> bool:
    return not isa(home(placement()), ImmediateContext)


def _decided(flag: Value) -> bool | None:
    """The truth of a condition, or None if that must be left to the graph."""
    value = readable(flag) if is_known(flag) or not _is_traced() else None
    return None if value is None or isinstance(value, Dim) else bool(value)


def _remedy(decider: Value) -> str:
    """The way around control flow that cannot be traced, given its condition or its count."""
    if isinstance(decider, Symbolic):
        return "It depends on a symbolic size, so trace the model with that size fixed."
    return "Call the model eagerly, outside jit, trace and vmap."


def _scalar(value: Value) -> Tensor:
    return xp.reshape(as_tensor(value), ())


@raw_op
def If(condition: Value, *, then_branch: _Subgraph, else_branch: _Subgraph) -> _Values:
    if (taken := _decided(condition)) is not None:
        return tuple((then_branch if taken else else_branch)())
    try:
        return tuple(
            cond(
                _scalar(condition),
                lambda: as_tensor(then_branch()),
                lambda: as_tensor(else_branch()),
            )
        )
    except ShapeError as error:
        remedy = _remedy(condition)
        raise TracingError(
            f"an ONNX If can be traced only if its branches agree in shape: {error}. {remedy}"
        ) from error


@raw_op
def Loop(
    count: Value = None,
    condition: Value = None,
    *initial: Value,
    body: _Subgraph,
    output_count: int,
) -> _Values:
    # As in onnxruntime, the body can stop a loop that was given no condition.
    condition = np.array(True) if condition is None else condition
    loop = _Loop(count, condition, list(initial), body, output_count > len(initial))
    if not _is_traced():
        with contextlib.suppress(_UndecidedError):  # Under vmap, lanes may stop at different steps.
            return loop.in_python(math.inf)
    try:
        with contextlib.suppress(_UndecidedError):
            return loop.as_scan()
        if not loop.stacks:
            return loop.as_while_loop()
        cause = "it stacks an output for each step, and their number depends on data"
    except (ArgumentError, ShapeError, TracingError) as error:
        cause = str(error)
    # Shapes that change, or that depend on the step's number, need a copy of the body per step.
    with contextlib.suppress(_UndecidedError):
        return loop.in_python(_MAX_UNROLLED)
    raise TracingError(f"an ONNX Loop cannot be traced: {cause}. {_remedy(count)}")


class _Loop(NamedTuple):
    limit: Value
    condition: Value
    initial: list[Value]
    body: _Subgraph
    stacks: bool
    """Whether it has outputs to which each step adds a row."""

    def _step(self, step: Value, carried: list[Value]) -> tuple[Value, list[Value], list[Value]]:
        """Whether to go on, the next values to carry, and the values to stack."""
        goes_on, *results = self.body(step, np.array(True), *carried, step=step)
        return goes_on, results[: len(carried)], results[len(carried) :]

    def _count(self) -> Any:
        """The greatest number of steps."""
        if self.limit is None:
            return math.inf
        count = readable(self.limit) if is_known(self.limit) or not _is_traced() else None
        if count is None:
            raise _UndecidedError
        return larger(count, 0)

    def in_python(self, most: float) -> _Values:
        count, carried, steps = self._count(), self.initial, list[list[Value]]()
        goes_on = _decided(self.condition)
        if isinstance(count, Dim):
            raise _UndecidedError
        while len(steps) < count and goes_on is not False:
            if goes_on is None or len(steps) == most:
                raise _UndecidedError
            flag, carried, stacked = self._step(np.array(len(steps), np.int64), carried)
            steps.append(stacked)
            goes_on = _decided(flag)
        if not steps:
            return *carried, *self._empty_stacks()
        return *carried, *(xp.stack(as_tensor(list(row))) for row in zip(*steps, strict=True))

    def _empty_stacks(self) -> list[Tensor]:
        if not self.stacks:
            return []
        rows = infer_shapes(lambda: as_tensor(self._step(np.array(0, np.int64), self.initial)[2]))
        return [xp.zeros((0, *row.shape), dtype=row.dtype) for row in rows]

    def as_scan(self) -> _Values:
        """The loop, if it is sure to take all its steps."""
        count = self._count()
        if self.limit is None or not _decided(self.condition):
            raise _UndecidedError
        if isinstance(count, int) and count > 2**31:  # This is how exporters write `while`.
            raise _UndecidedError

        def step(carried: list[Value], number: Tensor) -> tuple[Any, Any]:
            goes_on, carried, stacked = self._step(number, carried)
            if not _decided(goes_on):
                raise _UndecidedError
            return as_tensor(carried), as_tensor(stacked)

        last, stacks = scan(step, as_tensor(self.initial), xp.arange(count))
        return *last, *stacks

    def as_while_loop(self) -> _Values:
        def goes_on(state: tuple[Tensor, Tensor, list[Value]]) -> Tensor:
            number, flag, _ = state
            return flag if self.limit is None else flag & (number < _scalar(self.limit))

        def step(state: tuple[Tensor, Tensor, list[Value]]) -> tuple[Tensor, Tensor, list[Value]]:
            number, _, carried = state
            flag, carried, _ = self._step(number, carried)
            return number + 1, _scalar(flag), as_tensor(carried)

        first = _scalar(self.condition)
        return tuple(while_loop(goes_on, step, (xp.asarray(0), first, as_tensor(self.initial)))[2])


@op
def Scan(
    *inputs: Tensor,
    body: _Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Ints = (),
    scan_input_directions: Ints = (),
    scan_output_axes: Ints = (),
    scan_output_directions: Ints = (),
) -> Tensors:
    def arranged(
        xs: Sequence[Tensor], axes: Ints, reversals: Ints
    ) -> Iterator[tuple[Tensor, int, int]]:
        return zip(xs, axes or [0] * len(xs), reversals or [0] * len(xs), strict=True)

    def flipped(x: Tensor, reverses: int) -> Tensor:
        return xp.flip(x, axis=0) if reverses else x

    def step(carried: list[Tensor], items: list[Tensor]) -> tuple[Any, Any]:
        results = as_tensor(body(*carried, *items[1:], step=items[0]))
        return results[: len(carried)], results[len(carried) :]

    state = list(inputs[:-num_scan_inputs])
    given = arranged(inputs[-num_scan_inputs:], scan_input_axes, scan_input_directions)
    xs = [flipped(xp.moveaxis(x, axis, 0), reverses) for x, axis, reverses in given]
    xs.insert(0, xp.arange(xs[0].shape[0]))
    try:
        state, stacks = scan(step, state, xs)
    except TracingError:  # The body may read values, as `scan` cannot let it.
        if _is_traced() or same(xs[0].shape[0], 0):
            raise
        rows = []
        for items in zip(*map(xp.unstack, xs), strict=True):
            state, row = step(state, list(items))
            rows.append(row)
        stacks = [xp.stack(column) for column in zip(*rows, strict=True)]
    wanted = arranged(stacks, scan_output_axes, scan_output_directions)
    return *state, *(xp.moveaxis(flipped(y, reverses), 0, axis) for y, axis, reverses in wanted)


def _position(items: list[Value], position: Static, past_end: int = 0) -> int:
    (index,) = position
    if not -len(items) <= index < len(items) + past_end:
        raise IndexingError(f"the position {index} is out of range for a sequence of {len(items)}")
    return int(index + len(items) if index < 0 else index)


@op
def SequenceEmpty(*, dtype: int = 1) -> list[Tensor]:
    return []


@raw_op
def SequenceConstruct(*items: Value) -> list[Value]:
    return list(items)


@raw_op
def SequenceLength(items: list[Value]) -> Value:
    return np.array(len(items), np.int64)


@op
def SequenceAt(items: list[Tensor], position: Static) -> Tensor:
    return items[_position(items, position)]


@op
def SequenceInsert(
    items: list[Tensor], item: Tensor, position: Static | None = None
) -> list[Tensor]:
    index = _position(items, position or [len(items)], past_end=1)
    return [*items[:index], item, *items[index:]]


@op
def SequenceErase(items: list[Tensor], position: Static | None = None) -> list[Tensor]:
    index = _position(items, position or [-1])
    return [*items[:index], *items[index + 1 :]]


@op
def ConcatFromSequence(items: list[Tensor], *, axis: int, new_axis: int = 0) -> Tensor:
    return xp.stack(items, axis=axis) if new_axis else xp.concat(items, axis=axis)


@raw_op
def SplitToSequence(
    x: Value, split: Value = None, *, axis: int = 0, keepdims: int = 1
) -> list[Tensor]:
    x = as_tensor(x)
    if split is None:
        parts = xp.unstack(x, axis=axis)
        return [xp.expand_dims(part, axis) for part in parts] if keepdims else list(parts)
    widths = elements(split)
    if not split.shape:
        return xp.split(x, range(widths[0], int(x.shape[axis]), widths[0]), axis)
    return list(Split(x, widths, axis=axis, output_count=len(widths)))


@raw_op
def SequenceMap(items: list[Value], *others: Value, body: _Subgraph, output_count: int) -> _Values:
    columns = [x if isinstance(x, list) else [x] * len(items) for x in (items, *others)]
    rows = [body(*row, step=np.array(i)) for i, row in enumerate(zip(*columns, strict=True))]
    return tuple([row[i] for row in rows] for i in range(output_count))


@raw_op
def Optional(x: Value = None, *, type: Any = None) -> Value:
    return x


@raw_op
def OptionalHasElement(x: Value = None) -> Value:
    return np.array(x is not None)


@raw_op
def OptionalGetElement(x: Value) -> Value:
    if x is None:
        raise ArgumentError("the ONNX model reads an optional value that is None")
    return x
