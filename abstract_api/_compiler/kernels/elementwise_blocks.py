"""The kernel for a chain: all of its steps on one block, while that is in cache, then the next."""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from abstract_api._compiler.ir import Value
from abstract_api._compiler.kernels.schedule import KernelCall, Schedule
from abstract_api._compiler.python_source import Source
from abstract_api._core.specs import TensorSpec
from abstract_api._dispatch.buffers import Buffers

_Shape = tuple[int, ...]
_Block = tuple[slice, ...]


def chain_step(
    schedule: Schedule,
    buffers: Buffers,
    chain: Sequence[KernelCall],
    outputs: Sequence[Value],
    block_bytes: int,
) -> KernelCall | None:
    """One step that gives `outputs`, or None if the backend lacks a kernel for the blocks."""
    made = {step.outputs[0]: i for i, step in enumerate(chain)}
    last_read = {value: i for i, step in enumerate(chain) for value in step.inputs}
    inputs = [value for value in last_read if value not in made]
    width = max(value.dtype.numpy.itemsize for value in [*inputs, *made] if value.shape)
    parts = []
    for shape, blocks in _blocks(outputs[0].shape, max(block_bytes // width, 1)).items():
        loop = _loop(schedule, buffers, chain, inputs, outputs, shape)
        if loop is None:
            return None
        parts.append((loop, blocks))

    specs = [value.spec for value in outputs]
    # An output can take the place of an input that has been read for the last time.
    fits = [[x for x in inputs if x.spec is y.spec and last_read[x] <= made[y]] for y in outputs]
    reusable = list(dict.fromkeys(itertools.chain(*fits)))
    places = [[reusable.index(x) for x in found] for found in fits]

    def kernel(free: list[Any], *arrays: Any) -> list[Any]:
        results = []
        for spec, candidates in zip(specs, places, strict=True):
            at = next((i for i in candidates if free[i] is not None), None)
            results.append(buffers.empty(spec) if at is None else free[at])
            if at is not None:
                free[at] = None
        for loop, blocks in parts:
            buffers.run_blocks(functools.partial(loop, *arrays, *results), blocks)
        return results

    return KernelCall(
        chain[-1].signature,
        tuple(inputs),
        tuple(outputs),
        chain[0].source,
        kernel=kernel,
        multiple=True,
        is_fused=True,
        merged=tuple(step.op for step in chain[:-1]),
        reusable=reusable,
    )


def _blocks(shape: _Shape, limit: int) -> dict[_Shape, list[_Block]]:
    """Keys that cut an array into parts of at most `limit` elements, by the parts' shapes."""
    axis = next(i for i in range(len(shape)) if math.prod(shape[i + 1 :]) <= limit)
    size, rest = shape[axis], shape[axis + 1 :]
    rows = math.ceil(size / math.ceil(size / (limit // math.prod(rest))))
    blocks = defaultdict(list)
    for *outer, start in itertools.product(*map(range, shape[:axis]), range(0, size, rows)):
        key = *(slice(i, i + 1) for i in outer), slice(start, start + rows)
        blocks[(*[1] * axis, min(rows, size - start), *rest)].append(key)
    return blocks


def _loop(
    schedule: Schedule,
    buffers: Buffers,
    chain: Sequence[KernelCall],
    inputs: Sequence[Value],
    outputs: Sequence[Value],
    shape: _Shape,
) -> Callable[..., None] | None:
    """`loop(*inputs, *outputs, blocks)`, for blocks of this shape."""
    source = Source()
    whole = outputs[0].shape
    cut = [axis for axis, size in enumerate(shape) if size != whole[axis]]
    setup: list[str] = []
    body: list[str] = []
    names: dict[Value, str] = {}
    parts: dict[Value, Value] = {}
    for i, value in enumerate([*inputs, *outputs]):
        added = len(whole) - len(value.shape)
        axes = [axis for axis in cut if axis >= added and value.shape[axis - added] != 1]
        sizes = [shape[axis] if axis in axes else n for axis, n in enumerate(value.shape, added)]
        parts[value] = Value(TensorSpec(sizes, value.dtype))
        names[value] = f"x{i}" if axes else f"a{i}"
        if axes:
            key = (f"key[{axis}]" if axis in axes else ":" for axis in range(added, axes[-1] + 1))
            body.append(f"x{i} = a{i}[{', '.join(key)}]")
    arguments = ", ".join(f"a{i}" for i in range(len(parts)))

    # A step writes to the memory that was freed last, which is the likeliest to be in cache.
    last_read = {value: step for step in chain for value in step.inputs}
    free: defaultdict[TensorSpec, list[str]] = defaultdict(list)
    for i, step in enumerate(chain):
        (result,) = step.outputs
        part = schedule.new_call(
            step.op, *map(parts.__getitem__, step.inputs), **step.signature.attrs
        )
        if part is None:
            return None
        spec, parts[result] = part.outputs[0].spec, part.outputs[0]
        operands = ", ".join(map(names.__getitem__, step.inputs))
        for value in dict.fromkeys(step.inputs):
            if last_read[value] is step and names[value][0] == "t":
                free[parts[value].spec].append(names[value])
        if into := part.is_own and buffers.into(part.signature):
            if result not in names:
                names[result] = free[spec].pop() if free[spec] else f"t{len(setup)}"
            if names[result] == f"t{len(setup)}":
                setup.append(f"{names[result]} = {source.name(buffers.empty)}({source.name(spec)})")
            body.append(f"{source.name(into)}({operands}, out={names[result]})")
        elif result in names:
            body.append(f"{names[result]}[...] = {source.name(part.kernel)}({operands})")
        else:
            names[result] = f"v{i}"
            body.append(f"v{i} = {source.name(part.kernel)}({operands})")
    lines = [*setup, "for key in blocks:", *(f"    {line}" for line in body)]
    return source.function("chain", f"{arguments}, blocks", lines)
