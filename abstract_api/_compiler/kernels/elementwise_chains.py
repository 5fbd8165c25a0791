"""Finding the chains of elementwise steps on large arrays, which then run block by block.

a = x * 2
b = tanh(a)     ->    for each block i: y[i] = tanh(x[i] * 2) + x[i]
y = b + x
"""

from __future__ import annotations

from dataclasses import dataclass

from abstract_api._compiler.ir import Value, byte_size
from abstract_api._compiler.kernels.elementwise_blocks import chain_step
from abstract_api._compiler.kernels.schedule import KernelCall, Schedule
from abstract_api._core.op_record import Signature
from abstract_api._dispatch.buffers import Buffers

_FEWEST_BLOCKS = 3
# Beyond this, more steps save nothing, and their many arrays would crowd the cache.
_LONGEST = 256


@dataclass(eq=False)
class _Chain:
    steps: list[KernelCall]
    is_open: bool = True
    """True until a step outside it needs one of its results."""


def group_chains(schedule: Schedule, buffers: Buffers) -> None:
    """Replace each chain with one step, in the place of its last."""
    block_bytes = buffers.block_bytes()
    if block_bytes is None:
        return
    chains = [chain for chain in _chains(schedule, _FEWEST_BLOCKS * block_bytes) if len(chain) > 1]
    if not chains:
        return
    order = {step: i for i, step in enumerate(schedule.steps)}
    uses = schedule.use_counts()
    replacements: dict[KernelCall, KernelCall | None] = {}
    for chain in chains:
        chain.sort(key=order.__getitem__)
        for step in chain:
            uses.subtract(step.inputs)
        needed = [value for step in chain for value in step.outputs if uses[value]]
        for step in chain:
            uses.update(step.inputs)
        if merged := chain_step(schedule, buffers, chain, needed, block_bytes):
            replacements.update(dict.fromkeys(chain))
            replacements[chain[-1]] = merged
    schedule.steps = [new for step in schedule.steps if (new := replacements.get(step, step))]


def _chains(schedule: Schedule, fewest_bytes: int) -> list[list[KernelCall]]:
    chain_of: dict[Value, _Chain] = {}
    large = {s for s in {step.signature for step in schedule.steps} if _is_large(s, fewest_bytes)}
    for step in schedule.steps:
        is_link = step.signature in large and step.plain_op and not step.may_alias
        joined = _Chain([step]) if is_link else None
        for value in step.inputs:
            chain = chain_of.get(value)
            if chain is None or chain is joined or not chain.is_open:
                continue
            fits = joined and len(joined.steps) + len(chain.steps) <= _LONGEST
            if joined and fits and value.shape == step.outputs[0].shape:
                joined.steps += chain.steps
                chain_of.update((member.outputs[0], joined) for member in chain.steps)
            else:
                chain.is_open = False
        if joined:
            chain_of[step.outputs[0]] = joined
    return [chain.steps for chain in dict.fromkeys(chain_of.values())]


def _is_large(signature: Signature, fewest_bytes: int) -> bool:
    return signature.op.elementwise and any(
        spec.shape == signature.outputs[0].shape and byte_size(spec) >= fewest_bytes
        for spec in signature.outputs + signature.inputs
    )
