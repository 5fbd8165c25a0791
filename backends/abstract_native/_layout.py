"""A region as machine code, for inputs with certain strides, and the Python that calls it."""

from __future__ import annotations

import ctypes
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from abstract_api.backend import HostArray, TensorSpec, ir
from abstract_native._codegen.machine import Machine
from abstract_native._codegen.program import POLL, Code, write_program
from abstract_native._plan import views
from abstract_native._plan.fusion import fuse
from abstract_native._plan.items import HostCall
from abstract_native._plan.memory import plan_memory
from abstract_native._plan.translation import Translator
from abstract_native._plan.views import Buffer, Shape, View
from abstract_native._target import NativeTarget


class Layout:
    """The code for a region, and where each of its arrays comes from.

    The table of arrays has the inputs, then the `new` arrays, then the `constants`. `results` has
    the position of each output in that table.
    """

    def __init__(
        self,
        region: ir.Region,
        target: NativeTarget,
        strides: Sequence[Shape],
        donated: Mapping[int, int],
        machine: Machine,
        is_timed: bool = False,
    ) -> None:
        inputs = [
            View(_external(x.spec), x.shape, steps, 0, x.dtype)
            for x, steps in zip(region.parameters, strides, strict=True)
        ]
        translator = Translator(target.host_function)
        outputs = translator.region(region, inputs, checks_first=bool(donated))
        holders = {j: inputs[i].buffer for i, j in donated.items() if inputs[i].is_whole}
        fresh = {j: _external(y.spec) for j, y in enumerate(region.outputs)}
        wanted = [holders.get(j, buffer) for j, buffer in fresh.items()]
        passed_on = {j for j, y in enumerate(region.outputs) if y.producer is None}
        computed = [j for j, y in enumerate(outputs) if j not in passed_on and y.size]
        translator.deliver([outputs[j] for j in computed], [wanted[j] for j in computed])
        self.target, self.block = target, (block := translator.block)
        fuse(block)
        owned = {buffer: fresh[j] for j, buffer in holders.items() if j not in passed_on}
        plan_memory(block, owned, owned)

        ends = {j: outputs[j].buffer if j in passed_on else buffer for j, buffer in fresh.items()}
        ends.update(zip(computed, (result.destination for result in block.results), strict=True))
        new = [j for j, buffer in fresh.items() if ends[j] is buffer]
        arguments = [*(x.buffer for x in inputs), *(fresh[j] for j in new), *translator.constants]
        numbers = {buffer: i for i, buffer in enumerate(arguments)}
        self.new = [region.outputs[j].spec for j in new]
        self.constants = list(translator.constants.values())
        self.results = [numbers[ends[j]] for j in fresh]
        self.code: Code = write_program(block, arguments, machine, is_timed)


def _external(spec: TensorSpec) -> Buffer:
    return Buffer(spec.dtype, math.prod(spec.shape), is_external=True)


def c_strides(spec: TensorSpec) -> Shape:
    return views.dense(_external(spec), spec.shape).strides


def host_callback(
    calls: Sequence[HostCall], mark: Callable[[int], None] | None = None
) -> Callable[[int, int], None]:
    """The callback for machine code. It takes an index of `calls` and the address of pointers."""
    openers = [list(map(_opener, (*item.reads, *item.writes))) for item in calls]
    tables = [ctypes.c_size_t * len(each) for each in openers]

    def call(number: int, address: int) -> None:
        if number <= POLL:
            if mark and number < POLL:
                mark(POLL - 1 - number)
            return
        item, count = calls[number], len(calls[number].reads)
        arrays = list(map(operator.call, openers[number], tables[number].from_address(address)))
        for target, result in zip(arrays[count:], item.function(*arrays[:count]), strict=True):
            target[...] = result

    return call


def _opener(view: View) -> Callable[[int], HostArray]:
    """A function that gives `view` as a NumPy array, from the address of its first element."""
    shape, dtype = view.shape, view.dtype.numpy
    if not view.size:
        return lambda address: np.empty(shape, dtype)
    strides = [stride * dtype.itemsize for stride in view.strides]
    reach = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    before = -sum(n for n in reach if n < 0)
    memory: Any = (ctypes.c_char * (sum(map(abs, reach)) + dtype.itemsize)).from_address
    return lambda address: np.ndarray(shape, dtype, memory(address - before), before, strides)
