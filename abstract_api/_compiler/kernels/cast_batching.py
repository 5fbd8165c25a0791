"""Making many casts in one launch, as a step in mixed precision has two for each parameter.

a16 = astype(a)
y = x @ a16         ->    a16, b16 = astype(a, b)
b16 = astype(b)           y = x @ a16
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable

from abstract_api._compiler.kernels.schedule import Code, Step, byte_size
from abstract_api.backend import Buffers

_MOST_BYTES = 1 << 28
"""Of the results of one batch, which all take memory at once."""


def batch_casts(code: Code, buffers: Buffers) -> None:
    """Merge the narrowing casts of parameters, and the widening casts that one step alone reads."""
    parameters, uses = set(code.parameters), code.use_counts()
    readers = {value: step for step in code.steps for value in step.inputs}
    batches: defaultdict[Hashable, list[list[Step]]] = defaultdict(lambda: [[]])
    sizes: defaultdict[Hashable, int] = defaultdict(int)
    for step in code.steps:
        if step.type != "astype" or step.may_alias:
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

    replacements: dict[Step, Step | None] = {}
    for batch in (batch for group in batches.values() for batch in group if len(batch) > 1):
        inputs = tuple(step.inputs[0] for step in batch)
        outputs = tuple(step.outputs[0] for step in batch)
        if kernel := buffers.casting_many(inputs[0].dtype, outputs[0].dtype):
            # The first needs only parameters, and the last is still ahead of the one reader.
            place = batch[0] if outputs[0].dtype.bits < inputs[0].dtype.bits else batch[-1]
            merged = Step(place.signature, kernel, inputs, outputs, True, single_op=False)
            merged.source, merged.merged = place.source, ("astype",) * (len(batch) - 1)
            replacements.update(dict.fromkeys(batch))
            replacements[place] = merged
    code.steps = [new for step in code.steps if (new := replacements.get(step, step))]
