"""Reading a whole model, from a file, bytes or a `ModelProto`."""

from __future__ import annotations

import os
import stat
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from abstract_api.errors import ArgumentError, FormatError, UnsupportedError
from abstract_api.interop._onnx import limits
from abstract_api.interop._onnx.graph import Model, all_nodes
from abstract_api.interop._onnx.reading import protos
from abstract_api.interop._onnx.reading.inlining import Inliner
from abstract_api.interop._onnx.reading.schemas import Definitions
from abstract_api.interop._onnx.reading.tensors import TensorReader

_SHAPE_OPERANDS = {"ConstantOfShape": 0, "Expand": 1, "Tile": 1, "Reshape": 1, "Resize": 3}


def read_model(
    source: Any, is_built_in: Callable[[str], bool], is_supplied: Callable[[str], bool]
) -> Model:
    """The model as plain data. Ops that are neither built in nor supplied may be expanded."""
    path = None
    if isinstance(source, str | os.PathLike):
        path = os.path.expanduser(os.fsdecode(source))
    elif not isinstance(source, onnx.ModelProto | bytes):
        raise ArgumentError(
            f"from_onnx: takes a path, a ModelProto or its bytes, not a {type(source).__name__}"
        )
    try:
        proto = source if isinstance(source, onnx.ModelProto) else _parsed(path, source)
        return _model(proto, TensorReader(path), is_built_in, is_supplied)
    except RecursionError:
        cause = f"subgraphs and functions nest over {limits.MAX_DEPTH} deep, the limit"
    except FormatError as error:
        cause = str(error)
    where = "the ONNX model" if path is None else f"{path!r} as an ONNX model"
    raise FormatError(f"cannot read {where}: {cause}")


def _parsed(path: str | None, data: Any) -> onnx.ModelProto:
    if path is not None:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise FormatError("it is not a regular file")
        if status.st_size > limits.MAX_FILE_BYTES:
            raise FormatError("it is over 2 GiB, beyond which weights must be external data")
        with open(path, "rb") as file:
            data = file.read()
    try:
        return onnx.load_model_from_string(data)
    except (DecodeError, UnicodeDecodeError):
        raise FormatError("it is cut short, corrupt, nested too deep, or of another kind") from None


def _model(
    proto: onnx.ModelProto,
    tensors: TensorReader,
    is_built_in: Callable[[str], bool],
    is_supplied: Callable[[str], bool],
) -> Model:
    opsets = protos.opsets_of(proto.opset_import)
    if not proto.graph.output or not opsets:
        lacking = "opset" if proto.graph.output else "graph with outputs"
        raise FormatError(f"it has no {lacking}, so it may be cut short or of another kind")
    functions = {
        (protos.domain_of(f.domain), f.name, f.overload): protos.read_function(f, tensors)
        for f in proto.functions
    }
    if len(functions) < len(proto.functions):
        raise FormatError("two functions have the same name")
    newest = max(each.get("", 0) for each in [opsets, *(f.opsets for f in functions.values())])
    if newest > limits.NEWEST_OPSET:
        raise UnsupportedError(
            f"from_onnx: the model has opset {newest}, and the newest that the importer knows is "
            f"{limits.NEWEST_OPSET}. Export it with an older one."
        )
    if newest > onnx.defs.onnx_opset_version():
        raise UnsupportedError(
            f"from_onnx: the model has opset {newest}, which onnx {onnx.__version__} does not "
            "know: `pip install --upgrade onnx`"
        )
    inputs, outputs = (
        tuple(protos.read_port(value.name, value.type) for value in side)
        for side in (proto.graph.input, proto.graph.output)
    )
    inliner = Inliner(functions, Definitions(proto), is_built_in, is_supplied)
    graph = inliner.main_graph(protos.read_graph(proto.graph, tensors), opsets)
    name = protos.text(proto.graph.name)
    model = Model(name, opsets, inputs, outputs, graph, inliner.initializers, inliner.constants)
    _check_constant_shapes(model)
    return model


def _check_constant_shapes(model: Model) -> None:
    """Hold the shapes that nodes are given to the same limit as those that are declared."""
    arrays = model.initializers | model.constants
    for node in all_nodes(model.graph):
        if (position := _SHAPE_OPERANDS.get(node.op)) is not None:
            for name in node.inputs[position : position + 1]:
                if name in arrays and arrays[name].dtype == np.int64:
                    sizes = arrays[name].reshape(-1)[: limits.MAX_RANK + 1].tolist()
                    if node.op == "Reshape":
                        sizes = [1 if n == -1 else n for n in sizes]
                    limits.declared_count(f"the result of {node}", sizes)
