"""Writing a region of the IR into the graph that a builder has open."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from abstract_api.backend import AbstractFunction, DType, Handles, TensorSpec, dtypes as dt, ir
from abstract_api.backend.tracing import SourceLine, dispatch, on_behalf_of
from abstract_graph._onnx.export import ranges
from abstract_graph._onnx.export.builder import Builder
from abstract_graph._onnx.export.carriers import Complex, carrier, packed, parts, rounded, widened
from abstract_graph._onnx.export.expr import Expr
from abstract_graph._onnx.export.rule_table import Use
from abstract_graph._onnx.export.sizes import size
from abstract_graph._onnx.export.target import OnnxTarget, Task, plan


def _place(source: SourceLine | None) -> str:
    """A line, without the folders of the machine that traced it."""
    return str(source and source._replace(file=os.path.basename(source.file)))


def translate(builder: Builder, region: ir.Region, inputs: Sequence[Expr]) -> list[Expr]:
    """The outputs of `region` for these inputs. Both are in their carrier dtypes."""
    tasks = plan(region)
    for (a, b), source in region.equalities.items():
        builder.origin = f"the op at {_place(source)}"
        equal = size(builder, a).equals(size(builder, b))
        wanted = "two sizes to be equal" if "?" in f"{a}{b}" else f"{a} == {b}"
        builder.expect(equal, f"{builder.origin} needs {wanted}")
    given = dict(zip(region.parameters, inputs, strict=True))
    bounds = {
        v: x.range if v.dtype in dt.FLOATING else ranges.any_of(v.dtype) for v, x in given.items()
    }
    for step in region.steps:
        found = ranges.infer(step, [bounds[value] for value in step.inputs])
        bounds.update(zip(step.outputs, found, strict=True))
    values = {value: _unpacked(x, value.dtype) for value, x in given.items()}
    for task in tasks:
        builder.origin = f"{task.step.op.name} at {_place(task.step.source)}"
        results = _apply(builder, task, [values[value] for value in task.inputs])
        for value, x in zip(task.step.outputs, results, strict=True):
            if isinstance(x, Expr):
                is_rounded = task.rule.exact and x.dtype is carrier(value.dtype)
                x = x if is_rounded else rounded(x, value.dtype)
                x.range = bounds[value]
            values[value] = x
    return [packed(values[value]) for value in region.outputs]


def _unpacked(x: Expr, dtype: DType) -> Expr | Complex:
    return parts(x) if dtype in dt.COMPLEX else x


def _apply(builder: Builder, task: Task, inputs: list[Expr | Complex]) -> list[Any]:
    step, use = task.step, Use(builder, task.step, task.wanted)
    if step.op.regions:
        pairs = zip(
            task.rule.emit(use, *map(packed, inputs), **task.params), step.outputs, strict=True
        )
        return [_unpacked(x, value.dtype) for x, value in pairs]
    if not task.rule.half:
        inputs = [widened(x) if isinstance(x, Expr) else x for x in inputs]
    results = task.rule.emit(use, *inputs, **task.params)
    return results if step.op.multiple else [results]


class _OneOp(AbstractFunction):
    def __init__(self, step: ir.Step) -> None:
        super().__init__(step.op.name, step.signature.inputs, step.signature.outputs)
        self._step = step

    def infer(self, specs: tuple[TensorSpec, ...]) -> tuple[TensorSpec, ...]:
        return self.output_specs

    def inline(self, inputs: Handles) -> Handles:
        return dispatch(self._step.op, inputs, self._step.signature.attrs)


def decomposed(use: Use, *inputs: Expr) -> list[Expr]:
    """The results of the op by its decomposition, for a rule that cannot serve these inputs."""
    step = use.step
    with on_behalf_of(step.source):
        region = ir.lower(_OneOp(step), target=OnnxTarget(without=step.op))
    carried = [x.cast(carrier(v.dtype)) for x, v in zip(inputs, step.inputs, strict=True)]
    return translate(use.builder, region, carried)


def guarded(use: Use, holds: Expr, results: Sequence[Expr], *inputs: Expr) -> list[Expr]:
    """The op's first `results` if the 0-d `holds` is true, and otherwise its decomposition's."""

    def careful() -> list[Expr]:
        return [y.cast(x.dtype) for x, y in zip(results, decomposed(use, *inputs), strict=False)]

    found = use.builder.branch(holds, [x.dtype for x in results], lambda: results, careful)
    for x, y in zip(results, found, strict=True):
        y.inexact = x.inexact
    return found
