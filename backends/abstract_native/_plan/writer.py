"""Appending statements to a block: the array operations that every op is planned with."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from abstract_api.backend import DType, ir
from abstract_native._plan import views
from abstract_native._plan.items import Block, Item, Move, Statement
from abstract_native._plan.views import FEW, Shape, View

# A large reduction over the outermost axis goes by pieces of about this many elements. Each stays
# in the cache, and threads can share them.
_PIECE = 1 << 14
_FEWEST_ROWS = 32


class Writer:
    """Writes to `block`, on behalf of the IR's `step`."""

    def __init__(self) -> None:
        self.block = Block()
        self.step: ir.Step | None = None

    def add(self, item: Item) -> None:
        item.steps = [self.step] if self.step else []
        self.block.items.append(item)

    def statement(
        self, op: str, reads: Sequence[View], write: View, like: View | None = None, **options: Any
    ) -> None:
        """Add a statement that visits its positions in the order of `like` in memory."""
        if 0 in write.shape:
            return
        axes = like.axes_by_stride() if like and like.size > FEW else range(len(write.shape))
        axes = [i for i in axes if write.shape[i] != 1]
        if reduced := options.get("reduced"):
            flags = tuple(i in reduced for i in axes)
            options["reduced"] = flags if any(flags) else ()
            options["combine"] = options["combine"] if any(flags) else None
            op = "multiply" if op == "dot" and not any(flags) else op
        operands = [view.broadcast(write.shape).permuted(axes) for view in reads]
        self.add(Statement(operands, [write.permuted(axes)], op, **options))

    def elementwise(self, op: str, *inputs: View, dtype: DType | None = None) -> View:
        """The result is laid out as its inputs are, and is of the last one's dtype by default."""
        shapes = {view.shape for view in inputs}
        shape = shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)
        result = views.new(shape, dtype or inputs[-1].dtype, _layout(shape, inputs))
        self.statement(op, inputs, result, result)
        return result

    def cast(self, x: View, dtype: DType) -> View:
        """A cast to a wider dtype is left to whoever reads it, so a product widens in registers."""
        if x.dtype is x.buffer.dtype and dtype.numpy.itemsize > x.dtype.numpy.itemsize:
            return x._replace(dtype=dtype)
        return self.elementwise("astype", x, dtype=dtype)

    def assign(self, target: View, value: View, *, is_part: bool = False) -> None:
        value = value.broadcast(target.shape)
        like = value if _fills_its_shape(value) else target
        self.statement("copy", [value], target, like, is_part=is_part)

    def copy(self, x: View, order: Sequence[int] | None = None) -> View:
        """A copy, in C order by default."""
        result = views.new(x.shape, x.dtype, order)
        self.assign(result, x)
        return result

    def in_memory(self, x: View) -> View:
        """`x` as something that a pointer and strides describe."""
        return x if x.buffer.has_memory and x.dtype is x.buffer.dtype else self.copy(x)

    def reshape(self, x: View, shape: Shape) -> View:
        return x.reshaped(shape) or views.dense(self.copy(x).buffer, shape)

    def writable(self, x: View, order: Sequence[int] | None = None) -> View:
        """A copy to write to, which takes over the memory of `x` if that is not needed again."""
        if order is None:
            order = x.axes_by_stride() if _fills_its_shape(x) else range(len(x.shape))
        if x.size <= FEW or not x.permuted(order).is_whole:
            return self.copy(x, order)
        result = views.new(x.shape, x.dtype, order)
        source, target = (views.dense(view.buffer, (x.size,)) for view in (x, result))
        self.add(Move([source], [target], Statement([source], [target], "copy")))
        return result

    def reduce(self, combine: str, axes: Sequence[int], *inputs: View, op: str = "copy") -> View:
        """`op` of the inputs, combined along `axes`, which stay with a size of 1."""
        shape = np.broadcast_shapes(*(view.shape for view in inputs))
        inputs = tuple(view.broadcast(shape) for view in inputs)
        largest = max(inputs, key=lambda view: math.prod(_own_sizes(view)))
        kept = tuple(1 if i in axes else n for i, n in enumerate(shape))
        order = [i for i in largest.axes_by_stride() if shape[i] != 1]
        if order and order[0] in axes and (pieces := _pieces(shape, order[0])) > 1:
            at = order[0]
            split = (*shape[:at], pieces, shape[at] // pieces, *shape[at + 1 :])
            parts = [self.reshape(view, split) for view in inputs]
            within_pieces = [i + (i >= at) for i in axes]
            partial = self._reduce(combine, within_pieces, parts, op, inputs.index(largest))
            return self.reshape(self._reduce(combine, [at], [partial], "copy", 0), kept)
        return self._reduce(combine, axes, inputs, op, inputs.index(largest))

    def _reduce(
        self, combine: str, axes: Sequence[int], inputs: Sequence[View], op: str, largest: int
    ) -> View:
        like = inputs[largest]
        kept = tuple(1 if i in axes else n for i, n in enumerate(like.shape))
        result = views.new(kept, like.dtype, _layout(kept, [like]) if op == "copy" else None)
        self.statement(
            op, inputs, result.broadcast(like.shape), like, combine=combine, reduced=axes or [-1]
        )
        return result


def _own_sizes(view: View) -> list[int]:
    """The sizes of the axes that are not broadcast."""
    return [n for n, stride in zip(view.shape, view.strides, strict=True) if stride]


def _fills_its_shape(view: View) -> bool:
    return math.prod(_own_sizes(view)) == view.size


def _layout(shape: Shape, inputs: Sequence[View]) -> Sequence[int] | None:
    """The order in memory of a result's axes. None is C order."""
    size = math.prod(shape)
    if size <= FEW or len(shape) < 2:
        return None
    for view in inputs:
        if view.size >= size and _fills_its_shape(view):
            return view.broadcast(shape).axes_by_stride()
    return views.best_order(shape)


def _pieces(shape: Shape, axis: int) -> int:
    """Into how many equal pieces to cut an axis that is reduced."""
    most = min(math.prod(shape) // _PIECE, shape[axis] // _FEWEST_ROWS, 256)
    return next((n for n in range(most, 3, -1) if shape[axis] % n == 0), 1)
