"""Describing a function as a document."""

from __future__ import annotations

import os
from typing import Any

from abstract_api.backend import OPS, AbstractFunction, HostArray, TensorSpec, dtypes
from abstract_api.backend.tracing import SourceLine, record
from abstract_api.errors import FormatError
from abstract_api.rtti import cast, dyn_cast
from abstract_graph._files import limits
from abstract_graph._files.convention import encode_convention
from abstract_graph._files.values import Encoder
from abstract_graph._function import RecordedFunction
from abstract_graph._view import Operation


def write_document(
    function: RecordedFunction, flat: bool = False
) -> tuple[dict[str, Any], list[HostArray]]:
    """The document for `function`, and the arrays that it refers to by number.

    A `flat` one has no calling convention.
    """
    writer = _Writer()
    writer.function(function)
    values, convention = writer.values, None if flat else function.convention
    trees = convention and encode_convention(convention, values)
    document = {
        "format": limits.FORMAT,
        "version": limits.VERSION,
        "convention": trees,
        "functions": writer.functions,
        "dims": values.dims,
        "arrays": [
            {"dtype": dtypes.as_dtype(array.dtype).name, "shape": array.shape}
            for array in values.arrays
        ],
        "sources": [
            {"file": file, "line": line, "gradient_of": of} for file, line, of in writer.sources
        ],
    }
    return document, values.arrays


class _Writer:
    def __init__(self) -> None:
        self.values = Encoder()
        self.functions: list[Any] = []
        self.sources: dict[SourceLine, int] = {}
        self._numbers: dict[AbstractFunction, int] = {}
        self._depth = 0

    def function(self, function: AbstractFunction) -> int:
        """The number of `function`, which is listed after those that it holds."""
        if function not in self._numbers:
            limits.check(self._depth, limits.FUNCTION_DEPTH, "the nesting of functions")
            self._depth += 1
            recorded = dyn_cast(function, RecordedFunction) or record(function)
            self.functions.append(self._describe(cast(recorded, RecordedFunction)))
            self._depth -= 1
            self._numbers[function] = len(self._numbers)
        return self._numbers[function]

    def _describe(self, function: RecordedFunction) -> dict[str, Any]:
        outputs = zip(function.output_names, function.outputs, strict=True)
        return {
            "name": function.name,
            "inputs": [self._input(value.name, value.spec) for value in function.inputs],
            "operations": list(map(self._operation, function.operations)),
            "outputs": [{"name": name, "value": value.name} for name, value in outputs],
            "equalities": [
                {"sizes": self.values.encode(sizes), "source": self._source(source)}
                for sizes, source in function.graph.equalities.items()
            ],
        }

    def _input(self, name: str, spec: TensorSpec) -> dict[str, Any]:
        return {"name": name, "dtype": spec.dtype.name, "shape": self.values.encode(spec.shape)}

    def _operation(self, operation: Operation) -> dict[str, Any]:
        if OPS.get(operation.type) is not operation.signature.op:
            raise FormatError(f"the op {operation.type!r} is neither the library's nor a plugin's")
        encode = self.values.encode
        return {
            "name": operation.name,
            "op": operation.type,
            "inputs": [value.name for value in operation.inputs],
            "outputs": len(operation.outputs),
            "attrs": {name: encode(x, self.function) for name, x in operation.attrs.items()},
            "source": self._source(operation.source),
        }

    def _source(self, source: SourceLine) -> int:
        # The folders would tell where the author works, and differ from machine to machine.
        line = SourceLine(os.path.basename(source.file), source.line or 0, source.gradient_of)
        return self.sources.setdefault(line, len(self.sources))
