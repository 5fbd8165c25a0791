"""Writing a nest of loops as a kernel.

The outermost loops are numbered through as tasks. What is left over at the end of the vector axis
is one narrower or masked vector, so no lane is ever out of bounds.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from abstract_native._codegen import elements, lanes as memory
from abstract_native._codegen.accumulators import Accumulator, rounding_error
from abstract_native._codegen.builder import Reg
from abstract_native._codegen.kernel import Kernel, KernelFunction
from abstract_native._codegen.lanes import MOST_SPREAD, Lanes
from abstract_native._codegen.loop_nests import LoopNest, Node, Output, varies, vectorised
from abstract_native._codegen.machine import Machine
from abstract_native._plan.items import Axis

_ENOUGH_TASKS = 16
# In the body of a loop, a kernel on fewer elements than this is compiled for its exact sizes.
_FEWEST_GENERAL = 1024
_Places = Sequence[Reg]
"""For each access, where it is now: a pointer, or for an iota a number."""


@functools.lru_cache(4096)
def loop_kernel(nest: LoopNest, machine: Machine, is_in_loop: bool) -> Kernel:
    nest, cycles = vectorised(nest, machine)
    is_general = not is_in_loop or math.prod(nest.sizes) >= _FEWEST_GENERAL
    return _Writer(nest, is_general).kernel(cycles)


class _Writer:
    def __init__(self, nest: LoopNest, is_general: bool) -> None:
        self._nest = nest
        self._fn = KernelFunction("loop", len(nest.accesses), is_general)
        self._kept = len(nest.sizes) - nest.reduced
        self._turns = list(nest.sizes)
        self._turns[nest.vector_axis] = math.ceil(nest.sizes[nest.vector_axis] / nest.lanes)
        self._accumulators: dict[int, Accumulator] = {}
        self._mask: Reg | None = None
        # Equal steps of different axes stay two arguments, so that the code serves other shapes.
        self._step = functools.cache(lambda axis, step: self._fn.number(step))

    def kernel(self, cycles: int) -> Kernel:
        nest, fn, shared = self._nest, self._fn, 0
        places = [fn.array(i, "i64" if a.is_iota else "ptr") for i, a in enumerate(nest.accesses)]
        most = 0 if any(output.axes for output in nest.outputs) else self._kept
        while shared < most and math.prod(self._turns[:shared]) < _ENOUGH_TASKS:
            shared += 1
        if not shared:
            self._inner(places, 0, nest.lanes)
        elif shared == 1:
            self._loop(places, 0, nest.lanes, fn.start_task, fn.stop_task)
        else:
            self._by_rows(places, shared - 1)
        return fn.kernel(math.prod(self._turns[:shared]), cycles)

    def _by_rows(self, places: _Places, last: int) -> None:
        """For tasks that span the loops up to `last`. The tasks of one row run as one loop."""
        fn = self._fn
        length = fn.number(self._turns[last])
        first_row = fn.start_task.binary("udiv", length)
        with fn.loop(first_row, (fn.stop_task - 1).binary("udiv", length) + 1) as row:
            start = (fn.start_task - row * length).intrinsic("smax", 0)
            stop = (fn.stop_task - row * length).intrinsic("smin", length)
            for axis in reversed(range(1, last)):
                size = fn.number(self._turns[axis])
                places = self._advanced(places, axis, row.binary("urem", size))
                row = row.binary("udiv", size)
            self._loop(self._advanced(places, 0, row), last, self._nest.lanes, start, stop)

    def _advanced(self, places: _Places, axis: int, turns: Reg) -> _Places:
        nest, moved, distances = self._nest, [], dict[int, Reg]()
        is_vector = axis == nest.vector_axis
        for place, access in zip(places, nest.accesses, strict=True):
            unit = 1 if access.is_iota else access.stored.numpy.itemsize
            step = access.strides[axis] * unit * (nest.lanes if is_vector else 1)
            if step and turns.number != 0:
                if step not in distances:
                    is_fixed = abs(access.strides[axis]) <= (MOST_SPREAD if is_vector else 1)
                    distances[step] = turns * (step if is_fixed else self._step(axis, step))
                place = place + distances[step] if access.is_iota else place.at(distances[step])
            moved.append(place)
        return moved

    def _loop(
        self,
        places: _Places,
        axis: int,
        width: int,
        start: Reg | None = None,
        stop: Reg | None = None,
    ) -> None:
        """The loop along `axis`, or if they are given, its turns from `start` to `stop`."""
        nest, fn = self._nest, self._fn
        if axis == len(nest.sizes):
            self._body(places, width)
            return
        is_vector = axis == nest.vector_axis
        count, rest = divmod(nest.sizes[axis], nest.lanes if is_vector else 1)
        whole = fn.index(1) if count == 1 and not rest else fn.number(count)
        width = nest.lanes if is_vector else width
        end = stop.intrinsic("smin", whole) if stop and rest else stop or whole
        with fn.loop(start or 0, end) as i:
            self._inner(self._advanced(places, axis, i), axis + 1, width)
        if rest:
            with fn.when(stop > whole if stop else fn.literal(1, "i1")):
                if fn.is_general and self._can_mask():
                    self._mask, rest = fn.first_lanes(fn.number(rest), width), width
                self._inner(self._advanced(places, axis, whole), axis + 1, rest)
                self._mask = None

    def _can_mask(self) -> bool:
        """Whether no gather has both indices and a stride along the vector."""
        nest, axis = self._nest, self._nest.vector_axis
        gathers = (node for node in nest.nodes if node.op == "gather")
        return not any(
            nest.accesses[node.access].strides[axis] and varies(nest, node.operands, axis)
            for node in gathers
        )

    def _offset(self, indices: Sequence[Reg], axes: Sequence[Axis]) -> Reg:
        def spread(n: int) -> Reg:
            number = self._fn.index(n) if n == 1 else self._fn.number(n)
            return number.splat(indices[0].lanes) if indices[0].lanes else number

        return memory.clamped_offset(indices, [(spread(n), spread(stride)) for n, stride in axes])

    def _inner(self, places: _Places, axis: int, width: int) -> None:
        """The loops from `axis` inwards, on vectors of `width` lanes."""
        nest = self._nest
        if axis != self._kept or not nest.reduced:
            self._loop(places, axis, width)
            return
        is_across = nest.vector_axis >= self._kept
        count = math.prod(self._turns[axis:])
        self._accumulators = {
            i: Accumulator(self._fn, o.combine, nest.nodes[o.node].dtype, width, count)
            for i, o in enumerate(nest.outputs)
            if o.combine
        }
        self._loop(places, axis, width)
        for i, accumulator in () if nest.is_running else self._accumulators.items():
            self._store(places, nest.outputs[i].access, accumulator.result(as_one_lane=is_across))

    def _lanes(self, access: int, width: int) -> Lanes:
        strides, stored, _ = self._nest.accesses[access]
        stride = strides[self._nest.vector_axis]
        is_far = self._fn.is_general and abs(stride) > MOST_SPREAD and width > 1
        step = self._step(-1, stride * stored.numpy.itemsize) if is_far else None
        return Lanes(stored, width, stride, step, self._mask)

    def _store(self, places: _Places, access: int, x: Reg) -> None:
        self._lanes(access, x.lanes).store(places[access], x)

    def _body(self, places: _Places, width: int) -> None:
        """Every load comes before every store, so a result may take the place of an input."""
        nest, values = self._nest, list[Reg]()
        for node in nest.nodes:
            values.append(self._value(node, [values[i] for i in node.operands], places, width))
        for i, output in enumerate(nest.outputs):
            node, x = nest.nodes[output.node], values[output.node]
            if output.axes:
                self._scatter(places, output, [values[j].lane(0) for j in output.indices], x)
            elif not output.combine:
                self._store(places, output.access, x)
            elif node.op == "dot" and not self._mask:
                self._accumulators[i].add_product(*(values[j] for j in node.operands))
            else:
                self._accumulators[i].add(x, self._mask)
                if nest.is_running:
                    self._store(places, output.access, self._accumulators[i].result())

    def _scatter(self, places: _Places, output: Output, indices: Sequence[Reg], x: Reg) -> None:
        lanes = self._lanes(output.access, x.lanes)
        size, new = lanes.stored.numpy.itemsize, x
        place = places[output.access].at(self._offset(indices, output.axes) * size)
        if output.combine:
            old = lanes.load(place)
            new = elements.TABLES[lanes.stored][output.combine](old, x)
        if output.errors_at:
            errors = place.at(self._fn.number(output.errors_at * size))
            lanes.store(errors, lanes.load(errors) + rounding_error(old, x, new))
        lanes.store(place, new)

    def _value(self, node: Node, operands: list[Reg], places: _Places, width: int) -> Reg:
        nest, fn = self._nest, self._fn
        if isinstance(node.detail, bytes):
            return elements.literal(fn, node.detail, node.dtype, width)
        if node.access < 0:
            op = "multiply" if node.op == "dot" else node.op
            return elements.apply(op, operands, nest.nodes[node.operands[-1]].dtype, node.dtype)
        place, lanes = places[node.access], self._lanes(node.access, width)
        if nest.accesses[node.access].is_iota:
            return place.splat(width) + fn.indices(lanes.offsets)
        if node.op == "load":
            return lanes.load(place)
        size = node.dtype.numpy.itemsize
        if not varies(nest, node.operands, nest.vector_axis):
            offset = self._offset([index.lane(0) for index in operands], node.detail)
            return lanes.load(place.at(offset * size))
        distances = (self._offset(operands, node.detail) + fn.indices(lanes.offsets)) * size
        return memory.gather([place.at(distances.lane(i)) for i in range(width)], node.dtype)
