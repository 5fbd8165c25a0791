"""A function as a whole model: its inputs, its outputs and the names of its dimensions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from onnx import ModelProto, helper

from abstract_api import Dim, __version__
from abstract_api.backend import AbstractFunction, DType, TensorSpec, dtypes as dt, ir
from abstract_api.backend.tracing import Equality, SourceLine, is_symbol
from abstract_graph._onnx.export import rules  # noqa: F401 - it fills the rule table
from abstract_graph._onnx.export.builder import Builder
from abstract_graph._onnx.export.carriers import carrier
from abstract_graph._onnx.export.expr import Expr
from abstract_graph._onnx.export.interface import check_specs, checked_names, checked_opset, declare
from abstract_graph._onnx.export.sizes import size
from abstract_graph._onnx.export.target import OnnxTarget
from abstract_graph._onnx.export.translation import translate


def export(
    function: AbstractFunction,
    assumed: Mapping[Equality, SourceLine],
    opset: int,
    input_names: Sequence[str] | None,
    output_names: Sequence[str] | None,
) -> ModelProto:
    """The model that computes `function`, and fails on sizes other than those `assumed`."""
    check_specs(function)
    opsets = [helper.make_opsetid("", checked_opset(opset))]
    input_names, output_names = checked_names(function, input_names, output_names)
    builder = Builder({*input_names, *output_names}, opsets[0].version)
    specs = function.input_specs
    inputs = [Expr(builder, n, dtype) for n, dtype in zip(input_names, _dtypes(specs), strict=True)]
    _bind_symbols(builder, inputs, specs)

    carried = [x.cast(carrier(x.dtype)) for x in inputs]
    region = ir.lower(function, specs, OnnxTarget())
    region.equalities.update(assumed)
    results = translate(builder, region, carried)
    builder.origin = "output"
    pairs = zip(results, _dtypes(function.output_specs), strict=True)
    builder.finish([x.cast(dtype) for x, dtype in pairs], output_names)

    declared = declare([*input_names, *output_names], [*specs, *function.output_specs])
    model = helper.make_model(
        helper.make_graph([], function.name, declared[: len(specs)], declared[len(specs) :]),
        ir_version=helper.find_min_ir_version_for(opsets),
        opset_imports=opsets,
        producer_name="abstract_api",
        producer_version=__version__,
    )
    builder.write(model.graph)  # In place, as `make_model` would copy the weights.
    return model


def _dtypes(specs: Sequence[TensorSpec]) -> list[DType]:
    return [dt.real_dtype(spec.dtype) for spec in specs]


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
