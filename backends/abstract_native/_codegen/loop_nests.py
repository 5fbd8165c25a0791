"""Describing a group of statements as a nest of loops: their order, and the one that is a vector.

The description has no buffers in it, so equal layers of a model have equal ones.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from abstract_api.backend import DType
from abstract_native._codegen.elements import cost
from abstract_native._codegen.lanes import MOST_SPREAD
from abstract_native._codegen.machine import Machine
from abstract_native._plan.items import Axis, Group
from abstract_native._plan.views import Shape, View


class Access(NamedTuple):
    """An array that the loops step through. Its pointer is an argument, or its first position."""

    strides: Shape
    stored: DType
    is_iota: bool


class Node(NamedTuple):
    """A value in the body of the loops. `operands` number earlier nodes."""

    op: str
    """An elementwise op, or "literal", "load" or "gather"."""
    dtype: DType
    operands: tuple[int, ...] = ()
    access: int = -1
    detail: bytes | tuple[Axis, ...] = ()


class Output(NamedTuple):
    node: int
    access: int
    combine: str | None
    indices: tuple[int, ...]
    """For a scatter, the nodes that index `axes`."""
    axes: tuple[Axis, ...]
    errors_at: int


class LoopNest(NamedTuple):
    sizes: Shape
    """The outer loops, then those that are `reduced`. Each of the two has the vector axis last."""
    reduced: int
    """How many of the loops, the last ones, are reductions."""
    is_running: bool
    accesses: tuple[Access, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Output, ...]
    vector_axis: int = 0
    lanes: int = 1


def describe(group: Group) -> tuple[LoopNest, list[View]]:
    """The loops of `group` in the order given, and the view of each access."""
    views: dict[View, int] = {}
    nodes: dict[Node, int] = {}
    made: dict[object, int] = {}
    written, outputs, flags = {view.buffer for view in group.writes}, [], (0,) * len(group.shape)

    def node(new: Node) -> int:
        return nodes.setdefault(new, len(nodes))

    def access(view: View) -> int:
        refined = view.reshaped(group.shape)
        assert refined is not None
        return views.setdefault(refined._replace(dtype=view.buffer.dtype), len(views))

    def widened(number: int, view: View) -> int:
        if view.dtype is view.buffer.dtype:
            return number
        return node(Node("astype", view.dtype, (number,)))

    def read(view: View) -> int:
        buffer = view.buffer
        if buffer in made:
            return widened(made[buffer], view)
        if buffer.literal is not None:
            return widened(node(Node("literal", buffer.dtype, detail=buffer.literal)), view)
        return widened(node(Node("load", buffer.dtype, access=access(view))), view)

    for s in group.statements:
        first, (write,) = s.reads[0], s.writes
        indices = tuple(map(read, s.reads[1:])) if s.gathered or s.scattered else ()
        if s.gathered:
            gather = Node("gather", first.buffer.dtype, indices, access(first), s.gathered)
            value = widened(node(gather), first)
        elif s.op == "copy":
            value = read(first)
        else:
            value = node(Node(s.op, write.dtype, tuple(map(read, s.reads))))
        made[write.buffer] = value
        if write.buffer in written:
            where = indices * bool(s.scattered), s.scattered, s.errors_at
            outputs.append(Output(value, access(write), s.combine, *where))
            if s.reduced:
                marked = write._replace(strides=_marks(s.shape, s.reduced)).reshaped(group.shape)
                assert marked is not None
                flags = tuple(map(bool, marked.strides))

    loops = _merged(group.shape, flags, [view.strides for view in views])
    accesses = tuple(
        Access(tuple(strides[i] for _, _, strides in loops), view.buffer.dtype, view.buffer.is_iota)
        for i, view in enumerate(views)
    )
    sizes, reduced = tuple(size for size, _, _ in loops), sum(flag for _, flag, _ in loops)
    is_running = bool(reduced) and group.statements[0].is_running
    return LoopNest(sizes, reduced, is_running, accesses, tuple(nodes), tuple(outputs)), list(views)


def exchange(size: int, dtype: DType) -> LoopNest:
    """The loop that swaps the contents of two buffers."""
    nodes = tuple(Node("load", dtype, access=i) for i in range(2))
    outputs = tuple(Output(i, 1 - i, None, (), (), 0) for i in range(2))
    return LoopNest((size,), 0, False, (Access((1,), dtype, False),) * 2, nodes, outputs)


def _marks(shape: Shape, reduced: tuple[bool, ...]) -> Shape:
    """Strides that are 0 exactly for the axes that are kept."""
    return tuple(math.prod(shape[i + 1 :]) * flag for i, flag in enumerate(reduced))


def _merged(shape: Shape, flags: Shape, strides: list[Shape]) -> list[tuple[int, int, Shape]]:
    """The size, flag and strides of the fewest loops, with the reduced ones last."""
    loops: list[tuple[int, int, Shape]] = []
    for axis in sorted(range(len(shape)), key=flags.__getitem__):
        size, steps = shape[axis], tuple(each[axis] for each in strides)
        if loops and loops[-1][1:] == (flags[axis], tuple(step * size for step in steps)):
            size *= loops.pop()[0]
        loops.append((size, flags[axis], steps))
    return loops


def vectorised(nest: LoopNest, machine: Machine) -> tuple[LoopNest, int]:
    """`nest` with the cheapest vector axis, and roughly the cycles that it takes."""
    work = sum(cost(node.op) for node in nest.nodes if node.op not in ("literal", "load"))
    widths = [node.dtype.numpy.itemsize for node in nest.nodes if node.dtype.numpy.kind == "f"]
    width = max(widths or [min(node.dtype.numpy.itemsize for node in nest.nodes)])
    lanes, kept = machine.vector_bytes // max(width, 2), len(nest.sizes) - nest.reduced

    def cycles(axis: int | None) -> float:
        """The cycles for each element, with this vector axis or with none."""
        if axis is None:
            return 1 + work + len(nest.accesses)
        if nest.is_running and axis >= kept:
            return math.inf
        for o in nest.outputs:  # Two lanes of a scatter must not reach the same element.
            if o.axes and (
                varies(nest, o.indices, axis) or not nest.accesses[o.access].strides[axis]
            ):
                return math.inf
        size, stores = nest.sizes[axis], {output.access for output in nest.outputs}
        used = min(size, lanes)
        gathers = sum(varies(nest, n.operands, axis) for n in nest.nodes if n.op == "gather")
        total = 1.0 + work + 2 * used * gathers
        for i, access in enumerate(nest.accesses):
            stride = abs(access.strides[axis])
            is_near = stride <= 1 or (stride <= MOST_SPREAD and i not in stores)
            total += 1 if access.is_iota else max(stride, 0.5) if is_near else used * 1.5
        # Joining the lanes of a result costs about as much as a few more vectors.
        joining = 12 * len(nest.outputs) / math.prod(nest.sizes[kept:]) if axis >= kept else 0
        return total * math.ceil(size / lanes) / size + joining

    axis = min([*reversed(range(len(nest.sizes))), None], key=cycles)
    estimate = math.ceil(cycles(axis) * math.prod(nest.sizes))
    order: list[int | None] = [i for i in range(len(nest.sizes)) if i != axis]
    position = len(order) if axis is not None and axis >= kept else kept - (axis is not None)
    order.insert(position, axis)
    size = 1 if axis is None else nest.sizes[axis]
    # With two registers to a vector, a short body waits less for each result.
    if nest.reduced and work < 16 and (size >= 8 * lanes or size % (2 * lanes) == 0):
        lanes *= 2

    def reordered(entries: Shape, missing: int) -> Shape:
        return tuple(missing if i is None else entries[i] for i in order)

    accesses = tuple(a._replace(strides=reordered(a.strides, 0)) for a in nest.accesses)
    sizes = reordered(nest.sizes, 1)
    nest = nest._replace(sizes=sizes, accesses=accesses)
    return nest._replace(vector_axis=position, lanes=min(lanes, size)), estimate


def varies(nest: LoopNest, indices: tuple[int, ...], axis: int) -> bool:
    """Whether any of these nodes may differ along `axis`."""
    nodes = [nest.nodes[i] for i in indices]
    return any(
        node.op != "literal" and (node.op != "load" or nest.accesses[node.access].strides[axis])
        for node in nodes
    )
