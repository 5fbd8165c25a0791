"""Graphs and functions as they are written, in Python's own types."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import onnx
from onnx import AttributeProto

from abstract_api._core.host import HostArray
from abstract_api.errors import FormatError
from abstract_api.interop._onnx.graph import Port
from abstract_api.interop._onnx.limits import declared_count
from abstract_api.interop._onnx.reading.tensors import TensorReader, type_name

_UNKNOWN_SIZES = {"", "?", "*", "-1", "None", "unk", "unknown"}
"""What exporters write for a size that they do not know. Two such sizes need not be equal."""


class Reference(NamedTuple):
    """An attribute that takes the value of an attribute of the enclosing function."""

    name: str


class Attribute(NamedTuple):
    kind: int
    """Its `AttributeProto.type`."""
    value: Any


class Call(NamedTuple):
    """A node, which may be an op or a function."""

    domain: str
    op_type: str
    overload: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Attribute | Reference]
    name: str


class Body(NamedTuple):
    """A graph, or the inside of a function."""

    inputs: tuple[str, ...]
    calls: list[Call]
    outputs: tuple[str, ...]
    initializers: dict[str, HostArray]


class Function(NamedTuple):
    body: Body
    defaults: dict[str, Attribute]
    opsets: dict[str, int]


def text(name: str | bytes) -> str:
    # protobuf hands over bytes in place of a string that it cannot decode.
    if isinstance(name, bytes):
        raise FormatError(f"the name {name!r:.80} is not UTF-8")
    return name


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else text(name)


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {domain_of(entry.domain): entry.version for entry in imports}


def read_graph(graph: onnx.GraphProto, tensors: TensorReader) -> Body:
    arrays = [(text(t.name), tensors.dense(t)) for t in graph.initializer]
    arrays += [(text(t.values.name), tensors.sparse(t)) for t in graph.sparse_initializer]
    initializers = dict(arrays)
    if len(initializers) < len(arrays):
        raise FormatError(f"two initializers of the graph {graph.name!r:.80} have the same name")
    inputs, outputs = (tuple(text(v.name) for v in side) for side in (graph.input, graph.output))
    return Body(inputs, [_call(node, tensors) for node in graph.node], outputs, initializers)


def read_function(function: onnx.FunctionProto, tensors: TensorReader) -> Function:
    inputs, outputs = tuple(map(text, function.input)), tuple(map(text, function.output))
    body = Body(inputs, [_call(node, tensors) for node in function.node], outputs, {})
    defaults = {text(a.name): read_attribute(a, tensors) for a in function.attribute_proto}
    return Function(body, defaults, opsets_of(function.opset_import))


def _call(node: onnx.NodeProto, tensors: TensorReader) -> Call:
    attributes: dict[str, Attribute | Reference] = {
        text(a.name): Reference(a.ref_attr_name) if a.ref_attr_name else read_attribute(a, tensors)
        for a in node.attribute
    }
    if len(attributes) < len(node.attribute):
        raise FormatError(f"a {node.op_type!r:.80} node has the same attribute twice")
    inputs, outputs = tuple(map(text, node.input)), tuple(map(text, node.output))
    kind = domain_of(node.domain), text(node.op_type), text(node.overload)
    return Call(*kind, inputs, outputs, attributes, text(node.name))


def read_attribute(attribute: AttributeProto, tensors: TensorReader) -> Attribute:
    def string(data: bytes) -> str:
        return data.decode("utf-8", "surrogateescape")

    value: Any
    match attribute.type:
        case AttributeProto.FLOAT:
            value = attribute.f
        case AttributeProto.INT:
            value = attribute.i
        case AttributeProto.STRING:
            value = string(attribute.s)
        case AttributeProto.TENSOR:
            value = tensors.dense(attribute.t)
        case AttributeProto.SPARSE_TENSOR:
            value = tensors.sparse(attribute.sparse_tensor)
        case AttributeProto.GRAPH:
            value = read_graph(attribute.g, tensors)
        case AttributeProto.TYPE_PROTO:
            value = tuple(read_port(attribute.name, attribute.tp))
        case AttributeProto.FLOATS:
            value = tuple(attribute.floats)
        case AttributeProto.INTS:
            value = tuple(attribute.ints)
        case AttributeProto.STRINGS:
            value = tuple(map(string, attribute.strings))
        case AttributeProto.TENSORS:
            value = tuple(map(tensors.dense, attribute.tensors))
        case _:
            raise FormatError(
                f"the attribute {attribute.name!r:.80} has the type {attribute.type}, which no "
                "op takes"
            )
    return Attribute(attribute.type, value)


def _declared_size(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else None
    return None if dim.dim_param in _UNKNOWN_SIZES else text(dim.dim_param)


def read_port(name: str, declared: onnx.TypeProto) -> Port:
    what, containers = f"the value {name!r:.120}", []
    while (kind := declared.WhichOneof("value")) in ("sequence_type", "optional_type"):
        containers.append(kind.removesuffix("_type"))
        declared = getattr(declared, kind).elem_type
    if kind != "tensor_type":
        return Port(text(name), tuple(containers), kind and kind.removesuffix("_type"), None)
    tensor, shape = declared.tensor_type, None
    if tensor.HasField("shape"):
        shape = tuple(map(_declared_size, tensor.shape.dim))
        declared_count(what, [n if isinstance(n, int) else 1 for n in shape])
    dtype = type_name(what, tensor.elem_type) if tensor.elem_type else None
    return Port(text(name), tuple(containers), dtype, shape)
