"""The compiler's stages in order: lower, bind kernels, offer to an executor, plan memory, emit."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import numpy as np

from abstract_api._compiler.emit.python import generate, generate_plain, meter_for
from abstract_api._compiler.ir import Region, Step
from abstract_api._compiler.kernels.binding import bind_kernels
from abstract_api._compiler.kernels.cast_batching import batch_casts
from abstract_api._compiler.kernels.folding import fold_constants
from abstract_api._compiler.kernels.fusion import fuse
from abstract_api._compiler.kernels.reduction_casts import absorb_casts
from abstract_api._compiler.kernels.saved_residuals import pair_with_backward
from abstract_api._compiler.kernels.schedule import KernelTarget, Schedule
from abstract_api._compiler.lowering import lower
from abstract_api._compiler.memory.copy_elision import copy_small_views
from abstract_api._compiler.memory.donations import giving_donations, plan_donations
from abstract_api._compiler.memory.reuse import reuse_buffers
from abstract_api._compiler.partition import partition, runs_without
from abstract_api._compiler.passes.overlap import WAIT, overlap_collectives
from abstract_api._core.consuming import Consuming
from abstract_api._core.interfaces import AbstractFunction
from abstract_api._core.op_record import Signature
from abstract_api._core.specs import TensorSpec
from abstract_api._dispatch.executors import Executor, PartialExecutor, Program
from abstract_api._dispatch.immediate import ImmediateContext, Kernel
from abstract_api._dispatch.laziness import evaluating
from abstract_api._dispatch.scope import restoring_scope
from abstract_api._support.counters import COMPILATIONS
from abstract_api._support.spans import compiling
from abstract_api.errors import BackendError

_DLPACK_CPU = 1


@restoring_scope
def compile_function(
    function: AbstractFunction,
    backend: ImmediateContext,
    specs: tuple[TensorSpec, ...],
    executor_name: str | None,
    donated: tuple[int, ...] | None,
) -> Consuming:
    """`function` on native arrays of these specs. See `AbstractFunction.compile`."""
    with compiling(function.name):
        executor, target = backend.executor(executor_name), KernelTarget(backend)
        region = lower(function, specs, target)
        region.owned = _updated_parameters(region) if donated is None else frozenset(donated)
        starts = overlap_collectives(region) if _can_overlap(backend, executor, region) else []
        if executor is None and executor_name is None:
            executor = _choose_executor(backend, region, bool(starts))
        elif isinstance(executor, PartialExecutor) and any(map(executor.lacks, region.steps)):
            lacks = executor.lacks
            runs = runs_without(region, lambda step: step.op is WAIT or lacks(step))
            partition(region, runs, executor_name)
            executor = None

        overlap, kernels = _in_background(backend, starts)
        schedule = bind_kernels(region, target, executor_name, kernels)
        fold_constants(schedule)
        signatures = frozenset(call.signature for call in schedule.steps)
        pair_with_backward(schedule)
        fuse(schedule)
        if backend.buffers is not None:
            batch_casts(schedule, backend.buffers)
            copy_small_views(schedule)

        compiled = executor and _offer(executor, region, schedule, signatures)
        if not compiled:
            if backend.buffers is not None:
                absorb_casts(schedule)
                reuse_buffers(schedule, backend.buffers)
            run = generate(schedule)
            compiled = Consuming(overlap.supervised(run) if overlap else run)
    COMPILATIONS.add(1, backend.name, function.name)
    return compiled


def _can_overlap(backend: ImmediateContext, executor: Executor | None, region: Region) -> bool:
    """Whether the arrays are on the host, and the collectives will be called from our Python."""
    collectives = [step for step in region.steps if step.op.collective]
    if not collectives or backend.dlpack_device[0] != _DLPACK_CPU:
        return False
    is_partial = isinstance(executor, PartialExecutor) and all(map(executor.lacks, collectives))
    return executor is None or is_partial


def _in_background(backend: ImmediateContext, starts: list[Step]) -> tuple[Any, dict[Step, Kernel]]:
    """What looks after the collectives that these steps start, if any, and the steps' kernels."""
    if not starts:
        return None, {}
    collective: Any = starts[0].op
    overlap = collective.background(backend, len(starts))
    return overlap, {step: overlap.start(step.signature, i) for i, step in enumerate(starts)}


def _choose_executor(backend: ImmediateContext, region: Region, overlaps: bool) -> Executor | None:
    """The plugin's executor that wants all of `region`. One that wants less gets its parts."""
    for name, choose in backend.executor_choosers().items():
        runs = choose(region)
        if overlaps:  # No executor can take a start or a wait.
            cut = (itertools.groupby(run, lambda step: step.op.collective) for run in runs)
            runs = [[*steps] for groups in cut for is_left, steps in groups if not is_left]
        if len(runs) == 1 and len(runs[0]) == len(region.steps):
            return backend.executor(name)
        if runs:
            partition(region, runs, name)
            break
    return None


def _updated_parameters(region: Region) -> frozenset[int]:
    """The parameters that a step updates, such as a cache that a loop carries."""
    updated = {
        step.inputs[i]
        for step in region.steps
        if step.op.updates
        for i in step.op.updates(len(step.inputs))
    }
    return frozenset(i for i, value in enumerate(region.parameters) if value in updated)


def _offer(
    executor: Executor, region: Region, schedule: Schedule, signatures: frozenset[Signature]
) -> Consuming | None:
    """The code that `executor` makes of the region, or None if it declines."""
    in_place, holders = plan_donations(schedule)
    region.owned = frozenset(holders)
    inputs, outputs = (tuple(v.spec for v in vs) for vs in (region.parameters, region.outputs))
    python, python_in_place = map(_written_on_demand, (schedule, in_place))
    name = region.function.name
    program = Program(name, python, inputs, outputs, signatures, holders, region, python_in_place)
    if (run := executor(program)) is None:
        return None
    if not callable(run):
        raise BackendError(f"an executor gave {run!r:.80} for {name}, and not a function or None")
    evaluated = evaluating(schedule.backend.evaluate, run)
    whole = meter_for(schedule).as_whole(run, evaluated, functools.partial(_check_results, program))
    return Consuming(giving_donations(whole, schedule, [*holders]) if holders else whole)


def _written_on_demand(schedule: Schedule) -> Kernel:
    """An executor that generates its own code has no use for the Python."""
    written = functools.cache(functools.partial(generate_plain, schedule))
    return lambda *arrays: written()(*arrays)


def _check_results(program: Program, results: Any) -> None:
    """Hold what an executor gave against the specs, as far as that shows without reading it."""

    def fits(x: Any, spec: TensorSpec) -> bool:
        is_numpy = isinstance(x, np.ndarray | np.generic)
        shape = tuple(getattr(x, "shape", spec.shape))
        return shape == spec.shape and not (is_numpy and x.dtype != spec.dtype.numpy)

    is_whole = isinstance(results, tuple | list) and len(results) == len(program.outputs)
    if not (is_whole and all(map(fits, results, program.outputs))):
        wanted = ", ".join(map(str, program.outputs))
        raise BackendError(
            f"an executor gave {results!r:.200} for {program.name}, and not a tuple of {wanted}"
        )
