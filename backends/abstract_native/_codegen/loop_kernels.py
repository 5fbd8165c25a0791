"""Writing a nest of loops as a kernel.

The outermost loops are numbered through as tasks. What is left over at the end of the vector axis
is one narrower vector, so no lane is ever out of bounds.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from abstract_api.backend import dtypes as dt
from abstract_native._codegen import elements, lanes as memory
from abstract_native._codegen.accumulators import Accumulator
from abstract_native._codegen.builder import Function, Reg
from abstract_native._codegen.loop_nests import LoopNest, Node, varies, vectorised
from abstract_native._codegen.machine import Kernel, Machine
from abstract_native._plan.items import Axis

_ENOUGH_TASKS = 16
_Places = Sequence[Reg]
"""For each access, where it is now: a pointer, or for an iota a number."""


@functools.lru_cache(4096)
def loop_kernel(nest: LoopNest, machine: Machine) -> Kernel:
    nest, cycles = vectorised(nest, machine)
    return _Writer(nest).kernel(cycles)


def clamped_offset(indices: Sequence[Reg], axes: Sequence[Axis]) -> Reg:
    """How many elements further these indices lead. Any index gives a place within its axis."""
    total = None
    for index, (size, stride) in zip(indices, axes, strict=True):
        term = (index < 0).select(index + size, index).intrinsic("umin", size - 1) * stride
        total = term if total is None else total + term
    assert total is not None
    return total


class _Writer:
    def __init__(self, nest: LoopNest) -> None:
        self._nest = nest
        self._fn = Function("loop", "ptr", "i64", "i64")
        self._kept = len(nest.sizes) - nest.reduced
        self._turns = list(nest.sizes)
        self._turns[nest.vector_axis] = math.ceil(nest.sizes[nest.vector_axis] / nest.lanes)
        self._accumulators: dict[int, Accumulator] = {}

    def kernel(self, cycles: int) -> Kernel:
        nest, fn = self._nest, self._fn
        arguments, start, stop = fn.arguments
        places: _Places = [
            arguments.at(8 * i).load("i64" if a.is_iota else "ptr")
            for i, a in enumerate(nest.accesses)
        ]
        shared, numbers = 0, list[int]()
        is_ordered = any(output.axes for output in nest.outputs)
        while (
            shared < self._kept
            and not is_ordered
            and math.prod(self._turns[:shared]) < _ENOUGH_TASKS
        ):
            shared += 1
        whole, rest = divmod(nest.sizes[nest.vector_axis], nest.lanes)
        if shared == 1 and nest.vector_axis == 0:
            numbers.append(whole)
            self._vector_loop(
                places, start, stop, arguments.at(8 * len(places)).load("i64"), 1, self._inner
            )
        else:
            with fn.loop(start, stop) as task:
                for axis in reversed(range(shared)):
                    i = task.binary("urem", self._turns[axis]) if axis else task
                    task = task.binary("udiv", self._turns[axis]) if axis else task
                    places = self._advanced(places, axis, i)
                    if axis == nest.vector_axis:
                        vector = i
                if nest.vector_axis < shared and rest:
                    with fn.when(vector < whole):
                        self._inner(places, shared, nest.lanes)
                    with fn.when(vector >= whole):
                        self._inner(places, shared, rest)
                else:
                    self._inner(places, shared, nest.lanes)
        return Kernel(fn.finish(), math.prod(self._turns[:shared]), cycles, tuple(numbers))

    def _advanced(self, places: _Places, axis: int, turns: Reg) -> _Places:
        nest, moved, distances = self._nest, [], dict[int, Reg]()
        for place, access in zip(places, nest.accesses, strict=True):
            step = access.strides[axis] * (nest.lanes if axis == nest.vector_axis else 1)
            step *= 1 if access.is_iota else access.stored.numpy.itemsize
            if step and turns.number != 0:
                if step not in distances:
                    distances[step] = turns * step
                place = place + distances[step] if access.is_iota else place.at(distances[step])
            moved.append(place)
        return moved

    def _vector_loop(
        self,
        places: _Places,
        start: Reg,
        stop: Reg,
        whole: Reg,
        then: int,
        body: Callable[[_Places, int, int], None],
    ) -> None:
        """The vectors from `start` to `stop`, of which only the first `whole` are full."""
        nest, fn = self._nest, self._fn
        rest = nest.sizes[nest.vector_axis] % nest.lanes
        is_static = whole.number is not None
        with fn.loop(start, whole if is_static else stop.intrinsic("smin", whole)) as i:
            body(self._advanced(places, nest.vector_axis, i), then, nest.lanes)
        if rest:
            with fn.when(fn.literal(1, "i1") if is_static else (stop > whole) & (start < stop)):
                body(self._advanced(places, nest.vector_axis, whole), then, rest)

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

    def _loop(self, places: _Places, axis: int, width: int) -> None:
        nest, fn = self._nest, self._fn
        if axis == len(nest.sizes):
            self._body(places, width)
        elif axis == nest.vector_axis:
            whole = fn.index(nest.sizes[axis] // nest.lanes)
            self._vector_loop(places, fn.index(0), whole, whole, axis + 1, self._inner)
        else:
            with fn.loop(0, nest.sizes[axis]) as i:
                self._inner(self._advanced(places, axis, i), axis + 1, width)

    def _offsets(self, access: int, width: int) -> list[int]:
        stride = self._nest.accesses[access].strides[self._nest.vector_axis]
        return [i * stride for i in range(width)]

    def _store(self, places: _Places, access: int, x: Reg) -> None:
        memory.store(
            places[access], self._offsets(access, x.lanes), x, self._nest.accesses[access].stored
        )

    def _body(self, places: _Places, width: int) -> None:
        """Every load comes before every store, so a result may take the place of an input."""
        nest, values = self._nest, list[Reg]()
        for node in nest.nodes:
            values.append(self._value(node, [values[i] for i in node.operands], places, width))
        for i, output in enumerate(nest.outputs):
            node, x = nest.nodes[output.node], values[output.node]
            if output.axes:
                offset = clamped_offset([values[j].lane(0) for j in output.indices], output.axes)
                place = places[output.access].at(offset * node.dtype.numpy.itemsize)
                offsets = self._offsets(output.access, width)
                if output.combine:
                    x = elements.TABLES[node.dtype][output.combine](
                        memory.load(place, offsets, node.dtype), x
                    )
                memory.store(place, offsets, x, node.dtype)
            elif not output.combine:
                self._store(places, output.access, x)
            elif node.op == "dot":
                self._accumulators[i].add_product(*(values[j] for j in node.operands))
            else:
                self._accumulators[i].add(x)
                if nest.is_running:
                    self._store(places, output.access, self._accumulators[i].result())

    def _value(self, node: Node, operands: list[Reg], places: _Places, width: int) -> Reg:
        nest, fn = self._nest, self._fn
        if isinstance(node.detail, bytes):
            return elements.literal(fn, node.detail, node.dtype, width)
        if node.access < 0:
            op = "multiply" if node.op == "dot" else node.op
            return elements.apply(op, operands, nest.nodes[node.operands[-1]].dtype, node.dtype)
        place, offsets = places[node.access], self._offsets(node.access, width)
        if nest.accesses[node.access].is_iota:
            assert node.dtype is dt.int64
            return place.splat(width) + fn.indices(offsets)
        if node.op == "load":
            return memory.load(place, offsets, node.dtype)
        size = node.dtype.numpy.itemsize
        if not varies(nest, node.operands, nest.vector_axis):
            offset = clamped_offset([index.lane(0) for index in operands], node.detail)
            return memory.load(place.at(offset * size), offsets, node.dtype)
        distances = (clamped_offset(operands, node.detail) + fn.indices(offsets)) * size
        pointers = [place.at(distances.lane(i)) for i in range(width)]
        return memory.from_stored(
            memory.gather(pointers, memory.stored_kind(node.dtype)), node.dtype
        )
