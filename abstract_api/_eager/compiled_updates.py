"""The kernel for an update in compiled code, when only the run can tell who else has the array."""

from __future__ import annotations

from typing import Any

from abstract_api._core.consuming import Consuming, running
from abstract_api._core.op_record import Signature
from abstract_api._dispatch.immediate import ImmediateContext, Kernel
from abstract_api._eager.in_place import Overwrite
from abstract_api._support.references import count_references, first


def consuming_update(
    context: ImmediateContext, signature: Signature, copying: Kernel, in_place: Kernel
) -> Consuming:
    """It writes in place to an array that is free, or that is on loan, and copies any other.

    A write to an array on loan is made as an eager one is, so the tensor keeps its old value.
    """
    assert context.buffers is not None
    is_exclusive = context.buffers.is_exclusive
    overwrite = Overwrite.plan(context, signature, however_small=True)

    def update(given: list[Any]) -> Any:
        if count_references(first, given) == 1 and is_exclusive(given[0]):
            return in_place(*given)
        if overwrite is not None and (loan := running.loan) is not None:
            handles, key = loan.handles(), id(given[0])
            if key in handles and handles[key].native is given[0]:
                del given[0]
                if newer := overwrite.attempt(handles[key], *given):
                    handles[key] = newer
                    return newer.native
                return copying(handles[key].native, *given)
        return copying(*given)

    return Consuming(update)
