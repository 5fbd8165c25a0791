"""`while_loop`: repeating a function for as long as another says so."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from abstract_api import tree
from abstract_api._array import namespace as xp
from abstract_api._array.define.op import device_of
from abstract_api._array.define.rules import Lanes
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.consuming import Consuming
from abstract_api._core.interfaces import FUNCTION, AbstractFunction
from abstract_api._core.op_record import RegionInputs, Signature
from abstract_api._core.specs import TensorSpec
from abstract_api._dispatch.immediate import ImmediateContext, ImmediateTensorHandle, Kernel
from abstract_api._dispatch.laziness import evaluating
from abstract_api._dispatch.scope import restoring_scope
from abstract_api._transforms.autodiff.maybe_zero import always_carried, certain, filled
from abstract_api._transforms.base.dependencies import dependencies_of, looped, reached_by
from abstract_api._transforms.base.disable import runs_in_python
from abstract_api._transforms.base.higher_order import AnyDerivatives, Pullback, Tensors
from abstract_api._transforms.base.leaves import function_name
from abstract_api._transforms.base.wrapping import innermost
from abstract_api._transforms.control.carry import Carry, spread_carry
from abstract_api._transforms.control.cond import PREDICATE, cond, predicate, readable
from abstract_api._transforms.control.define import check_alike, higher_order, inline, results_of
from abstract_api._transforms.control.loop_reversal import LoopReversal
from abstract_api._transforms.control.subgraph_rules import (
    always_has_tangent,
    batch_of,
    by_lane,
    jvp_of,
    masked_lanes,
    present,
)
from abstract_api._transforms.control.subgraphs import Subgraphs
from abstract_api.rtti import cast

_CONDITION = "while_loop: the result of `cond_fun`"


@restoring_scope
def while_loop(
    cond_fun: Callable[[Any], Any], body_fun: Callable[[Any], Any], init_val: Any
) -> Any:
    """Start with the tree `init_val`, and apply `body_fun` to it for as long as `cond_fun` holds.

    The tree keeps its structure, shapes and dtypes. Inside `jit`, `grad` keeps 33 copies of it,
    and computes the steps between those again.
    """
    return loop_from(Carry("while_loop", init_val), cond_fun, body_fun)


def loop_from(carry: Carry, cond_fun: Callable[[Any], Any], body_fun: Callable[[Any], Any]) -> Any:
    """`while_loop`, whose errors name the loop that `carry` was made for."""
    names, init_val = (function_name(cond_fun), function_name(body_fun)), carry.init
    if runs_in_python(device := device_of(tree.leaves(init_val))):
        with device:
            return _in_python(cond_fun, body_fun, carry)

    with Subgraphs(carry.name, init_val) as subgraphs:
        body, results, _ = carry.trace(subgraphs, lambda value, _: (body_fun(value), None))
        with subgraphs.trace(carry.leaves) as (condition, given):
            pred = predicate(_CONDITION, cond_fun(carry.structure.unflatten(given)))
            pred = xp.astype(pred, dt.bool, copy=False)
        functions, constants = subgraphs.finish(
            (condition, names[0], [pred]), (body, names[1], results), beside=carry.leaves
        )
    carry.check_devices(functions[1])
    inputs = *carry.tensors(subgraphs.device), *constants
    outputs = WHILE_LOOP.run(subgraphs.device, *inputs, condition=functions[0], body=functions[1])
    return carry.structure.unflatten(outputs)


def repeat_while(going: Callable[[Any], Tensor], step: Callable[[Any], Any], value: Any) -> Any:
    """`while_loop`, for the library's own functions. Eagerly it needs no trace at each call."""
    while goes := readable(going(value)):
        value = step(value)
    return while_loop(going, step, value) if goes is None else value


def _in_python(cond_fun: Callable[[Any], Any], body_fun: Callable[[Any], Any], carry: Carry) -> Any:
    device = device_of(carry.leaves)
    values = carry.tensors(device)
    while True:
        current = carry.structure.unflatten(values)
        pred = predicate(_CONDITION, cond_fun(current))
        going = readable(pred)
        if going is None and _holds_anywhere(pred):
            # It goes on until every lane of a vmap, and every part, has finished.
            values = tree.leaves(cond(pred, body_fun, lambda value: value, current))
        elif going:
            found = carry.step(lambda value: (body_fun(value), None), values, False)
            values = carry.tensors(device) if found is None else list(map(xp.asarray, found[0]))
        else:
            return current


def _holds_anywhere(pred: Tensor) -> bool:
    handle = cast(innermost(pred.handle).value(_CONDITION), ImmediateTensorHandle)
    return any(np.any(part) for part in handle.part_handles())


