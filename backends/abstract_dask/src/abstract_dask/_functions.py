"""Which ops a worker can be sent, and making functions of them."""

from __future__ import annotations

from collections.abc import Iterable

import abstract_api as ab
from abstract_api.backend import OPS, AbstractFunction, OpRecord, Signature, ir, tracing


def are_portable(names: Iterable[str]) -> bool:
    """Whether a worker can run the ops of these names by itself.

    Prints, callbacks and collectives belong to the client's process, as does an op with no name.
    """
    return all(name in OPS and not _needs_client(OPS[name]) for name in names)


def is_portable(signature: Signature) -> bool:
    """Likewise for one use of an op, with the functions that it holds."""
    inside = (name for function in signature.functions.values() for name in function.op_types)
    return OPS.get(signature.op.name) is signature.op and are_portable([signature.op.name, *inside])


def _needs_client(op: OpRecord) -> bool:
    return op.collective or (op.driver is not None and op.regions is None)


def function_of_op(signature: Signature) -> AbstractFunction:
    """A function that is this one op."""
    graph = ab.context("graph")
    inputs = tuple(map(graph.add_parameter, signature.inputs))
    return graph.finalize(graph.execute(signature.op, inputs, signature.attrs), signature.op.name)


def function_of_region(region: ir.Region) -> AbstractFunction:
    """A function of the region's steps."""
    graph = ab.context("graph")
    handles = {x: graph.add_parameter(x.spec) for x in region.parameters}
    for step in region.steps:
        with tracing.on_behalf_of(step.source):
            inputs = tuple(handles[x] for x in step.inputs)
            results = graph.execute(step.op, inputs, step.signature.attrs)
        handles.update(zip(step.outputs, results, strict=True))
    return graph.finalize([handles[y] for y in region.outputs], region.function.name)
