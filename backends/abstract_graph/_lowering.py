"""Specialising a function for one backend and for exact shapes."""

from __future__ import annotations

from abstract_api.backend import (
    AbstractFunction,
    Handles,
    ImmediateContext,
    Kernel,
    Signature,
    TensorSpec,
)
from abstract_api.backend.tracing import Scope, decompose
from abstract_graph._context import GraphContext
from abstract_graph._graph import Graph


class _LoweringContext(GraphContext):
    """Records only constants and ops that `target` has kernels for, and decomposes the rest."""

    def __init__(self, target: ImmediateContext) -> None:
        super().__init__()
        self._target = target
        self.kernels: dict[Signature, Kernel | None] = {}

    def add_node(self, signature: Signature, inputs: Handles) -> Handles:
        if signature not in self.kernels:
            self.kernels[signature] = self._target.kernel(signature)
        if self.kernels[signature] is None and signature.op.name != "constant":
            return decompose(self, signature, inputs, f"{self._target.name} has no kernel for it")
        return super().add_node(signature, inputs)


def lower(
    function: AbstractFunction, specs: tuple[TensorSpec, ...], target: ImmediateContext
) -> tuple[Graph, dict[Signature, Kernel | None]]:
    """A graph with no symbols, calls or missing kernels, and the kernel for each of its nodes.

    Every op is inferred again, so sizes that do not fit raise what they would raise eagerly.
    """
    context = _LoweringContext(target)
    with Scope(None, context):
        context.graph.outputs = function.inline(tuple(map(context.add_parameter, specs)))
    return context.graph, context.kernels
