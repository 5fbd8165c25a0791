"""Giving a reduction its input before the cast, so that no wide copy of a large array is made.

wide = astype(mask, int64)
turned = permute_dims(wide)     ->    turned = permute_dims(mask)
count = sum(turned)                   count = sum(turned), which casts a block at a time
"""

from __future__ import annotations

from abstract_api._array.conversion import ASTYPE, COPY
from abstract_api._array.shape.manipulation import BROADCAST_TO, PERMUTE_DIMS
from abstract_api._compiler.kernels.schedule import KernelCall, Schedule
from abstract_api._compiler.passes.dead_code import remove_dead_code
from abstract_api._core.specs import TensorSpec
from abstract_api._eager.blockwise_reductions import reduce_in_blocks

# Simplification moves a cast ahead of these.
_REARRANGING = PERMUTE_DIMS, BROADCAST_TO, COPY


def absorb_casts(schedule: Schedule) -> None:
    """Rewrite each large reduction of a cast. The cast stays only if something else reads it."""
    producers = {value: step for step in schedule.steps for value in step.outputs}
    steps: list[KernelCall] = []
    changed = False
    for step in schedule.steps:
        between: list[KernelCall] = []
        cast = producers.get(step.inputs[0]) if step.op.reduction and step.plain_op else None
        while cast and cast.plain_op in _REARRANGING:
            between.insert(0, cast)
            cast = producers.get(cast.inputs[0])
        if cast and cast.plain_op is ASTYPE and (views := _absorb(schedule, cast, between, step)):
            changed = True
            steps += views
        else:
            steps.append(step)
    if changed:
        schedule.steps = steps
        remove_dead_code(schedule)


def _absorb(
    schedule: Schedule, cast: KernelCall, between: list[KernelCall], step: KernelCall
) -> list[KernelCall] | None:
    """The steps that take the place of `step`, or None."""
    (x,) = cast.inputs
    kernel = reduce_in_blocks(
        schedule.backend, step.signature, TensorSpec(step.inputs[0].shape, x.dtype)
    )
    if kernel is None:
        return None
    views = []
    for earlier in between:
        if earlier.op is not COPY:
            view = schedule.new_call(earlier.op, x, **earlier.signature.attrs)
            if view is None:
                return None
            views.append(view)
            (x,) = view.outputs
    step.inputs, step.kernel, step.is_fused, step.merged = (x,), kernel, True, cast.ops
    return [*views, step]
