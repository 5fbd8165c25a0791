"""Binding: giving each step of a region its kernel, and putting its constants on the device."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Mapping
from weakref import WeakValueDictionary

from abstract_api._array.conversion import CONSTANT
from abstract_api._compiler.ir import Region, Step
from abstract_api._compiler.kernels.schedule import Constant, KernelCall, KernelTarget, Schedule
from abstract_api._compiler.partition import Part
from abstract_api._compiler.passes.overlap import WAIT
from abstract_api._core.host import HostArray
from abstract_api._dispatch.immediate import ImmediateContext, ImmediateTensorHandle, Kernel
from abstract_api.rtti import cast

# A constant holds its source, so that the id cannot be reused while the entry lasts.
_resident: WeakValueDictionary[tuple[ImmediateContext, int], Constant] = WeakValueDictionary()


def bind_kernels(
    region: Region, target: KernelTarget, executor: str | None, starts: Mapping[Step, Kernel]
) -> Schedule:
    """A schedule of the region's steps. Control flow offers its functions to `executor`.

    `starts` has the kernels of the collectives that run in the background.
    """
    schedule = Schedule(
        region.function,
        region.parameters,
        outputs=region.outputs,
        owned=region.owned,
        target=target,
    )
    for step in region.steps:
        if step.op is CONSTANT:
            schedule.constants[step.outputs[0]] = _on_device(step.params["value"], target.backend)
        elif step in starts or step.op is WAIT:
            # As for a plugin's kernel, it is left to the run to tell who still holds the arrays.
            call = step.signature, step.inputs, step.outputs, step.source
            own = starts.get(step, operator.call)
            schedule.steps.append(KernelCall(*call, kernel=own, multiple=False, is_own=False))
        elif step.op.calls and isinstance(part := step.params["function"], Part):
            donated = tuple(sorted(part.region.owned))
            kernel = part.compile(target.backend, part.input_specs, part.executor, donated)
            schedule.steps.append(
                KernelCall(step.signature, step.inputs, step.outputs, kernel=kernel, multiple=True)
            )
        elif executor and step.op.regions:
            signature = dataclasses.replace(step.signature, executor=executor)
            schedule.steps.append(target.bind(step, signature))
        else:
            schedule.steps.append(target.bind(step))
    return schedule


def _on_device(array: HostArray, backend: ImmediateContext) -> Constant:
    """One copy serves all the shapes that a function is compiled for."""
    constant = _resident.get((backend, id(array)))
    if constant is None:
        native = cast(backend.constant(array), ImmediateTensorHandle).native
        constant = _resident[backend, id(array)] = Constant(native, array)
    return constant
