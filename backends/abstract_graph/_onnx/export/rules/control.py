"""Control flow, as If and Loop. A subgraph reads its inputs from the graphs around it."""

from __future__ import annotations

from functools import partial

from abstract_api import Dim
from abstract_api.backend import AbstractFunction, TensorSpec, dtypes as dt
from abstract_graph._onnx.export.builder import Value
from abstract_graph._onnx.export.carriers import carrier
from abstract_graph._onnx.export.rule_table import Use, lowers
from abstract_graph._onnx.export.rules.indexing import flip
from abstract_graph._onnx.export.sizes import expect_no_negative, reshape, size
from abstract_graph._onnx.export.translation import translate


@lowers("cond", exact=True)
def _cond(
    use: Use, pred: Value, *inputs: Value, if_true: AbstractFunction, if_false: AbstractFunction
) -> list[Value]:
    builder, signature = use
    branches = (
        partial(translate, builder, function, signature.inputs[1:], inputs)
        for function in (if_true, if_false)
    )
    return builder.branch(pred, [carrier(spec.dtype) for spec in signature.outputs], *branches)


@lowers("while_loop", exact=True)
def _while_loop(
    use: Use, *inputs: Value, condition: AbstractFunction, body: AbstractFunction
) -> list[Value]:
    builder, signature = use
    count = len(signature.outputs)

    def apply(function: AbstractFunction, *carry: Value) -> list[Value]:
        return translate(builder, function, signature.inputs, [*carry, *inputs[count:]])

    return builder.loop(
        lambda *carry: apply(condition, *carry)[0], partial(apply, body), *inputs[:count]
    )


@lowers("scan", exact=True)
def _scan(
    use: Use,
    *inputs: Value,
    body: AbstractFunction,
    carries: int,
    sequences: int,
    length: int | Dim,
    reverse: bool,
) -> list[Value]:
    """A Loop, as Scan can neither run zero times nor do without a sequence."""
    builder, signature = use
    end = carries + sequences
    specs = list(signature.inputs)
    specs[carries:end] = [TensorSpec(spec.shape[1:], spec.dtype) for spec in specs[carries:end]]
    expect_no_negative(builder, [length])
    trips = size(builder, length)

    def step(trip: Value, going: Value, *carry: Value) -> list[Value]:
        position = trips - 1 - trip if reverse else trip
        items = [xs.op("Gather", position) for xs in inputs[carries:end]]
        return [going, *translate(builder, body, specs, [*carry, *items, *inputs[end:]])]

    state = [(carrier(spec.dtype), len(spec.shape)) for spec in specs[:carries]]
    graph = builder.subgraph(step, (dt.int64, 0), (dt.bool, 0), *state)
    results = builder.node(
        "Loop",
        [trips, builder.constant(True, dt.bool), *inputs[:carries]],
        [carrier(spec.dtype) for spec in signature.outputs],
        body=graph,
    )
    # After no trip at all, a runtime cannot know the shape of what would have been stacked.
    pairs = zip(results[carries:], signature.outputs[carries:], strict=True)
    stacks = [reshape(ys, spec.shape) for ys, spec in pairs]
    return [*results[:carries], *(flip(ys, [0]) if reverse else ys for ys in stacks)]
