"""Removing nodes whose results nothing uses."""

from dataclasses import replace

from abstract_graph._graph import Graph


def remove_dead_code(graph: Graph) -> Graph:
    """`graph` without unused pure nodes. One that may raise stays, as it would raise eagerly."""
    needed = set(graph.outputs)
    kept = []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs) or not node.signature.is_pure:
            kept.append(node)
            needed.update(node.inputs)
    return replace(graph, nodes=kept[::-1])
