"""The steps from an ONNX file to a module."""

from __future__ import annotations

from typing import Any

import numpy as np

from abstract_api._array import namespace as xp
from abstract_api._array.tensor import Tensor
from abstract_api._core.host import HostArray
from abstract_api._support.printable import printable
from abstract_api.errors import FormatError, UnsupportedError
from abstract_api.interop._imported import ImportedModule, Ops, imported_module, refuse_missing_ops
from abstract_api.interop._onnx.element_types import OURS
from abstract_api.interop._onnx.graph import Model, all_nodes, names_read
from abstract_api.interop._onnx.narrow_types import widened_model
from abstract_api.interop._onnx.ops import OPS, supplied_function
from abstract_api.interop._onnx.parameters import sort_initializers
from abstract_api.interop._onnx.patterns import with_composites
from abstract_api.interop._onnx.program import OnnxProgram


def read(source: Any, ops: Ops) -> Model:
    """The model in a file or a proto."""
    try:
        import onnx  # noqa: F401
    except ImportError as error:
        raise UnsupportedError(
            "from_onnx: onnx is not installed: `pip install onnx`, or install this package with "
            "its [onnx] extra"
        ) from error
    from abstract_api.interop._onnx.reading.model import read_model

    return read_model(source, OPS.__contains__, lambda op: bool(supplied_function(ops, op)))


def missing_ops(model: Model, ops: Ops) -> set[str]:
    """The ops of a model that are neither ours nor among `ops`."""
    used = {node.op for node in all_nodes(model.graph)}
    ours = {op for op in used if op in OPS and not op.startswith("fused.")}
    return {op for op in used - ours if supplied_function(ops, op) is None}


def module_of(model: Model, ops: Ops) -> ImportedModule:
    """The module of a model, with its parameters on the current device."""
    refuse_missing_ops("from_onnx", missing_ops(model, ops))
    _check_nodes(model, ops)
    _check_types(model)
    model, narrow = widened_model(model)
    model = with_composites(model, lambda op: bool(supplied_function(ops, op)))
    leaves, frozen = sort_initializers(model, narrow)

    graph = model.graph
    read_names = set(graph.outputs).union(graph.inputs, *map(names_read, graph.nodes))
    read_names.difference_update(leaves)
    arrays = model.initializers | model.constants
    constants = {name: array for name, array in arrays.items() if name in read_names}
    inputs = tuple(sorted(model.inputs, key=lambda port: port.name in arrays))
    program = OnnxProgram(model.name, inputs, model.outputs, graph, constants, ops)
    factors = {x for node in all_nodes(graph) if node.op == "MatMul" for x in node.inputs[1:]}
    parameters = {name: _parameter(arrays[name], name in factors) for name in leaves}
    return imported_module("from_onnx", program, parameters, frozen)


def _parameter(array: HostArray, is_right_factor: bool) -> Tensor:
    """A weight on the current device. A product of few rows is quickest with dense columns."""
    if is_right_factor and array.ndim == 2:
        return xp.asarray(np.ascontiguousarray(array.T)).T
    return xp.asarray(array)


def _check_nodes(model: Model, ops: Ops) -> None:
    for node in all_nodes(model.graph):
        if supplied_function(ops, node.op) is None:
            op = OPS[node.op]
            if op.attributes is not None and (unknown := node.attributes.keys() - op.attributes):
                raise UnsupportedError(
                    f"from_onnx: the importer lacks the attribute {min(unknown)!r:.80} of {node}. "
                    f"Supply the op, as in ops={{{node.op!r}: function}}."
                )
            if len(node.inputs) > op.most_inputs:
                raise FormatError(f"from_onnx: {node} cannot have {len(node.inputs)} inputs")


def _check_types(model: Model) -> None:
    declared = [(port.name, port.dtype) for port in (*model.inputs, *model.outputs)]
    arrays = model.initializers | model.constants
    strings = [(name, "string") for name, array in arrays.items() if array.dtype == object]
    for name, dtype in (*declared, *strings):
        if dtype is not None and dtype not in OURS:
            raise UnsupportedError(
                printable(f"from_onnx: {name!r:.120} is of {dtype}, which tensors cannot be")
            )
