"""Giving a reduction its input before the cast, so that no wide copy of a large array is made.

wide = astype(mask, int64)
turned = permute_dims(wide)     ->    turned = permute_dims(mask)
count = sum(turned)                   count = sum(turned), which casts a block at a time
"""

from __future__ import annotations

from abstract_api._compiler.kernels.schedule import Code, Step
from abstract_api._compiler.passes.dead_code import remove_dead_code
from abstract_api.backend import TensorSpec
from abstract_api.backend.tracing import reduce_in_blocks

# Simplification moves a cast ahead of these.
_REARRANGING = ("permute_dims", "broadcast_to", "copy")


def absorb_casts(code: Code) -> None:
    """Rewrite each large reduction of a cast. The cast stays only if something else reads it."""
    producers = {value: step for step in code.steps for value in step.outputs}
    steps: list[Step] = []
    changed = False
    for step in code.steps:
        between: list[Step] = []
        cast = producers.get(step.inputs[0]) if step.type and len(step.inputs) == 1 else None
        while cast and cast.type in _REARRANGING and step.type not in _REARRANGING:
            between.insert(0, cast)
            cast = producers.get(cast.inputs[0])
        if cast and cast.type == "astype" and (views := _absorb(code, cast, between, step)):
            changed = True
            steps += views
        else:
            steps.append(step)
    if changed:
        code.steps = steps
        remove_dead_code(code)


def _absorb(code: Code, cast: Step, between: list[Step], step: Step) -> list[Step] | None:
    """The steps that take the place of `step`, or None."""
    (x,) = cast.inputs
    kernel = reduce_in_blocks(
        code.target, step.signature, TensorSpec(step.inputs[0].shape, x.dtype)
    )
    if kernel is None:
        return None
    views = []
    for earlier in between:
        if earlier.type != "copy":
            view = code.new_step(earlier.signature.op.name, x, **earlier.signature.attrs)
            if view is None:
                return None
            views.append(view)
            (x,) = view.outputs
    step.inputs, step.kernel, step.single_op, step.merged = (x,), kernel, False, cast.ops
    return [*views, step]
