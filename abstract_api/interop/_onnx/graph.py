"""An ONNX model as plain data. Functions are inlined, and no two values have the same name."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from abstract_api._core.host import HostArray
from abstract_api._support.printable import printable


class Node(NamedTuple):
    """One op. An input or an output that is left out has the name ""."""

    op: str
    """As in "Conv" or, outside the standard domain, "com.microsoft.Gelu"."""
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]
    """Numbers, strings, NumPy arrays, graphs, and tuples of these."""
    opset: int
    name: str = ""

    def __str__(self) -> str:
        return printable(f"the {self.op:.80} node {self.name or self.outputs[0]!r:.120}")

    def subgraphs(self) -> list[Graph]:
        return [value for value in self.attributes.values() if isinstance(value, Graph)]


class Graph(NamedTuple):
    """Nodes in the order in which they run. They may use the values of the graphs around them."""

    inputs: tuple[str, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[str, ...]


class Port(NamedTuple):
    """What a model declares of an input or an output."""

    name: str
    containers: tuple[str, ...]
    """From the outside in, as in ("optional", "sequence"). A tensor has none."""
    dtype: str | None
    shape: tuple[int | str | None, ...] | None

    def __str__(self) -> str:
        sizes = ["..."] if self.shape is None else ["?" if n is None else n for n in self.shape]
        kind = "".join(f"{container} of " for container in self.containers)
        return printable(f"{self.name}: {kind}{self.dtype or '?'}[{', '.join(map(str, sizes))}]")


class Model(NamedTuple):
    """A whole model. The initializers of its subgraphs have joined those of the main graph."""

    name: str
    opsets: dict[str, int]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    graph: Graph
    initializers: dict[str, HostArray]
    constants: dict[str, HostArray]
    """The values of the Constant nodes, which are not in the graph."""


def all_nodes(graph: Graph) -> Iterator[Node]:
    """The nodes of a graph and of its subgraphs. Each comes after those inside it."""
    for node in graph.nodes:
        for subgraph in node.subgraphs():
            yield from all_nodes(subgraph)
        yield node


def names_read(node: Node) -> set[str]:
    """The inputs of a node, and every value that its subgraphs read."""
    names = set(node.inputs)
    for subgraph in node.subgraphs():
        names.update(subgraph.outputs, *map(names_read, subgraph.nodes))
    return names - {""}


def without_dead_nodes(graph: Graph) -> Graph:
    """The graph with only the nodes that its outputs need."""
    needed, kept = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if needed.intersection(node.outputs):
            needed |= names_read(node)
            kept.append(node)
    return graph._replace(nodes=tuple(reversed(kept)))
