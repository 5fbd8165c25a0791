"""Reducing a function to the ops that have rules, or saying which op stands in the way."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from abstract_api import Dim
from abstract_api.backend import AbstractFunction, Handles, Signature, TensorSpec
from abstract_api.backend.tracing import Scope, decompose, restoring_scope, user_line
from abstract_api.errors import TracingError, UnsupportedError
from abstract_graph._context import GraphContext
from abstract_graph._graph import Graph, Node
from abstract_graph._onnx.export.rule_table import find_rule, is_complex

# These only prepare the operands of the op that the user wrote.
_INCIDENTAL = ("astype", "constant", "full")


class _Flattening(GraphContext):
    """Decomposes each op that has no rule. One that cannot be stays, as it may prove unused."""

    def __init__(self) -> None:
        super().__init__()
        self.composites: dict[Node, str] = {}
        """The op that each node is a part of, if it is of one."""

    def add_node(self, signature: Signature, inputs: Handles) -> Handles:
        op, start = signature.op, len(self.graph.nodes)
        is_call = bool(signature.functions)
        if find_rule(signature) or not op.decomposition or (is_complex(signature) and not is_call):
            return super().add_node(signature, inputs)
        try:
            outputs = decompose(self, signature, inputs, "ONNX has no such op")
        except TracingError as error:
            raise UnsupportedError(
                f"to_onnx: cannot export {op.name} on {signature.dtype}, traced at {user_line()}: "
                "it needs its sizes now. Trace the function with fixed sizes."
            ) from error
        if not is_call:
            self.composites.update(dict.fromkeys(self.graph.nodes[start:], op.name))
        return outputs

    def refusal(self, lacking: Sequence[Node]) -> UnsupportedError:
        node = min(lacking, key=lambda n: (n.type in _INCIDENTAL, not n.signature.op.capability))
        subject = f"{node.type} on {node.signature.dtype}"
        if node.type == "astype":
            subject += f" to {node.signature.outputs[0].dtype}"
        if node in self.composites:
            subject += f", a part of {self.composites[node]}"
        lack = "complex arithmetic" if is_complex(node.signature) else "op that computes it"
        return UnsupportedError(
            f"to_onnx: cannot export {subject}, traced at {node.source}: ONNX has no {lack}. Do "
            "this step outside the exported function."
        )


@restoring_scope
def flatten(
    function: AbstractFunction, specs: Sequence[TensorSpec], symbols: Iterable[Dim]
) -> Graph:
    """The function for inputs of these specs, as nodes that have rules and that an output needs."""
    context = _Flattening()
    context.dimensions.update(symbols)
    with Scope(None, context):
        outputs = function.inline(tuple(map(context.add_parameter, specs)))
    # A model has no effect but its outputs, so this drops more than an optimiser may.
    needed, live = set(outputs), []
    for node in reversed(context.graph.nodes):
        if not needed.isdisjoint(node.outputs):
            live.append(node)
            needed.update(node.inputs)
    live.reverse()
    if lacking := [node for node in live if find_rule(node.signature) is None]:
        raise context.refusal(lacking)
    return replace(context.graph, nodes=live, outputs=outputs)
