"""Removing nodes whose results nothing uses."""

from dataclasses import replace

from abstract_api.backend import Effect
from abstract_graph._graph import Graph


def remove_dead_code(graph: Graph) -> Graph:
    """`graph` without unused pure nodes. One that may raise stays, as it would raise eagerly."""
    needed = set(graph.outputs)
    kept = []
    for node in reversed(graph.nodes):
        if node.signature.op.effect is not Effect.PURE or not needed.isdisjoint(node.outputs):
            kept.append(node)
            needed.update(node.inputs)
    return replace(graph, nodes=kept[::-1])
