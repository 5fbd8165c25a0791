"""Choosing the steps that write their result over an input which is dead by then.

    a = exp(x)      ->    a = exp(x)
    y = a + 1             y = add(a, 1, out=a)

A kernel's own result, of which no view was ever taken, is known to be free. Of any other value,
such as a parameter, only the run can tell: it is free if no one else holds it or its memory. So a
caller donates an input just by letting go of it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

from abstract_api._array.conversion import COPY
from abstract_api._array.index.slicing import SLICE
from abstract_api._array.math.complex_numbers import IMAG, REAL
from abstract_api._array.shape.manipulation import BROADCAST_TO, PERMUTE_DIMS
from abstract_api._compiler.ir import Value, byte_size
from abstract_api._compiler.kernels.schedule import Candidate, KernelCall, Schedule
from abstract_api._core.consuming import Consuming
from abstract_api._core.op_record import Signature
from abstract_api._dispatch.buffers import Buffers
from abstract_api._dispatch.immediate import Kernel
from abstract_api._eager.compiled_updates import consuming_update
from abstract_api._support.references import count_references

# Below this, asking whether an array is free costs more than making a new one.
_WORTH_CHECKING = 1 << 15
# Beside arrays this large even small ones are reused, as new ones would fragment the heap.
_LARGE = 1 << 20


def reuse_buffers(schedule: Schedule, buffers: Buffers) -> None:
    """Set the `candidates` of the steps."""
    last = schedule.last_uses()
    has_large = any(byte_size(spec) >= _LARGE for spec in {value.spec for value in last})
    fewest_bytes = 0 if has_large else _WORTH_CHECKING
    owned: set[Value] = set()
    kernels: dict[Signature, Kernel | None] = {}
    updates: dict[Signature, Kernel] = {}
    for i, step in enumerate(schedule.steps):
        signature, is_update = step.signature, step.is_update
        if not is_update and step.updated and (kernel := buffers.in_place(signature)):
            step.kernel = _updating_several(schedule, step, kernel)
            continue
        reusable = None
        if step.plain_op and step.outputs and not step.may_alias:
            if signature not in kernels:
                kernels[signature] = _overwriting(buffers, signature, is_update)
            if overwriting := kernels[signature]:
                step.overwriting, reusable = overwriting, _reusable(step, is_update)
        if reusable is not None:
            dead = [
                x for x in dict.fromkeys(reusable) if last[x] == i and x not in schedule.constants
            ]
            # A donated array comes first, so that state which is stepped stays where it is.
            unsure = [
                x for x in dead if x not in owned and (is_update or _may_be_free(x, fewest_bytes))
            ]
            step.candidates = [Candidate(x, True) for x in unsure]
            step.candidates += [Candidate(x, False) for x in dead if x in owned]
        if is_update and step.overwriting and step.candidates and step.candidates[0].checked:
            if signature not in updates:
                both = step.kernel, step.overwriting
                updates[signature] = consuming_update(schedule.backend, signature, *both)
            # The result is not overwritten: it may be a donated array that an error must restore.
            step.kernel, step.candidates = updates[signature], ()
        elif step.may_alias or not step.is_own:
            owned.difference_update(step.inputs)
        else:
            owned.update(step.outputs)


def owning(
    schedule: Schedule, values: Sequence[Value], positions: Sequence[int], run: Kernel
) -> Callable[[list[Any]], Any]:
    """`run(arrays)`, after copying each array at these positions that something else can see."""
    assert schedule.backend.buffers is not None
    is_exclusive = schedule.backend.buffers.is_exclusive
    dtype, *others = {values[i].dtype for i in positions}
    copy_all = None if others else schedule.backend.buffers.casting_many(dtype, dtype)
    copies = [schedule.new_call(COPY, values[i]) for i in positions]
    plan = [(i, itemgetter(i), c.kernel) for i, c in zip(positions, copies, strict=True) if c]

    def call(arrays: list[Any]) -> Any:
        shared = {
            i: copy
            for i, get, copy in plan
            if count_references(get, arrays) != 1 or not is_exclusive(arrays[i])
        }
        if copy_all and shared:
            for i, array in zip(shared, copy_all(*[arrays[i] for i in shared]), strict=True):
                arrays[i] = array
        else:
            for i, copy in shared.items():
                arrays[i] = copy(arrays[i])
        return run(arrays)

    return call


def _updating_several(schedule: Schedule, step: KernelCall, kernel: Kernel) -> Consuming:
    """For an optimiser's step, which writes to all of its state at once."""
    assert step.op.updates is not None
    positions = step.op.updates(len(step.inputs))
    return Consuming(owning(schedule, step.inputs, positions, lambda arrays: kernel(*arrays)))


def _overwriting(buffers: Buffers, signature: Signature, is_update: bool) -> Kernel | None:
    spec = signature.outputs[-1]
    if not spec.shape or 0 in spec.shape:  # A backend may hold a 0-d value as a plain number.
        return None
    return buffers.in_place(signature) if is_update else buffers.into(signature)


def _reusable(step: KernelCall, is_update: bool) -> list[Value]:
    if is_update:
        return [] if step.inputs[0] in step.inputs[1:] else [step.inputs[0]]
    return [x for x in step.inputs if x.spec is step.outputs[-1].spec]


def _may_be_free(value: Value, fewest_bytes: int) -> bool:
    # The layout of these views would slow the step, or keep a larger array alive.
    awkward = any(map(value.made_by, (PERMUTE_DIMS, SLICE, BROADCAST_TO, REAL, IMAG)))
    return not awkward and byte_size(value.spec) >= fewest_bytes
