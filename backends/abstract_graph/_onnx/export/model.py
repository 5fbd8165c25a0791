"""A function as a whole model: its inputs, its outputs and the names of its dimensions."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

from onnx import ModelProto, ValueInfoProto, helper

from abstract_api import Dim, __version__
from abstract_api.backend import AbstractFunction, TensorSpec, dtypes as dt, ir
from abstract_api.backend.tracing import Equality, SourceLine, is_symbol
from abstract_api.errors import UnsupportedError
from abstract_graph._onnx.export import rules  # noqa: F401 - it fills the rule table
from abstract_graph._onnx.export.builder import Builder, Expr, element_type
from abstract_graph._onnx.export.carriers import carrier
from abstract_graph._onnx.export.sizes import size
from abstract_graph._onnx.export.target import OnnxTarget
from abstract_graph._onnx.export.translation import translate

# The first with bitwise ops and a scatter that takes maxima. Runtimes refuse what is too new.
_OPSET, _IR_VERSION = 18, 8


def export(function: AbstractFunction, assumed: Mapping[Equality, SourceLine]) -> ModelProto:
    """The model that computes `function`, and fails on sizes other than those `assumed`."""
    _check_interface(function)
    input_names, output_names = function.input_names, function.output_names
    builder = Builder({*input_names, *output_names})
    specs = function.input_specs
    inputs = [Expr(builder, n, spec.dtype) for n, spec in zip(input_names, specs, strict=True)]
    _bind_symbols(builder, inputs, specs)

    carried = [x.cast(carrier(x.dtype)) for x in inputs]
    region = ir.lower(function, specs, OnnxTarget())
    region.equalities.update(assumed)
    results = translate(builder, region, carried)
    builder.origin = "output"
    pairs = zip(results, function.output_specs, strict=True)
    builder.finish([x.cast(spec.dtype) for x, spec in pairs], output_names)

    declared = _declare([*input_names, *output_names], [*specs, *function.output_specs])
    return helper.make_model(
        builder.main_graph(function.name, declared[: len(specs)], declared[len(specs) :]),
        ir_version=_IR_VERSION,
        opset_imports=[helper.make_opsetid("", _OPSET)],
        producer_name="abstract_api",
        producer_version=__version__,
    )


def _check_interface(function: AbstractFunction) -> None:
    fault = f"to_onnx: cannot export {function.name}"
    if not function.output_specs:
        raise UnsupportedError(f"{fault}: it returns no tensor, and a model needs an output.")
    shapes = map(str, (*function.input_specs, *function.output_specs))
    for text in (function.name, *function.input_names, *function.output_names, *shapes):
        if text != text.encode(errors="replace").decode():
            raise UnsupportedError(f"to_onnx: ONNX names are UTF-8, which cannot hold {text!r}")
    for name, spec in zip(function.input_names, function.input_specs, strict=True):
        if spec.shape is None:
            raise UnsupportedError(
                f"{fault}: the input {name} is {spec}, and ONNX needs its rank. Give the spec a "
                "shape, with None for each size that varies."
            )
        if spec.dtype in dt.COMPLEX:
            raise UnsupportedError(
                f"{fault}: the input {name} is {spec}, and ONNX has no complex arithmetic. Pass "
                "the real and imaginary parts as two tensors, and compute with those."
            )


def _bind_symbols(builder: Builder, inputs: Sequence[Expr], specs: Sequence[TensorSpec]) -> None:
    """Read each symbol where it first occurs, and check the other places: runtimes do not."""
    others = []
    for x, spec in zip(inputs, specs, strict=True):
        symbolic = [(axis, n) for axis, n in enumerate(spec.shape) if isinstance(n, Dim)]
        for axis, n in symbolic:
            actual = x.shape().op("Gather", axis)
            if is_symbol(n) and n not in builder.sizes:
                builder.sizes[n] = actual
            else:
                others.append((actual, n, f"axis {axis} of {x.name} must be {n}"))
    for actual, n, message in others:
        builder.expect(actual.equals(size(builder, n)), message)


def _declare(names: Sequence[str], specs: Sequence[TensorSpec]) -> list[ValueInfoProto]:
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
            name, element_type(spec.dtype), [labels.get(n, n) for n in spec.shape]
        )
        for name, spec in zip(names, specs, strict=True)
    ]
