"""Translating a region of the IR into a block of items, control flow included."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np

from abstract_api.backend import OPS, HostArray, dtypes as dt, ir
from abstract_native._plan import checks, convolution, indexing, linalg, ops, sorting, views  # noqa: F401 - they add rules
from abstract_native._plan.items import Block, Branch, HostCall, Loop, Result
from abstract_native._plan.views import FEW, Buffer, View
from abstract_native._plan.writer import Writer

_CONSTANT, _UPDATE_SLICE, _SLICE = OPS["constant"], OPS["update_slice"], OPS["slice"]
_COPY = OPS["copy"]
_Values = dict[ir.Value, View]


class Translator(Writer):
    """Plans regions. `host_function(step)` gives the backend's kernel, or None if it is native."""

    def __init__(self, host_function: Callable[[ir.Step], Callable[..., Any] | None]) -> None:
        super().__init__()
        self._host_function = host_function
        self.constants: dict[Buffer, HostArray] = {}

    def region(self, region: ir.Region, inputs: Sequence[View], checks_first: bool) -> list[View]:
        """Append the region's steps to the block, and give its outputs."""
        values = dict(zip(region.parameters, inputs, strict=True))
        early = checks.early_checks(region.steps) if checks_first else []
        first, rest = checks.indices_first(region.steps, early)
        self._steps(region, first, values)
        for step in early:
            self._check_ranges(step, values)
        return self._steps(region, rest, values)

    def deliver(
        self,
        values: Sequence[View],
        destinations: Sequence[Buffer],
        carries: Collection[Buffer] = (),
    ) -> None:
        """End the block. Each value becomes a whole buffer of its own, unless it is in place.

        The large `carries` of a loop can change places.
        """
        pairs = list(zip(values, destinations, strict=True))
        free = {view.buffer for item in self.block.items for view in item.writes}
        free.update(buffer for buffer in carries if not buffer.in_register)
        free.difference_update(to for value, to in pairs if value.is_whole and value.buffer is to)
        for value, destination in pairs:
            if not value.is_whole or not (value.buffer in free or value.buffer is destination):
                value = self.copy(value)
            free.discard(value.buffer)
            if value.size:
                self.block.results.append(Result(value, destination))

    def _steps(self, region: ir.Region, steps: Sequence[ir.Step], values: _Values) -> list[View]:
        uses = region.use_counts()
        updated = {step.inputs[0] for step in region.steps if step.op.updates}
        for step in steps:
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
                is_in_the_way = step.op is _SLICE and step.inputs[0] in updated
                if is_in_the_way and 8 * results.size <= inputs[0].size:
                    results = self.copy(results)
            results = [results] if type(results) is View else results
            values.update(zip(step.outputs, results, strict=True))
        return [values[y] for y in region.outputs if y in values]

    def _check_ranges(self, step: ir.Step, values: _Values) -> None:
        self.step = step
        for index, size, from_end in checks.ranges_of(step):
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
        destinations: Sequence[View],
        varying: int | None = None,
        carries: Sequence[Buffer] = (),
    ) -> Block:
        """`region` as a block of its own, which leaves its results in `destinations`.

        In a loop, the pure steps that need none of the first `varying` inputs are moved before it.
        """
        steps, step = region.steps, self.step
        values = dict(zip(region.parameters, inputs, strict=True))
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
                pairs = zip(self._steps(region, steps, values), destinations, strict=True)
                results = [y.permuted(to.axes_by_stride()) for y, to in pairs]
                self.deliver(results, [to.buffer for to in destinations], carries)
            else:
                self.add(HostCall([], [], _raising(region.error)))
        return block

    def _branch(self, step: ir.Step, inputs: Sequence[View]) -> list[View]:
        predicate, *operands = inputs
        regions = step.regions["if_true"], step.regions["if_false"]
        results, carries = [views.new(y.shape, y.dtype) for y in step.outputs], []
        for region in regions:
            for j, origin in enumerate(map(_origin, region.outputs)):
                if origin in region.parameters and results[j].buffer not in carries:
                    old = operands[region.parameters.index(origin)]
                    if old.size > FEW and old.buffer.has_memory and old.buffer not in carries:
                        results[j] = self.writable(old)
                        operands = [results[j] if x == old else x for x in operands]
                        carries.append(results[j].buffer)
        blocks = [self._block(region, operands, results) for region in regions]
        kept = [y for y in results if y.buffer in carries]
        reads = [predicate, *kept, *(view for block in blocks for view in block.outer_reads())]
        self.add(Branch(reads, results, blocks, carries=carries))
        return results

    def _loop(self, step: ir.Step, inputs: Sequence[View]) -> list[View]:
        params, regions = step.params, step.regions
        count = params.get("carries", len(step.outputs))
        end = count + params.get("sequences", 0)
        carries = [self.writable(x, views.best_order(x.shape)) for x in inputs[:count]]
        sequences = list(map(self.in_memory, inputs[count:end]))
        stacks = [views.new(y.shape, y.dtype) for y in step.outputs[count:]]
        arrays, buffers = [*sequences, *stacks], [x.buffer for x in carries]
        rows = list(map(_row, arrays))
        arguments = [*carries, *rows[: len(sequences)], *inputs[end:]]
        tests = [views.new((), dt.bool)] if step.op.branches else []
        blocks = [self._block(regions["condition"], arguments, tests, end)] if tests else []
        results = [*carries, *rows[len(sequences) :]]
        blocks.append(self._block(regions["body"], arguments, results, end, buffers))
        inner = {row.buffer for row in rows}
        reads = [v for block in blocks for v in block.outer_reads() if v.buffer not in inner]
        loop = Loop(
            [*carries, *sequences, *reads],
            [*carries, *stacks, *tests],
            blocks,
            carries=buffers,
            test=tests[0] if tests else None,
            length=params.get("length", 0),
            reverse=params.get("reverse", False),
            rows=[(row.buffer, array) for row, array in zip(rows, arrays, strict=True)],
        )
        self.add(loop)
        return [*carries, *stacks]


def _origin(value: ir.Value) -> ir.Value:
    """The value of which this is a copy, perhaps updated."""
    while (step := value.producer) and (step.op.updates or step.op is _COPY):
        if step.op.multiple:
            break
        value = step.inputs[0]
    return value


def _is_computed(step: ir.Step) -> bool:
    """Whether its result is a buffer that no other value views."""
    return step.op.elementwise and not step.op.may_alias and step.op.name not in ops.RULES


def _row(array: View) -> View:
    """One row, in a buffer that starts wherever the row's first element is."""
    shape = array.shape[1:]
    buffer = Buffer(array.dtype, math.prod(shape), is_external=True)
    return View(buffer, shape, array.strides[1:], 0, array.dtype)


def _raising(error: Exception) -> Callable[[], NoReturn]:
    def fail() -> NoReturn:
        raise copy.copy(error)

    return fail
