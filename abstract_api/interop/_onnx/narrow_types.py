"""Follows the values of 8-bit floats and 4-bit integers through a graph, before it runs.

Tensors hold such values in a wider dtype, so an op that must round to one is told by an attribute.
"""

from __future__ import annotations

from typing import Any

from abstract_api._core.host import HostArray
from abstract_api.errors import UnsupportedError
from abstract_api.interop._onnx.element_types import CODES, NAMES, NARROW
from abstract_api.interop._onnx.graph import Graph, Model, Node

_KEEPING = {
    *("Concat", "Expand", "Flatten", "Gather", "Identity", "Pad", "Reshape", "Slice", "Split"),
    *("Squeeze", "Tile", "Transpose", "Unsqueeze"),
}
_WIDENING = {"Cast", "CastLike", "DequantizeLinear", "IsInf", "IsNaN", "Shape", "Size"}


def widened_model(model: Model) -> tuple[Model, set[str]]:
    """The model with only our dtypes in its arrays, and the names of those that were narrower."""
    types: dict[str, str] = {}

    copies: dict[int, HostArray] = {}  # A function's constant is one array under many names.

    def widened(arrays: dict[str, HostArray]) -> dict[str, HostArray]:
        narrow = {name: x for name, x in arrays.items() if x.dtype.name in NARROW}
        for name, x in narrow.items():
            types[name] = x.dtype.name
            if id(x) not in copies:
                copies[id(x)] = x.astype(NARROW[x.dtype.name].holder.numpy)
        return arrays | {name: copies[id(x)] for name, x in narrow.items()}

    initializers, constants = widened(model.initializers), widened(model.constants)
    graph = _annotated_graph(model.graph, types)
    return model._replace(graph=graph, initializers=initializers, constants=constants), set(types)


def _annotated_graph(graph: Graph, types: dict[str, str]) -> Graph:
    nodes = tuple(_annotated(node, types) for node in graph.nodes)
    for name in graph.outputs:
        if name in types:
            raise UnsupportedError(
                f"from_onnx: the output {name!r:.120} is of {types[name]}, which tensors cannot be"
            )
    return graph._replace(nodes=nodes)


def _annotated(node: Node, types: dict[str, str]) -> Node:
    attributes: dict[str, Any] = {
        name: _annotated_graph(value, types) if isinstance(value, Graph) else value
        for name, value in node.attributes.items()
    }
    node = node._replace(attributes=attributes)
    given = [types.get(name) for name in (*node.inputs, "", "", "")]
    result = None
    if node.op == "CastLike" and given[1]:
        attributes["to"] = CODES[given[1]]
        node = node._replace(op="Cast", inputs=node.inputs[:1])
    if node.op == "Cast":
        result = NAMES.get(attributes.get("to", 0))
    elif node.op == "QuantizeLinear":
        if given[2]:
            attributes["output_dtype"] = CODES[given[2]]
        result = NAMES.get(attributes.get("output_dtype", 0))
    elif node.op in _KEEPING:
        result = given[0]
    elif node.op not in _WIDENING and any(given):
        raise UnsupportedError(f"from_onnx: {node} cannot take {next(filter(None, given))}")
    if result in NARROW:
        types.update(dict.fromkeys(filter(None, node.outputs), result))
    return node