def _infer(
    *specs: TensorSpec, condition: AbstractFunction, body: AbstractFunction
) -> Sequence[TensorSpec]:
    check_alike("the condition and a bool scalar", results_of(condition, specs), [PREDICATE])
    carry = specs[: len(body.output_specs)]
    check_alike("the carries", carry, results_of(body, specs))
    return carry


def _regions(signature: Signature) -> dict[str, RegionInputs]:
    specs = signature.inputs
    return {"condition": RegionInputs(specs), "body": RegionInputs(specs, len(signature.outputs))}


def _drive(signature: Signature, context: ImmediateContext) -> Kernel:
    count = len(signature.outputs)

    def run(arrays: list[Any]) -> Any:
        condition = signature.compile_region("condition", context).consume
        # Nothing else here holds the carry, so the body may write to it.
        constants, body = arrays[count:], None
        while context.to_numpy(condition(arrays[:])[0]):
            # Reading the condition evaluates only what that depends on.
            body = body or evaluating(
                context.evaluate, signature.compile_region("body", context).consume
            )
            arrays[:] = *body(arrays), *constants
        return tuple(arrays[:count])

    return Consuming(run)


def _unrolled(*inputs: Tensor, condition: AbstractFunction, body: AbstractFunction) -> Any:
    count = len(body.output_specs)
    return _in_python(
        lambda carry: inline(*carry, *inputs[count:], function=condition)[0],
        lambda carry: inline(*carry, *inputs[count:], function=body),
        Carry("while_loop", list(inputs[:count])),
    )


def _dependencies(
    by_gradient: bool, *, condition: AbstractFunction, body: AbstractFunction
) -> list[int]:
    # The condition decides how often each carry changes.
    (deciding,) = dependencies_of(by_gradient, function=condition)
    each_step = [own | deciding for own in dependencies_of(by_gradient, function=body)]
    return looped(each_step, len(each_step), len(body.input_specs))


def _jvp(
    inputs: Tensors,
    tangents: AnyDerivatives,
    *,
    condition: AbstractFunction,
    body: AbstractFunction,
) -> Any:
    needed = reached_by(_dependencies(True, condition=condition, body=body), present(tangents))
    count = len(needed)
    others = certain(tangents[count:])
    sure = always_carried(tangents[:count], lambda sure: always_has_tangent(body, sure + others))

    def going(carry: Any) -> Tensor:
        return inline(*carry[0], *inputs[count:], function=condition)[0]

    def step(carry: Any) -> Any:
        outputs, found = jvp_of(body, [*carry[0], *inputs[count:]], [*carry[1], *tangents[count:]])
        return outputs, filled(found, outputs, needed, sure)

    init = list(inputs[:count])
    return while_loop(going, step, (init, filled(tangents[:count], init, needed, sure)))


def _vjp(inputs: Tensors, wanted: Sequence[bool], **attrs: Any) -> tuple[Tensors, Pullback]:
    dependencies = _dependencies(True, **attrs)
    return LoopReversal(while_loop, inputs, wanted, dependencies, **attrs).value_and_pullback()


def _batch(lanes: Lanes) -> Any:
    condition, body = lanes.params["condition"], lanes.params["body"]
    needed = reached_by(_dependencies(False, **lanes.params), lanes.batched)
    lanes = spread_carry(lanes, needed)
    (diverges,) = reached_by(dependencies_of(False, function=condition), lanes.batched)
    init = list(lanes.inputs[: len(needed)])

    def at(carry: Tensors, others: Lanes = lanes) -> Lanes:
        return others._replace(inputs=[*carry, *others.inputs[len(needed) :]])

    def going(others: Lanes) -> Tensor:
        return batch_of(condition, others, [diverges])[0]

    if not diverges:
        return while_loop(lambda c: going(at(c)), lambda c: batch_of(body, at(c), needed), init)

    def step(state: tuple[Tensor, Tensors]) -> tuple[Tensor, Tensors]:
        mask, carry = state
        running = masked_lanes(at(carry), mask, body, condition)
        stepped = batch_of(body, running, needed)
        kept = [by_lane(mask, new, old) for new, old in zip(stepped, carry, strict=True)]
        return mask & going(at(stepped, running)), kept

    return while_loop(lambda state: xp.any(state[0]), step, (going(lanes), init))[1]


WHILE_LOOP = higher_order(
    "while_loop",
    "*inputs",
    {"condition": FUNCTION, "body": FUNCTION},
    "body",
    _infer,
    driver=_drive,
    loops=True,
    branches=True,
    regions=_regions,
    unrolled=_unrolled,
    value_and_jvp=_jvp,
    value_and_vjp=_vjp,
    batch=_batch,
    dependencies=_dependencies,
)
