"""Writing a function's ops into the graph that a builder has open."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

from abstract_api.backend import AbstractFunction, TensorSpec
from abstract_api.backend.tracing import Equality, SourceLine, is_symbol
from abstract_graph._graph import Node
from abstract_graph._onnx.export.builder import Builder, Value
from abstract_graph._onnx.export.carriers import rounded
from abstract_graph._onnx.export.flattening import flatten
from abstract_graph._onnx.export.rule_table import Use, find_rule
from abstract_graph._onnx.export.sizes import size


def _place(source: SourceLine) -> str:
    """A line, without the folders of the machine that traced it."""
    return str(source._replace(file=os.path.basename(source.file)))


def translate(
    builder: Builder,
    function: AbstractFunction,
    specs: Sequence[TensorSpec],
    inputs: Sequence[Value],
    assumed: Mapping[Equality, SourceLine] | None = None,
) -> list[Value]:
    """The outputs of `function` for inputs of these specs. Values are in their carriers.

    `assumed` is what the function needs of its sizes, if no caller's graph has recorded that.
    """
    graph = flatten(function, specs, filter(is_symbol, builder.sizes))
    for (a, b), source in {**graph.equalities, **(assumed or {})}.items():
        builder.origin = f"the op at {_place(source)}"
        equal = size(builder, a).equals(size(builder, b))
        wanted = "two sizes to be equal" if "?" in f"{a}{b}" else f"{a} == {b}"
        builder.expect(equal, f"{builder.origin} needs {wanted}")
    values: dict[object, Value] = dict(zip(graph.parameters, inputs, strict=True))
    for node in graph.nodes:
        builder.origin = f"{node.type} at {_place(node.source)}"
        results = _emit(builder, node, [values[handle] for handle in node.inputs])
        values.update(zip(node.outputs, results, strict=True))
    return [values[handle] for handle in graph.outputs]


def _emit(builder: Builder, node: Node, inputs: list[Value]) -> list[Value]:
    signature = node.signature
    rule = find_rule(signature)
    assert rule is not None
    results = rule.emit(Use(builder, signature), *inputs, **signature.params)
    pairs = zip(results if signature.op.multiple else [results], signature.outputs, strict=True)
    return [x if rule.exact else rounded(x, spec.dtype) for x, spec in pairs]
