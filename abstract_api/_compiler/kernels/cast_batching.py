"""Making many casts in one launch, as a step in mixed precision has two for each parameter.

a16 = astype(a)
y = x @ a16         ->    a16, b16 = astype(a, b)
b16 = astype(b)           y = x @ a16
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable

from abstract_api._array.conversion import ASTYPE
from abstract_api._compiler.ir import byte_size
from abstract_api._compiler.kernels.schedule import KernelCall, Schedule
from abstract_api._dispatch.buffers import Buffers

_MOST_BYTES = 1 << 28
"""The limit on the results of one batch, which all take memory at once."""


def batch_casts(schedule: Schedule, buffers: Buffers) -> None:
    """Merge the narrowing casts of parameters, and the widening casts that one step alone reads."""
    parameters, uses = set(schedule.parameters), schedule.use_counts()
    readers = {value: step for step in schedule.steps for value in step.inputs}
    batches: defaultdict[Hashable, list[list[KernelCall]]] = defaultdict(lambda: [[]])
    sizes: defaultdict[Hashable, int] = defaultdict(int)
    for step in schedule.steps:
        if step.plain_op is not ASTYPE or step.may_alias:
            continue
        (x,), (y,) = step.inputs, step.outputs
        if x in parameters and y.dtype.bits < x.dtype.bits:
            key = x.dtype, y.dtype, None
        elif uses[y] == 1 and y in readers and y.dtype.bits > x.dtype.bits:
            key = x.dtype, y.dtype, readers[y]  # type: ignore[assignment]
        else:
            continue
        sizes[key] += byte_size(y.spec)
        if sizes[key] > _MOST_BYTES:
            batches[key].append([])
            sizes[key] = byte_size(y.spec)
        batches[key][-1].append(step)

    replacements: dict[KernelCall, KernelCall | None] = {}
    for batch in (batch for group in batches.values() for batch in group if len(batch) > 1):
        inputs = tuple(step.inputs[0] for step in batch)
        outputs = tuple(step.outputs[0] for step in batch)
        if kernel := buffers.casting_many(inputs[0].dtype, outputs[0].dtype):
            # Parameters can be cast at the first cast; other values are all there by the last.
            place = batch[0] if outputs[0].dtype.bits < inputs[0].dtype.bits else batch[-1]
            merged = KernelCall(
                place.signature, inputs, outputs, place.source, kernel=kernel, multiple=True
            )
            merged.is_fused, merged.merged = True, (ASTYPE,) * (len(batch) - 1)
            replacements.update(dict.fromkeys(batch))
            replacements[place] = merged
    schedule.steps = [new for step in schedule.steps if (new := replacements.get(step, step))]
