"""Turning a function into quick code for one backend and for exact shapes."""

from __future__ import annotations

from abstract_api.backend import AbstractFunction, Executor, ImmediateContext, Program, TensorSpec
from abstract_api.backend.tracing import Consuming, restoring_scope
from abstract_graph._compiler.chains import group_chains
from abstract_graph._compiler.codegen import generate, generate_plain, meter_for
from abstract_graph._compiler.dead_code import remove_dead_code
from abstract_graph._compiler.detaching import detach_views
from abstract_graph._compiler.fusion import fuse
from abstract_graph._compiler.hoisting import hoist_reads
from abstract_graph._compiler.lowering import lower
from abstract_graph._compiler.narrow_reductions import absorb_casts
from abstract_graph._compiler.pairing import pair_with_backward
from abstract_graph._compiler.reuse import reuse_buffers
from abstract_graph._compiler.transposes import absorb_transposes


@restoring_scope
def compile_function(
    function: AbstractFunction,
    target: ImmediateContext,
    specs: tuple[TensorSpec, ...],
    executor: Executor | None,
) -> Consuming:
    """`function` on native arrays of these specs."""
    code = lower(function, specs, target)  # It folds, simplifies and merges as it goes.
    remove_dead_code(code)
    absorb_transposes(code)
    signatures = frozenset(step.signature for step in code.steps)
    pair_with_backward(code)
    fuse(code)
    if executor is not None:
        outputs = tuple(value.spec for value in code.outputs)
        plain = generate_plain(function.name, code)
        run = executor(Program(function.name, plain, specs, outputs, signatures))
        if run is not None:
            return Consuming(meter_for(function.name, code).as_whole(run))
    if target.buffers is not None:
        absorb_casts(code)
        hoist_reads(code)
        detach_views(code)
        group_chains(code, target.buffers)
        reuse_buffers(code, target.buffers)
    return Consuming(generate(function.name, code))
