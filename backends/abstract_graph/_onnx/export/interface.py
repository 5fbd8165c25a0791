"""The interface of a model: its opset, and the names and types of its inputs and outputs."""

from __future__ import annotations

import itertools
import numbers
from collections import Counter
from collections.abc import Sequence

from onnx import ValueInfoProto, defs, helper

from abstract_api import Dim
from abstract_api.backend import AbstractFunction, TensorSpec, dtypes as dt
from abstract_api.backend.tracing import is_symbol
from abstract_api.errors import ArgumentError, UnsupportedError
from abstract_graph._onnx.export.expr import element_type

# Before this one, Reshape cannot give a size of 0.
_OLDEST_OPSET = 14


def checked_opset(opset: object) -> int:
    """The argument `opset`."""
    newest = defs.onnx_opset_version()
    if not isinstance(opset, numbers.Integral) or not _OLDEST_OPSET <= int(opset) <= newest:
        raise ArgumentError(
            f"to_onnx: `opset` is an int from {_OLDEST_OPSET} to {newest}, the newest that the "
            f"installed onnx knows, and not {opset!r:.80}"
        )
    return int(opset)


def checked_names(
    function: AbstractFunction, inputs: object, outputs: object
) -> tuple[Sequence[str], Sequence[str]]:
    """The names of the inputs and of the outputs, where None stands for the function's own."""
    names = (
        _names("input", inputs, function.input_names),
        _names("output", outputs, function.output_names),
    )
    for name, count in Counter(itertools.chain(*names)).items():
        if count > 1:
            raise ArgumentError(
                f"to_onnx: {count} of the inputs and outputs would be called {name!r}. Give each "
                "a name of its own, with `input_names` and `output_names`."
            )
    shapes = map(str, (*function.input_specs, *function.output_specs))
    for text in (function.name, *names[0], *names[1], *shapes):
        if text != text.encode(errors="replace").decode():
            raise UnsupportedError(f"to_onnx: ONNX names are UTF-8, which cannot hold {text!r}")
    return names


def _names(kind: str, given: object, own: Sequence[str]) -> Sequence[str]:
    if given is None:
        return own
    if not isinstance(given, list | tuple) or not all(isinstance(x, str) and x for x in given):
        raise ArgumentError(
            f"to_onnx: `{kind}_names` is a list of non-empty strs, not {given!r:.80}"
        )
    if len(given) != len(own):
        raise ArgumentError(
            f"to_onnx: `{kind}_names` needs a name for each {kind}, which makes {len(own)} "
            f"({', '.join(own):.200}), and not {len(given)}"
        )
    return given


def check_specs(function: AbstractFunction) -> None:
    """Raise if no model can have the function's inputs and outputs."""
    fault = f"to_onnx: cannot export {function.name}"
    if not function.output_specs:
        raise UnsupportedError(f"{fault}: it returns no tensor, and a model needs an output.")
    for name, spec in zip(function.input_names, function.input_specs, strict=True):
        if spec.shape is None:
            raise UnsupportedError(
                f"{fault}: the input {name} is {spec}, and ONNX needs its rank. Give the spec a "
                "shape, with None for each size that varies."
            )


def declare(names: Sequence[str], specs: Sequence[TensorSpec]) -> list[ValueInfoProto]:
    """The types of inputs and outputs. Sizes share a name only if they are equal."""
    dims = dict.fromkeys(n for spec in specs for n in spec.shape or () if isinstance(n, Dim))
    texts = {str(n) for n in dims}
    spare = (name for i in itertools.count() if (name := f"size_{i}") not in texts)
    labels: dict[Dim, str] = {}
    for n in sorted(dims, key=is_symbol, reverse=True):
        anonymous = str(n) == "?" if is_symbol(n) else "?" in str(n)
        labels[n] = next(spare) if anonymous or str(n) in labels.values() else str(n)
    return [
        helper.make_tensor_value_info(
            name,
            element_type(dt.real_dtype(spec.dtype)),
            [labels.get(n, n) for n in spec.shape] + [2] * (spec.dtype in dt.COMPLEX),
        )
        for name, spec in zip(names, specs, strict=True)
    ]
