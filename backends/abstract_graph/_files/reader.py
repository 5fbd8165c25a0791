"""Building a function from a document. Every operation is inferred again, as if it were traced."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from abstract_api.backend import OPS, AbstractTensorHandle, HostArray, OpRecord, TensorSpec, dtypes
from abstract_api.backend.tracing import Attrs, SourceLine, collect_equalities, on_behalf_of, unify
from abstract_api.errors import FormatError
from abstract_graph._files import limits
from abstract_graph._files.convention import decode_convention
from abstract_graph._files.schema import brief, entry, fields, typed, within
from abstract_graph._files.structure import FunctionEntry, OperationEntry, function_entries
from abstract_graph._files.values import Decoder, checked_size
from abstract_graph._function import RecordedFunction
from abstract_graph._recorder import Recorder
from abstract_graph._view import value_names


def version_of(document: Any) -> int:
    """The version of a document's format, which must be one that can be read."""
    if type(document) is not dict or document.get("format") != limits.FORMAT:
        raise FormatError(f"it is not a graph file: its `format` is not {limits.FORMAT!r}")
    version = typed(document.get("version"), int, "the version")
    if version > limits.VERSION:
        raise FormatError(
            f"its format is version {brief(version)}, which is newer than version "
            f"{limits.VERSION}, the last that this abstract_api knows. Upgrade to read it."
        )
    if version < 1:
        raise FormatError(f"there is no version {brief(version)} of the format")
    return version


def read_document(
    document: Any,
    read_arrays: Callable[[Sequence[TensorSpec]], Sequence[HostArray]],
    kind: type[RecordedFunction],
) -> RecordedFunction:
    """The function that a document describes. `read_arrays` gives the constants of these specs."""
    _, _, convention, functions, dims, arrays, sources = fields(
        document,
        "the document",
        format=str,
        version=int,
        convention=object,
        functions=list,
        dims=list,
        arrays=list,
        sources=list,
    )
    entries = function_entries(functions)
    with within("the constants"):
        specs = list(map(_array_spec, arrays))
    reader = _Reader(Decoder(read_arrays(specs), dims), list(map(_source, sources)), kind)
    for item in entries:
        with within(f"function {brief(item.name)}"):
            function = reader.function(item)
        reader.values.functions.append(function)
    if convention is not None:
        reader.values.functions.clear()
        with within("the calling convention"):
            function.convention = decode_convention(
                convention, reader.values, function.input_specs, function.output_specs
            )
    return function


def _array_spec(raw: Any) -> TensorSpec:
    dtype, shape = fields(raw, "an array", dtype=str, shape=list)
    sizes = [checked_size(typed(size, int, "a size")) for size in shape]
    return _checked_spec(TensorSpec(sizes, dtypes.as_dtype(dtype)))


def _checked_spec(spec: TensorSpec) -> TensorSpec:
    sizes = [checked_size(size) for size in spec.shape or ()]
    count = math.prod(size for size in sizes if isinstance(size, int) and size)
    limits.check(count, limits.ELEMENTS, "the number of elements of a tensor")
    return spec


def _source(raw: Any) -> SourceLine:
    file, line, gradient_of = fields(raw, "a source", file=str, line=int, gradient_of=object)
    return SourceLine(file, line, None if gradient_of is None else typed(gradient_of, str, "an op"))


class _Reader:
    def __init__(
        self, values: Decoder, sources: Sequence[SourceLine], kind: type[RecordedFunction]
    ) -> None:
        self._kind = kind
        self.values = values
        self._sources = sources
        self._checked: set[TensorSpec] = set()

    def function(self, function: FunctionEntry) -> RecordedFunction:
        context = Recorder()
        handles: dict[str, AbstractTensorHandle] = {}
        for name, dtype, shape in function.inputs:
            with within(f"input {brief(name)}"):
                sizes = (
                    None if shape is None else [*map(self.values.size, typed(shape, list, "it"))]
                )
                spec = _checked_spec(TensorSpec(sizes, dtypes.as_dtype(dtype)))
                handles[name] = context.add_parameter(spec)
        for sizes, source in function.equalities:
            with within("an equality"), on_behalf_of(entry(self._sources, source, "the source")):
                self._assume(context, *map(self.values.size, sizes))
        for operation in function.operations:
            with within(f"operation {brief(operation.name)}"):
                self._execute(context, operation, handles)
        outputs = [handles[value] for _, value in function.outputs]
        built = self._kind(function.name, context.finish(outputs))
        built.set_names(port[0] for port in [*function.inputs, *function.outputs])
        return built

    def _assume(self, context: Recorder, a: Any, b: Any) -> None:
        context.check_dimensions(f"{a} == {b}", (a, b))
        with collect_equalities() as undecided:
            if unify(a, b) is None:
                raise FormatError(f"{a} can never equal {b}")
        context.assume(undecided)

    def _execute(
        self, context: Recorder, operation: OperationEntry, handles: dict[str, AbstractTensorHandle]
    ) -> None:
        op = OPS[operation.op]
        attrs = _bind(op, {name: self.values.decode(x) for name, x in operation.attrs.items()})
        with on_behalf_of(entry(self._sources, operation.source, "the source")):
            outputs = context.execute(op, tuple([handles[x] for x in operation.inputs]), attrs)
        if len(outputs) != operation.outputs:
            raise FormatError(f"it has {len(outputs)} outputs, not {operation.outputs}")
        for handle in outputs:
            if handle.spec not in self._checked:
                self._checked.add(_checked_spec(handle.spec))
        context.graph.names[context.graph.nodes[-1]] = operation.name
        handles.update(zip(value_names(operation.name, len(outputs)), outputs, strict=True))


def _bind(op: OpRecord, values: dict[str, Any]) -> Attrs:
    if op is not OPS["constant"]:
        return op.bind(values)
    # Binding copies the array, and a small file can name one large array any number of times.
    if values.keys() != {"value"} or type(values["value"]) is not np.ndarray:
        raise FormatError("a constant has one attribute, `value`, which is an array")
    attrs = Attrs(values)
    attrs.key = None
    return attrs
