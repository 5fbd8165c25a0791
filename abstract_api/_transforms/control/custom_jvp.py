"""`custom_jvp`: giving a function a forward derivative of its own, which serves `grad` too."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any, Generic, TypeVar

from abstract_api._array import namespace as xp
from abstract_api._array.define.op import device_of, wrap
from abstract_api._array.define.rules import Lanes, or_zeros
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.attributes import INT
from abstract_api._core.interfaces import FUNCTION, AbstractFunction
from abstract_api._core.specs import TensorSpec
from abstract_api._dispatch.scope import restoring_scope
from abstract_api._dispatch.transform import TransformContext
from abstract_api._support.call_site import user_line
from abstract_api._transforms.autodiff.forward import ForwardContext
from abstract_api._transforms.autodiff.linearity import LinearTape
from abstract_api._transforms.autodiff.maybe_zero import plain
from abstract_api._transforms.autodiff.tape import Linearized, TapeContext
from abstract_api._transforms.base.dependencies import reached_by
from abstract_api._transforms.base.flat_tensors import shaped_like
from abstract_api._transforms.base.higher_order import AnyDerivatives, Pullback, Tensors
from abstract_api._transforms.base.leaves import function_name
from abstract_api._transforms.base.wrapping import DerivativeContext
from abstract_api._transforms.control.custom_rules import (
    MAX_ORDER,
    RuleCall,
    closure_dependencies,
    orders_left,
    refuse_closure,
    rule_dependencies,
    tracing_rules,
    transform_for_rules,
)
from abstract_api._transforms.control.define import check_alike, higher_order, inline, results_of
from abstract_api._transforms.control.subgraph_rules import batch_of, present
from abstract_api._transforms.control.subgraphs import Subgraphs
from abstract_api.errors import ArgumentError, UnsupportedError
from abstract_api.rtti import cast, isa

_R = TypeVar("_R")
_Rule = Callable[..., Tensors]
"""From the inputs and then their tangents, to the outputs and then theirs."""


class custom_jvp(Generic[_R]):
    """`fun`, with the derivative that `defjvp` gives it, in both modes and to any order.

    The arguments at `nondiff_argnums` get no derivative, and may be anything.
    """

    def __init__(self, fun: Callable[..., _R], nondiff_argnums: Sequence[int] = ()) -> None:
        functools.update_wrapper(self, fun, updated=())
        self._name = function_name(fun)
        self._fun = fun
        self._nondiff = nondiff_argnums
        self._jvp: Callable[..., Any] | None = None

    def defjvp(self, jvp: Callable[..., tuple[_R, Any]]) -> Callable[..., tuple[_R, Any]]:
        """`jvp(*nondiff_args, primals, tangents)` returns the result and its tangent.

        It must be linear in the tangents. It is given back, so this serves as a decorator.
        """
        function_name(jvp)
        self._jvp = jvp
        return jvp

    def __get__(self, instance: object, owner: object = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    @restoring_scope
    def __call__(self, *args: Any, **kwargs: Any) -> _R:
        call = _Call(self._jvp, self._name, self._fun, self._nondiff, args, kwargs)
        owner, passed = transform_for_rules(call.inputs)
        if owner is None:
            outputs = call.primal(*call.inputs)
        elif isa(owner, DerivativeContext):
            outputs = _differentiate(call, owner, passed)
        else:
            rule = call.rule if self._jvp and orders_left.get() else None
            outputs = _stage(self._name, call.inputs, call.primal, rule)
        return call.results.filled(outputs)  # type: ignore[no-any-return]


class _Call(RuleCall):
    def __init__(self, jvp: Any, *call: Any) -> None:
        super().__init__(*call)
        self._jvp = jvp

    def rule(self, *tensors: Tensor) -> Tensors:
        if self._jvp is None:
            raise ArgumentError(f"{self.name} has no derivative: call {self.name}.defjvp(jvp)")
        primals, tangents = _halves(tensors)
        given = self._arguments.filled(primals), self._arguments.tangents(tangents)
        pair = self._jvp(*self._fixed.values(), *given)
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise ArgumentError(f"the jvp of {self.name} must return a pair (result, tangent)")
        outputs, subject = (
            self.results_of_rule("jvp", pair[0]),
            f"the tangents from the jvp of {self.name}",
        )
        found = shaped_like(subject, self.results.tensors_in(subject, pair[1]), outputs)
        return [*outputs, *map(or_zeros, found, outputs)]


def _halves(values: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    return list(values[: len(values) // 2]), list(values[len(values) // 2 :])


def _transposed(
    rule: _Rule, inputs: Tensors, wanted: Sequence[bool]
) -> tuple[Linearized, Pullback]:
    """A run of the rule on a tape, which watches only the tangents, and the pullback from that."""
    run = Linearized(
        functools.partial(rule, *inputs),
        list(map(xp.zeros_like, inputs)),
        wanted,
        device_of(inputs),
        LinearTape,
    )
    return run, lambda cotangents: run.raw_vjp([*[None] * len(cotangents), *cotangents], keep=True)


def _differentiate(
    call: _Call, owner: DerivativeContext, passed: list[TransformContext]
) -> Tensors:
    """Run the rule as it is, so that it may read values."""
    inputs = tuple(x.handle for x in call.inputs)

    def checked(results: Tensors) -> tuple[Tensors, Tensors]:
        if any(each.owns(y.handle) for each in (owner, *passed) for y in results):
            refuse_closure(call.name)
        return _halves(results)

    if isa(owner, ForwardContext):
        primals, tangents = owner.split(inputs)
        outputs, found = checked(call.rule(*primals, *map(or_zeros, plain(tangents), primals)))
        pairs = zip(outputs, found, strict=True)
        return [wrap(owner.pair(y, t if y.dtype in dt.FLOATING else None)) for y, t in pairs]
    primals = [wrap(owner.unwrap(handle)) for handle in inputs]
    run, pullback = _transposed(call.rule, primals, list(map(owner.owns, inputs)))
    results = tuple(y.handle for y in checked(run.outputs)[0])
    return list(map(wrap, cast(owner, TapeContext).record(call.name, pullback, inputs, results)))


def _stage(
    name: str, inputs: Tensors, primal: Callable[..., Tensors], rule: _Rule | None
) -> Tensors:
    """Trace the function and its rule, and apply the op that holds them."""
    with Subgraphs("custom_jvp", inputs) as subgraphs:
        with subgraphs.trace(inputs) as (subgraph, given):
            parts = [(subgraph, name, primal(*given))]
        with tracing_rules():
            if rule is not None:
                with subgraphs.trace([*inputs, *inputs]) as (subgraph, given):
                    parts.append((subgraph, "jvp", rule(*given)))
        functions, captured = subgraphs.finish(*parts)
    attrs = dict(zip(("function", "rule"), functions, strict=False))
    return CUSTOM_JVP.run(subgraphs.device, *inputs, *captured, arguments=len(inputs), **attrs)


def _infer(
    *specs: TensorSpec, function: AbstractFunction, rule: AbstractFunction | None, arguments: int
) -> Sequence[TensorSpec]:
    results = results_of(function, specs)
    if not 0 <= arguments <= len(specs):
        raise ArgumentError("takes no more arguments than inputs")
    if rule is not None:
        found = results_of(rule, specs[:arguments] + specs)
        check_alike("the results of the function and its jvp", results * 2, found)
    return results


def _stored_rule(
    inputs: Tensors,
    wanted: Sequence[bool],
    *,
    function: AbstractFunction,
    rule: AbstractFunction | None,
    arguments: int,
) -> _Rule:
    outer = [*[False] * arguments, *wanted[arguments:]]
    if any(reached_by(closure_dependencies(function), outer)):
        refuse_closure(function.name)
    if rule is None:
        raise UnsupportedError(
            f"{user_line()}: the graph has no derivative for {function.name}. Either defjvp was "
            f"not called, or the rule cannot be traced, or this is beyond order {MAX_ORDER}. "
            "Take the derivative inside ab.jit or ab.vmap to find out."
        )
    return lambda *given: inline(*given, *inputs[arguments:], function=rule)


def _jvp(inputs: Tensors, tangents: AnyDerivatives, **attrs: Any) -> tuple[Tensors, AnyDerivatives]:
    primals, rule = inputs[: attrs["arguments"]], _stored_rule(inputs, present(tangents), **attrs)
    outputs, found = _halves(rule(*primals, *map(or_zeros, plain(tangents), primals)))
    return outputs, [t if t.dtype in dt.FLOATING else None for t in found]


def _vjp(inputs: Tensors, wanted: Sequence[bool], **attrs: Any) -> tuple[Tensors, Pullback]:
    count = attrs["arguments"]
    run, pullback = _transposed(
        _stored_rule(inputs, wanted, **attrs), inputs[:count], wanted[:count]
    )
    return _halves(run.outputs)[0], lambda gs: [*pullback(gs), *[None] * (len(inputs) - count)]


def _batch(lanes: Lanes) -> Tensors:
    function, rule, count = (lanes.params[name] for name in ("function", "rule", "arguments"))
    outer, every = lanes.inputs[count:], [True] * len(function.output_specs)

    def primal(*inputs: Tensor) -> Tensors:
        return batch_of(function, lanes._replace(inputs=[*inputs, *outer]), every)

    def jvp(*tensors: Tensor) -> Tensors:
        batched = [*lanes.batched[:count], *lanes.batched]
        return batch_of(rule, lanes._replace(inputs=[*tensors, *outer], batched=batched), every * 2)

    return _stage(function.name, lanes.inputs[:count], primal, jvp if rule else None)


# `rule` takes the first `arguments` inputs, their tangents and the other inputs. It gives the
# outputs and their tangents.
CUSTOM_JVP = higher_order(
    "custom_jvp",
    "*inputs",
    {"function": FUNCTION, "rule": FUNCTION.optional(), "arguments": INT},
    "function",
    _infer,
    decomposition=inline,
    value_and_jvp=_jvp,
    value_and_vjp=_vjp,
    batch=_batch,
    dependencies=rule_dependencies,
)
