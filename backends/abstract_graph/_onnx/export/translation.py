"""Writing a region of the IR into the graph that a builder has open."""

from __future__ import annotations

import os
from collections.abc import Sequence

from abstract_api.backend import ir
from abstract_api.backend.tracing import SourceLine
from abstract_graph._onnx.export.builder import Builder, Expr
from abstract_graph._onnx.export.carriers import rounded
from abstract_graph._onnx.export.rule_table import Use, find_rule
from abstract_graph._onnx.export.sizes import size
from abstract_graph._onnx.export.target import steps_to_export


def _place(source: SourceLine | None) -> str:
    """A line, without the folders of the machine that traced it."""
    return str(source and source._replace(file=os.path.basename(source.file)))


def translate(builder: Builder, region: ir.Region, inputs: Sequence[Expr]) -> list[Expr]:
    """The outputs of `region` for these inputs. Both are in their carrier dtypes."""
    steps = steps_to_export(region)
    for (a, b), source in region.equalities.items():
        builder.origin = f"the op at {_place(source)}"
        equal = size(builder, a).equals(size(builder, b))
        wanted = "two sizes to be equal" if "?" in f"{a}{b}" else f"{a} == {b}"
        builder.expect(equal, f"{builder.origin} needs {wanted}")
    values = dict(zip(region.parameters, inputs, strict=True))
    for step in steps:
        builder.origin = f"{step.op.name} at {_place(step.source)}"
        rule = find_rule(step.signature)
        assert rule is not None
        use = Use(builder, step.signature, step.regions)
        results = rule.emit(use, *(values[x] for x in step.inputs), **step.params)
        for value, x in zip(step.outputs, results if step.op.multiple else [results], strict=True):
            values[value] = x if rule.exact else rounded(x, value.dtype)
    return [values[value] for value in region.outputs]
