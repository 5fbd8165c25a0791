"""Translating a region of the IR into a block of items, control flow included."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np

from abstract_api.backend import OPS, Effect, HostArray, ir
from abstract_native._plan import indexing, linalg, ops, views  # noqa: F401 - they add rules
from abstract_native._plan.items import Block, Branch, HostCall, Loop, Result
from abstract_native._plan.views import Buffer, View
from abstract_native._plan.writer import Writer

_CONSTANT, _UPDATE_SLICE, _SLICE = OPS["constant"], OPS["update_slice"], OPS["slice"]
_Values = dict[ir.Value, View]


class Translator(Writer):
    """`host_function(step)` gives what runs a step in Python, or None if it is to be planned."""

    def __init__(self, host_function: Callable[[ir.Step], Callable[..., Any] | None]) -> None:
        super().__init__()
        self._host_function = host_function
        self.constants: dict[Buffer, HostArray] = {}

    def region(self, region: ir.Region, inputs: Sequence[View]) -> list[View]:
        """Append the region's steps to the block, and give its outputs."""
        return self._steps(region, region.steps, dict(zip(region.parameters, inputs, strict=True)))

    def deliver(self, values: Sequence[View], destinations: Sequence[Buffer]) -> None:
        """End the block. Each value becomes a whole buffer of its own, unless it is in place."""
        own = {view.buffer for item in self.block.items for view in item.writes}
        for value, destination in zip(values, destinations, strict=True):
            if not value.is_whole or not (value.buffer in own or value.buffer is destination):
                value = self.copy(value)
            if value.size:
                self.block.results.append(Result(value, destination))

    def _steps(self, region: ir.Region, steps: Sequence[ir.Step], values: _Values) -> list[View]:
        uses = region.use_counts()
        updated = {step.inputs[0] for step in steps if step.op.updates}
        # Donated arrays are written only after the last check, so checks come as early as they can.
        is_quiet = not any(step.op.regions or step.op.effect is Effect.ORDERED for step in steps)
        checks = [s for s in steps if is_quiet and indexing.ranges_of(s)][::-1]
        for step in steps:
            while checks and all(index in values for index, _, _ in indexing.ranges_of(checks[-1])):
                self._check_ranges(checks.pop(), values)
            self._check_ranges(step, values)
            inputs, self.step = [values[x] for x in step.inputs], step
            if step.op is _CONSTANT:
                results: Any = self._constant(step.params["value"], step.outputs[0])
            elif function := self._host_function(step):
                results = [views.new(y.shape, y.dtype) for y in step.outputs]
                self.add(HostCall(list(map(self.in_memory, inputs)), results, function))
            elif step.op.regions:
                results = (self._loop if step.op.loops else self._branch)(step, inputs)
            elif step.op is _UPDATE_SLICE:
                made = step.inputs[1].producer
                is_only_use = uses[step.inputs[1]] == 1 and bool(made and _is_computed(made))
                results = ops.update_slice(self, step, *inputs, is_only_use=is_only_use)
            else:
                results = ops.RULES.get(step.op.name, ops.elementwise)(self, step, *inputs)
                # A view of a few elements would keep a large array from being updated in place.
                if (
                    step.op is _SLICE
                    and step.inputs[0] in updated
                    and 8 * results.size <= inputs[0].size
                ):
                    results = self.copy(results)
            values.update(
                zip(step.outputs, [results] if type(results) is View else results, strict=True)
            )
        return [values[y] for y in region.outputs if y in values]

    def _check_ranges(self, step: ir.Step, values: _Values) -> None:
        self.step = step
        for index, size, from_end in indexing.ranges_of(step):
            indexing.check_range(self, values[index], size, from_end)

    def _constant(self, array: HostArray, value: ir.Value) -> View:
        if array.size == 1:
            return views.filled(array.reshape(()), value.dtype, value.shape)
        buffer = Buffer(value.dtype, array.size, is_external=True)
        self.constants[buffer] = np.ascontiguousarray(array, value.dtype.numpy)
        return views.dense(buffer, value.shape)

    @contextmanager
    def _nested(self) -> Iterator[Block]:
        outer, step, self.block = self.block, self.step, Block()
        yield self.block
        self.block, self.step = outer, step

    def _block(
        self,
        region: ir.Region,
        inputs: Sequence[View],
        destinations: Sequence[Buffer],
        varying: int | None = None,
    ) -> Block:
        """In a loop, pure steps that need none of the first `varying` inputs run once, outside."""
        steps, step, values = (
            region.steps,
            self.step,
            dict(zip(region.parameters, inputs, strict=True)),
        )
        if varying is not None:
            fixed = set(region.parameters[varying:])
            outside = []
            for each in steps:
                if fixed.issuperset(each.inputs) and each.signature.is_pure and not each.op.regions:
                    fixed.update(each.outputs)
                    outside.append(each)
            self._steps(region, outside, values)
            moved = set(outside)
            steps, self.step = [each for each in steps if each not in moved], step
        with self._nested() as block:
            block.function = region.function
            if region.error is None:
                self.deliver(self._steps(region, steps, values), destinations)
            else:
                self.add(HostCall([], [], _raising(region.error)))
        return block

    def _branch(self, step: ir.Step, inputs: Sequence[View]) -> list[View]:
        results = [views.new(y.shape, y.dtype) for y in step.outputs]
        blocks = [
            self._block(region, inputs[1:], [y.buffer for y in results])
            for region in (step.regions["if_true"], step.regions["if_false"])
        ]
        self.add(
            Branch([inputs[0], *(v for b in blocks for v in b.outer_reads())], results, blocks)
        )
        return results

    def _loop(self, step: ir.Step, inputs: Sequence[View]) -> list[View]:
        params, regions = step.params, step.regions
        count = params.get("carries", len(step.outputs))
        end = count + params.get("sequences", 0)
        carries = [self.writable(x, in_order=True) for x in inputs[:count]]
        sequences = list(map(self.in_memory, inputs[count:end]))
        stacks = [views.new(y.shape, y.dtype) for y in step.outputs[count:]]
        rows = [_row(array) for array in (*sequences, *stacks)]
        arguments = [*carries, *rows[: len(sequences)], *inputs[end:]]
        destinations = [x.buffer for x in (*carries, *rows[len(sequences) :])]
        test = (
            views.new((), regions["condition"].function.output_specs[0].dtype)
            if step.op.branches
            else None
        )
        wanted = [("condition", [test.buffer])] if test else []
        blocks = [
            self._block(regions[name], arguments, buffers, end)
            for name, buffers in [*wanted, ("body", destinations)]
        ]
        inner = {row.buffer for row in rows}
        reads = [v for block in blocks for v in block.outer_reads() if v.buffer not in inner]
        loop = Loop(
            [*carries, *sequences, *reads],
            [*carries, *stacks, *([test] if test else [])],
            blocks,
            carries=[x.buffer for x in carries],
            test=test,
            length=params.get("length", 0),
            reverse=params.get("reverse", False),
            rows=[
                (row.buffer, array) for row, array in zip(rows, (*sequences, *stacks), strict=True)
            ],
        )
        self.add(loop)
        return [*carries, *stacks]


def _is_computed(step: ir.Step) -> bool:
    """Whether its result is a buffer that no other value views."""
    return step.op.elementwise and not step.op.may_alias and step.op.name not in ops.RULES


def _row(array: View) -> View:
    """One row, in a buffer that starts wherever the row's first element is."""
    shape = array.shape[1:]
    return View(
        Buffer(array.dtype, math.prod(shape), is_external=True),
        shape,
        array.strides[1:],
        0,
        array.dtype,
    )


def _raising(error: Exception) -> Callable[[], NoReturn]:
    def fail() -> NoReturn:
        raise copy.copy(error)

    return fail
