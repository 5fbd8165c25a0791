"""What the standard says of an op: its operands, its attributes, and any function defining it."""

from __future__ import annotations

import functools
from typing import Any, TypeAlias

import onnx
from onnx import defs, helper

from abstract_api.errors import FormatError
from abstract_api.interop._onnx.reading.protos import (
    Attribute,
    Call,
    Function,
    read_attribute,
    read_function,
)
from abstract_api.interop._onnx.reading.tensors import TensorReader

_Schema: TypeAlias = Any
"""An `OpSchema`, whose type stubs lack much of it."""
_FIRST_WITH_BROADCASTING = 7


@functools.lru_cache(maxsize=1024)
def schema_of(domain: str, op_type: str, opset: int) -> _Schema | None:
    try:
        return defs.get_schema(op_type, opset, domain)
    except defs.SchemaError:
        return None


def is_obsolete(call: Call, schema: _Schema, opset: int) -> bool:
    """Whether this is an early form of an op, whose meaning has changed since."""
    if call.domain or opset >= _FIRST_WITH_BROADCASTING:
        return call.op_type == "Scan" and opset == 8
    later = defs.get_schema(call.op_type, _FIRST_WITH_BROADCASTING)
    return bool(later.since_version != schema.since_version)


def check_call(what: str, call: Call, attributes: dict[str, Attribute], schema: _Schema) -> None:
    """Raise unless the node has the operands and the attributes that its op takes."""
    for side, names, least, most in [
        ("inputs", call.inputs, schema.min_input, schema.max_input),
        ("outputs", call.outputs, schema.min_output, schema.max_output),
    ]:
        if not least <= len(names) <= most:
            raise FormatError(f"{what} cannot have {len(names)} {side}")
    formal = schema.inputs
    for position, name in enumerate(call.inputs):
        if not name:
            operand = formal[min(position, len(formal) - 1)]
            # Exporters leave out Resize's roi and scales, though opset 11 asks for empty tensors.
            if operand.option != operand.option.Optional and (call.op_type, position) not in [
                ("Resize", 1),
                ("Resize", 2),
            ]:
                raise FormatError(f"{what} lacks its input {operand.name}")
    declared = schema.attributes
    for name, attribute in attributes.items():
        if name not in declared:
            raise FormatError(f"{what} has the unknown attribute {name!r:.80}")
        if attribute.kind != int(declared[name].type):
            raise FormatError(f"the attribute {name} of {what} must be {declared[name].type.name}")
    for name, expected in declared.items():
        if expected.required and name not in attributes:
            raise FormatError(f"{what} lacks its attribute {name}")


class Definitions:
    """The functions by which the standard defines some ops in terms of others."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._model = model

    def function(self, call: Call, schema: _Schema, opset: int) -> Function | None:
        """The body of an op. None if it has none, or that depends on types that are not known."""
        if versions := [v for v in schema.function_opset_versions if v <= opset]:
            data = schema.get_function_with_opset_version(max(versions))
        elif versions := [
            v for v in schema.context_dependent_function_opset_versions if v <= opset
        ]:
            nodes, types = self._inferred
            node = nodes.get((call.op_type, call.inputs, call.outputs))
            if node is None or not all(name in types for name in call.inputs if name):
                return None
            given = [types.get(name, onnx.TypeProto()).SerializeToString() for name in call.inputs]
            try:
                data = schema.get_context_dependent_function_with_opset_version(
                    max(versions), node.SerializeToString(), given
                )
            except (RuntimeError, ValueError, onnx.shape_inference.InferenceError) as error:
                raise FormatError(
                    f"a {call.op_type} node does not fit its definition: {str(error)!r:.200}"
                ) from None
        else:
            return None
        tensors = TensorReader(None)
        function = read_function(onnx.FunctionProto.FromString(data), tensors)
        defaults = {
            name: read_attribute(attribute.default_value, tensors)
            for name, attribute in schema.attributes.items()
            if attribute.default_value.type
        }
        return function._replace(defaults=defaults) if function.body.calls else None

    @functools.cached_property
    def _inferred(self) -> tuple[dict[object, onnx.NodeProto], dict[str, onnx.TypeProto]]:
        """The nodes of the main graph, and the types of its values as far as onnx can tell."""
        graph = self._model.graph
        inputs = {value.name: value for value in graph.input}
        for tensor in graph.initializer:  # The weights themselves would be copied twice.
            value = helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
            inputs.setdefault(tensor.name, value)
        outline = helper.make_model(
            helper.make_graph(graph.node, "", [*inputs.values()], [], value_info=graph.value_info),
            opset_imports=self._model.opset_import,
        )
        try:
            inferred = onnx.shape_inference.infer_shapes(outline).graph
        except (RuntimeError, ValueError, onnx.shape_inference.InferenceError):
            inferred = outline.graph
        nodes: dict[object, onnx.NodeProto] = {
            (node.op_type, tuple(node.input), tuple(node.output)): node for node in graph.node
        }
        values = [*inferred.input, *inferred.value_info]
        return nodes, {value.name: value.type for value in values if value.type.ByteSize()}
