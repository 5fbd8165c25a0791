"""Reducing a large array whose elements must be cast first, a block at a time.

Bools are summed as int64, and 16-bit floats as float32. A cast of the whole array would take up to
eight times its memory.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from abstract_api._core import dtypes as dt
from abstract_api._core.dtypes import DType
from abstract_api._core.op_record import OPS, Signature
from abstract_api._core.shapes import Shape
from abstract_api._core.specs import TensorSpec
from abstract_api._dispatch.immediate import ImmediateContext, Kernel
from abstract_api.errors import UnsupportedError

# For each reduction, the op that reduces one block and the op that joins two results.
_STEPS = {
    "sum": ("sum", "add"),
    "mean": ("sum", "add"),
    "prod": ("prod", "multiply"),
    "max": ("max", "maximum"),
    "min": ("min", "minimum"),
    "any": ("any", "logical_or"),
    "all": ("all", "logical_and"),
}
# The elements in a block: few enough for the cache, or enough to be worth a launch on a GPU.
_FOR_CACHE, _FOR_LAUNCH = 1 << 17, 1 << 26

_Key = tuple[slice, ...]


def reduce_in_blocks(
    context: ImmediateContext, signature: Signature, given: TensorSpec
) -> Kernel | None:
    """A kernel for a reduction that takes its input as `given`, and casts only a block at once.

    None if the op is another, if there is little or nothing to cast, or if a kernel is missing.
    """
    if signature.op.name not in _STEPS or context.buffers is None:
        return None
    most = _FOR_CACHE if context.buffers.host_memory else _FOR_LAUNCH
    if math.prod(given.shape) <= 2 * most or not signature.params["axis"]:
        return None
    if context.is_overridden(signature):
        return None
    if given.dtype is signature.dtype and (given.dtype not in dt.HALF or context.kernel(signature)):
        return None
    try:
        return _Blockwise(context, signature, given, most)
    except UnsupportedError:
        return None


class _Blockwise:
    """Fills each cell of the result from the blocks that belong to it, which it joins pairwise."""

    def __init__(
        self, context: ImmediateContext, signature: Signature, given: TensorSpec, most: int
    ) -> None:
        assert context.buffers is not None
        self._context, self._buffers, self._signature = context, context.buffers, signature
        self._axis: tuple[int, ...] = signature.params["axis"]
        self._working = dt.float32 if signature.dtype in dt.HALF else signature.dtype
        self._totals = TensorSpec(self._reduced(given.shape), self._working)
        self._finish = self._finisher()

        reducer = functools.cache(lambda shape: self._reducer(TensorSpec(shape, given.dtype)))
        self._cells: dict[tuple[range, ...], list[tuple[_Key, Kernel]]] = {}
        for block in itertools.product(*_cuts(given.shape, most)):
            cell = tuple(range(1) if i in self._axis else cut for i, cut in enumerate(block))
            self._cells.setdefault(cell, []).append((_key(block), reducer(_shape(block))))
        specs = {shape: TensorSpec(shape, self._working) for shape in map(_shape, self._cells)}
        join = _STEPS[signature.op.name][1]
        self._joins = {shape: self._kernel(join, spec, spec) for shape, spec in specs.items()}
        self._copies = {
            shape: _found(self._buffers.into(_use("copy", spec))) for shape, spec in specs.items()
        }

    def __call__(self, x: Any) -> Any:
        totals = self._buffers.empty(self._totals)
        for cell, blocks in self._cells.items():
            total = _pairwise(self._joins[_shape(cell)], blocks, x)
            self._copies[_shape(cell)](total, out=totals[_key(cell)])
        return self._finish(totals)

    def _reduced(self, shape: Shape) -> Shape:
        return tuple(1 if i in self._axis else n for i, n in enumerate(shape))

    def _kernel(self, name: str, *specs: TensorSpec, **attrs: Any) -> Kernel:
        return _found(self._context.kernel(_use(name, *specs, **attrs)))

    def _cast(self, shape: Shape, *dtypes: DType) -> Kernel:
        """The kernel that casts an array through these dtypes, of which it has the first."""
        casts = [
            self._kernel("astype", TensorSpec(shape, source), dtype=target)
            for source, target in itertools.pairwise(dtypes)
            if source is not target
        ]
        return lambda x: functools.reduce(lambda y, cast: cast(y), casts, x)

    def _reducer(self, block: TensorSpec) -> Kernel:
        name = _STEPS[self._signature.op.name][0]
        cast = self._cast(block.shape, block.dtype, self._signature.dtype, self._working)
        typed = {"dtype": self._working} if "dtype" in OPS[name].attrs else {}
        wide = TensorSpec(block.shape, self._working)
        reduce = self._kernel(name, wide, axis=self._axis, keepdims=True, **typed)
        return lambda x: reduce(cast(x))

    def _finisher(self) -> Kernel:
        """The kernel from the totals to the op's result."""
        totals, (result,) = self._totals, self._signature.outputs
        reshape = self._kernel("reshape", totals, shape=result.shape)
        cast = self._cast(result.shape, self._working, result.dtype)
        if self._signature.op.name != "mean":
            return lambda x: cast(reshape(x))
        count = math.prod(self._signature.inputs[0].shape[i] for i in self._axis)
        divisor: Any = self._context.constant(np.array(count, self._working.numpy))
        divide = self._kernel("divide", totals, divisor.spec)
        return lambda x: cast(reshape(divide(x, divisor.native)))


def _cuts(shape: Shape, most: int) -> list[list[range]]:
    """The pieces of each axis. The last axes stay whole, so that a block is mostly contiguous."""
    cuts = []
    for size in reversed(shape):
        step = min(size, most)
        cuts.append([range(start, min(start + step, size)) for start in range(0, size, step)])
        most //= step
    return cuts[::-1]


def _key(block: Sequence[range]) -> _Key:
    return tuple(slice(cut.start, cut.stop) for cut in block)


def _shape(block: Sequence[range]) -> Shape:
    return tuple(map(len, block))


def _pairwise(join: Kernel, blocks: Sequence[tuple[_Key, Kernel]], x: Any) -> Any:
    if half := len(blocks) // 2:
        return join(_pairwise(join, blocks[:half], x), _pairwise(join, blocks[half:], x))
    ((key, reduce),) = blocks
    return reduce(x[key])


def _use(name: str, *specs: TensorSpec, **attrs: Any) -> Signature:
    return OPS[name].resolve(specs, OPS[name].bind(attrs))


def _found(kernel: Kernel | None) -> Kernel:
    if kernel is None:
        raise UnsupportedError("a step of a blockwise reduction has no kernel")
    return kernel
