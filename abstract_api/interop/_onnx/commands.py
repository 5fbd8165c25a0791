"""What `abstract-api inspect` and `abstract-api convert` do with an ONNX file."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator, Mapping

from abstract_api._core.interfaces import AbstractFunction
from abstract_api._core.specs import TensorSpec
from abstract_api._transforms.jit.function import TracedFunction
from abstract_api._transforms.jit.trace import trace
from abstract_api.errors import ArgumentError, TracingError, UnsupportedError
from abstract_api.interop._onnx import importer
from abstract_api.interop._onnx.element_types import OURS
from abstract_api.interop._onnx.graph import Graph, Port, all_nodes
from abstract_api.rtti import cast


def describe_onnx(path: str, nodes: bool) -> Iterator[str]:
    """A model's signature, how much it holds, and the ops that stand in the way of importing it."""
    model = importer.read(path, {})
    yield f"{path}: an ONNX model, {os.path.getsize(path):,} bytes"
    yield f"graph: {model.name}"
    yield "opsets: " + ", ".join(f"{name or 'ai.onnx'} {n}" for name, n in model.opsets.items())
    inputs = [port for port in model.inputs if port.name not in model.initializers]
    for title, ports in [("inputs", inputs), ("outputs", list(model.outputs))]:
        yield f"{title}: {len(ports)}"
        yield from (f"  {port}" for port in ports)
    for title, arrays in [("initializers", model.initializers), ("constants", model.constants)]:
        size, count = (sum(getattr(x, n) for x in arrays.values()) for n in ("nbytes", "size"))
        yield f"{title}: {len(arrays):,} ({count:,} values, {size:,} bytes)"
    counts = Counter(node.op for node in all_nodes(model.graph))
    yield f"nodes: {counts.total():,}"
    yield from (f"  {op}: {count:,}" for op, count in counts.most_common())
    yield f"missing ops: {', '.join(sorted(importer.missing_ops(model, {}))) or 'none'}"
    if nodes:
        yield ""
        yield from _listing(model.graph, "")


def _listing(graph: Graph, indent: str) -> Iterator[str]:
    for node in graph.nodes:
        plain = {k: v for k, v in node.attributes.items() if not isinstance(v, Graph)}
        arguments = [*node.inputs, *(f"{name}={value!r:.60}" for name, value in plain.items())]
        yield f"{indent}{', '.join(node.outputs)} = {node.op}({', '.join(arguments)})"
        for name, value in node.attributes.items():
            if isinstance(value, Graph):
                yield f"{indent}  {name}({', '.join(value.inputs)}):"
                yield from _listing(value, indent + "    ")
    yield f"{indent}return {', '.join(graph.outputs)}"


def traced_onnx(path: str, sizes: Mapping[str, int]) -> AbstractFunction:
    """The graph of a model, with its weights as constants, and its names of sizes and values.

    The symbolic sizes that are in `sizes` are fixed.
    """
    model = importer.read(path, {})
    module = importer.module_of(model, {})
    inputs = [port for port in model.inputs if port.name not in model.initializers]
    for port in (*inputs, *model.outputs):
        if port.containers or (port in inputs and (port.shape is None or port.dtype is None)):
            raise UnsupportedError(
                f"convert: a graph file takes and gives tensors of a known rank, not {port}"
            )
    named = sorted({n for port in inputs for n in port.shape or () if isinstance(n, str)})
    if unknown := sizes.keys() - named:
        raise ArgumentError(f"convert: the inputs have no size {min(unknown)!r}, only {named}")

    def spec(port: Port) -> TensorSpec:
        shape = [sizes.get(n, n) if isinstance(n, str) else n for n in port.shape or ()]
        return TensorSpec(shape, OURS[port.dtype or ""])

    def call(*tensors: object) -> object:
        return module(*tensors)

    call.__name__ = model.name or "model"
    try:
        function = cast(trace(call, *map(spec, inputs)), TracedFunction)
    except TracingError as error:
        where = "".join(f" ({note})" for note in getattr(error, "__notes__", [])[:1])
        fixing = ". `--size NAME=N` fixes a size." if set(named) - sizes.keys() else ""
        raise TracingError(
            f"convert: this model cannot become a graph file, though ab.interop.from_onnx may run "
            f"it eagerly: {error}{where}{fixing}"
        ) from error
    function.set_names(port.name for port in (*inputs, *model.outputs))
    return function
