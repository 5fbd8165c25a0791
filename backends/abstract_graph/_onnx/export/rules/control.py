"""Control flow, as If and Loop. A subgraph reads its inputs from the graphs around it."""

from __future__ import annotations

from functools import partial

from abstract_api import Dim
from abstract_api.backend import AbstractFunction, TensorSpec, dtypes as dt
from abstract_graph._onnx.export.carriers import carrier
from abstract_graph._onnx.export.expr import Expr
from abstract_graph._onnx.export.rule_table import Use, lowers
from abstract_graph._onnx.export.rules.indexing import flip
from abstract_graph._onnx.export.sizes import Shape, expect_no_negative, reshape, size
from abstract_graph._onnx.export.translation import translate


def _packed_shape(spec: TensorSpec) -> Shape:
    return (*spec.shape, 2) if spec.dtype in dt.COMPLEX else spec.shape


@lowers("cond", exact=True)
def _cond(use: Use, pred: Expr, *inputs: Expr, **_: object) -> list[Expr]:
    builder, signature, regions = use.builder, use.signature, use.step.regions
    branches = (
        partial(translate, builder, regions[name], inputs) for name in ("if_true", "if_false")
    )
    return builder.branch(pred, [carrier(spec.dtype) for spec in signature.outputs], *branches)


@lowers("while_loop", exact=True)
def _while_loop(use: Use, *inputs: Expr, **_: object) -> list[Expr]:
    count = len(use.signature.outputs)

    def run(name: str, *carry: Expr) -> list[Expr]:
        return translate(use.builder, use.step.regions[name], [*carry, *inputs[count:]])

    return use.builder.loop(
        lambda *carry: run("condition", *carry)[0], partial(run, "body"), *inputs[:count]
    )


@lowers("scan", exact=True)
def _scan(
    use: Use,
    *inputs: Expr,
    body: AbstractFunction,
    carries: int,
    sequences: int,
    length: int | Dim,
    reverse: bool,
) -> list[Expr]:
    """A Loop, as Scan can neither run zero times nor do without a sequence."""
    builder, signature, regions = use.builder, use.signature, use.step.regions
    end = carries + sequences
    expect_no_negative(builder, [length])
    trips = size(builder, length)

    def step(trip: Expr, going: Expr, *carry: Expr) -> list[Expr]:
        position = trips - 1 - trip if reverse else trip
        items = [xs.op("Gather", position) for xs in inputs[carries:end]]
        return [going, *translate(builder, regions["body"], [*carry, *items, *inputs[end:]])]

    state = [(carrier(spec.dtype), len(_packed_shape(spec))) for spec in signature.inputs[:carries]]
    graph = builder.subgraph(step, (dt.int64, 0), (dt.bool, 0), *state)
    results = builder.node(
        "Loop",
        [trips, builder.constant(True, dt.bool), *inputs[:carries]],
        [carrier(spec.dtype) for spec in signature.outputs],
        body=graph,
    )
    # After no trip at all, a runtime cannot know the shape of what would have been stacked.
    pairs = zip(results[carries:], signature.outputs[carries:], strict=True)
    stacks = [reshape(ys, _packed_shape(spec)) for ys, spec in pairs]
    return [*results[:carries], *(flip(ys, [0]) if reverse else ys for ys in stacks)]
