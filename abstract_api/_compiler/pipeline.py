"""Turning a function into quick code for one backend and for exact shapes."""

from __future__ import annotations

from abstract_api._compiler.emit.python import generate, generate_plain, meter_for
from abstract_api._compiler.kernels.cast_batching import batch_casts
from abstract_api._compiler.kernels.elementwise_chains import group_chains
from abstract_api._compiler.kernels.fusion import fuse
from abstract_api._compiler.kernels.reduction_casts import absorb_casts
from abstract_api._compiler.kernels.saved_residuals import pair_with_backward
from abstract_api._compiler.kernels.schedule import Code
from abstract_api._compiler.lowering import lower
from abstract_api._compiler.memory.copy_elision import hoist_reads
from abstract_api._compiler.memory.detaching import detach_views
from abstract_api._compiler.memory.donations import giving_donations, plan_donations
from abstract_api._compiler.memory.reuse import reuse_buffers
from abstract_api._compiler.passes.dead_code import remove_dead_code
from abstract_api._compiler.passes.half_backward import narrow_slopes
from abstract_api._compiler.passes.transposes import absorb_transposes
from abstract_api.backend import (
    AbstractFunction,
    Executor,
    ImmediateContext,
    Program,
    Signature,
    TensorSpec,
)
from abstract_api.backend.tracing import Consuming, restoring_scope


@restoring_scope
def compile_function(
    function: AbstractFunction,
    target: ImmediateContext,
    specs: tuple[TensorSpec, ...],
    executor: Executor | None,
    donated: tuple[int, ...] = (),
) -> Consuming:
    """`function` on native arrays of these specs."""
    code = lower(function, specs, target)  # It folds, simplifies and merges as it goes.
    remove_dead_code(code)
    narrow_slopes(code)
    absorb_transposes(code)
    signatures = frozenset(step.signature for step in code.steps)
    pair_with_backward(code)
    fuse(code)
    if target.buffers is not None:
        batch_casts(code, target.buffers)
        hoist_reads(code)
        detach_views(code)
    if executor and (whole := _by_executor(executor, function.name, code, signatures, donated)):
        return whole
    if target.buffers is not None:
        absorb_casts(code)
        group_chains(code, target.buffers)
        reuse_buffers(code, target.buffers)
    return Consuming(generate(function.name, code))


def _by_executor(
    executor: Executor,
    name: str,
    code: Code,
    signatures: frozenset[Signature],
    donated: tuple[int, ...],
) -> Consuming | None:
    buffers, holders = code.target.buffers, dict[int, int]()
    if buffers is not None and donated:
        code, holders = plan_donations(code, buffers, donated)
    inputs, outputs = (tuple(v.spec for v in values) for values in (code.parameters, code.outputs))
    run = executor(Program(name, generate_plain(name, code), inputs, outputs, signatures, holders))
    if run is None:
        return None
    whole = meter_for(name, code).as_whole(run)
    return Consuming(giving_donations(whole, code, [*holders]) if holders else whole)
