"""`custom_vjp`: giving a function a gradient of its own."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any, Generic, NoReturn, TypeVar

from abstract_api._array import namespace as xp
from abstract_api._array.define.op import wrap
from abstract_api._array.define.rules import Lanes, or_zeros
from abstract_api._array.tensor import Tensor, stored_handle
from abstract_api._core.attributes import INT
from abstract_api._core.interfaces import FUNCTION, AbstractFunction, AbstractTensorHandle
from abstract_api._core.specs import TensorSpec
from abstract_api._dispatch.scope import Scope, restoring_scope
from abstract_api._dispatch.transform import PassThroughContext, TransformContext
from abstract_api._support.call_site import user_line
from abstract_api._transforms.autodiff.half_precision import rounded_like
from abstract_api._transforms.autodiff.maybe_zero import plain
from abstract_api._transforms.autodiff.tape import TapeContext
from abstract_api._transforms.base.dependencies import dependencies_of, reached_by
from abstract_api._transforms.base.flat_tensors import TreeTemplate, shaped_like
from abstract_api._transforms.base.higher_order import (
    AnyDerivatives,
    Derivatives,
    Pullback,
    Tensors,
)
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
from abstract_api._transforms.control.subgraph_rules import batch_of, by_lane
from abstract_api._transforms.control.subgraphs import Subgraphs
from abstract_api.errors import ArgumentError, UnsupportedError
from abstract_api.rtti import isa

_R = TypeVar("_R")


class custom_vjp(Generic[_R]):
    """`fun`, with the gradient that `defvjp` gives it.

    The arguments at `nondiff_argnums` get no gradient, and may be anything.
    """

    def __init__(self, fun: Callable[..., _R], nondiff_argnums: Sequence[int] = ()) -> None:
        functools.update_wrapper(self, fun, updated=())
        self._name = function_name(fun)
        self._fun = fun
        self._nondiff = nondiff_argnums
        self._fwd: Callable[..., Any] | None = None
        self._bwd: Callable[..., Any] | None = None

    def defvjp(self, fwd: Callable[..., tuple[_R, Any]], bwd: Callable[..., Any]) -> None:
        """`fwd` takes the arguments of the function, and returns its result and any residuals.

        `bwd(*nondiff_args, residuals, cotangent)` returns a tuple with a cotangent, or None, for
        each other argument.
        """
        function_name(fwd), function_name(bwd)
        self._fwd, self._bwd = fwd, bwd

    def __get__(self, instance: object, owner: object = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    @restoring_scope
    def __call__(self, *args: Any, **kwargs: Any) -> _R:
        call = _Call(self._fwd, self._bwd, self._name, self._fun, self._nondiff, args, kwargs)
        owner, passed = transform_for_rules(call.inputs)
        if owner is None:
            outputs = call.primal(*call.inputs)
        elif isa(owner, TapeContext):
            outputs = _record(call, owner, passed)
        elif isa(owner, DerivativeContext):
            _refuse_jvp(self._name)
        else:
            rules = (call.forward, call.backward) if self._fwd and orders_left.get() else None
            outputs = _stage(self._name, call.inputs, call.primal, rules)
        return call.results.filled(outputs)  # type: ignore[no-any-return]


class _Call(RuleCall):
    """One call, with `fwd` and `bwd` made to take and give flat lists of tensors."""

    def __init__(self, fwd: Any, bwd: Any, *call: Any) -> None:
        super().__init__(*call)
        self._fwd, self._bwd = fwd, bwd

    def forward(self, *inputs: Tensor) -> tuple[Tensors, Tensors]:
        if self._fwd is None:
            raise ArgumentError(f"{self.name} has no gradient: call {self.name}.defvjp(fwd, bwd)")
        pair = self._apply(self._fwd, inputs)
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise ArgumentError(f"the fwd of {self.name} must return a pair (result, residuals)")
        outputs = self.results_of_rule("fwd", pair[0])
        self._residuals, residuals = TreeTemplate.of(pair[1], self._device)
        return outputs, residuals

    def backward(self, residuals: Tensors, cotangents: Tensors) -> Derivatives:
        given = self._residuals.filled(residuals), self.results.filled(cotangents)
        found = self._bwd(*self._fixed.values(), *given)
        subject = f"the cotangents from the bwd of {self.name}"
        if not isinstance(found, tuple | list) or len(found) != len(self._varied):
            raise ArgumentError(
                f"{subject} must be a tuple of {len(self._varied)}, one for each argument, "
                f"not {found!r:.80}"
            )
        return shaped_like(subject, self._arguments.tensors_in(subject, tuple(found)), self.inputs)


class _ClosedTapeReader(PassThroughContext):
    """Lets a backward rule use the values of a closed tape, which it may have closed over."""

    def __init__(self, tape: TapeContext) -> None:
        super().__init__("bwd", tape.device)
        self._tape = tape

    def read_outer(self, tensor: Tensor) -> AbstractTensorHandle:
        if self._tape.owns(stored_handle(tensor)):
            tensor = wrap(self._tape.unwrap(stored_handle(tensor)))
        return super().read_outer(tensor)


def _record(call: _Call, tape: TapeContext, passed: list[TransformContext]) -> Tensors:
    """Put the rules on the tape as they are, so that they may read values."""
    inputs = tuple(x.handle for x in call.inputs)
    outputs, residuals = call.forward(*(wrap(tape.unwrap(handle)) for handle in inputs))
    results = tuple(y.handle for y in outputs)
    if any(owner.owns(handle) for owner in (tape, *passed) for handle in results):
        refuse_closure(call.name)
    kept = [tape.unwrap(x.handle) for x in residuals]
    shapes = tape.for_shapes(results)

    def pullback(cotangents: AnyDerivatives) -> Derivatives:
        filled = _for_rule(cotangents, list(map(wrap, shapes)))
        with Scope(_ClosedTapeReader(tape), tape.device):
            found = call.backward(list(map(wrap, kept)), filled)
            return [None if g is None else wrap(g.handle) for g in found]

    return list(map(wrap, tape.record(call.name, pullback, inputs, results)))


def _for_rule(cotangents: AnyDerivatives, outputs: Tensors) -> Tensors:
    """A cotangent for every output, and of its dtype."""
    return list(map(or_zeros, rounded_like(plain(cotangents), outputs), outputs))


def _stage(
    name: str, inputs: Tensors, primal: Callable[..., Tensors], rules: tuple[Any, Any] | None
) -> Tensors:
    """Trace the function and its rules, and apply the op that holds them."""
    with Subgraphs("custom_vjp", inputs) as subgraphs:
        with subgraphs.trace(inputs) as (subgraph, given):
            parts = [(subgraph, name, primal(*given))]
        with tracing_rules():
            if rules is not None:
                with subgraphs.trace(inputs) as (forward, given):
                    outputs, residuals = rules[0](*given)
                kept = len(residuals)
                with subgraphs.trace([*residuals, *outputs]) as (backward, given):
                    found = list(map(or_zeros, rules[1](given[:kept], given[kept:]), inputs))
                parts += (forward, "fwd", [*outputs, *residuals]), (backward, "bwd", found)
        functions, captured = subgraphs.finish(*parts)
    attrs = dict(zip(("function", "forward", "backward"), functions, strict=False))
    return CUSTOM_VJP.run(subgraphs.device, *inputs, *captured, arguments=len(inputs), **attrs)


def _refuse_jvp(name: str) -> NoReturn:
    raise UnsupportedError(
        f"{user_line()}: {name} has a custom_vjp, which gives no forward derivative. Use ab.grad, "
        "ab.vjp or ab.jacobian, or give it an ab.custom_jvp, which serves both modes."
    )


def _infer(
    *specs: TensorSpec,
    function: AbstractFunction,
    forward: AbstractFunction | None,
    backward: AbstractFunction | None,
    arguments: int,
) -> Sequence[TensorSpec]:
    results = results_of(function, specs)
    if not 0 <= arguments <= len(specs) or (forward is None) != (backward is None):
        raise ArgumentError("takes both rules or neither, and no more arguments than inputs")
    if forward is not None and backward is not None:
        outputs = results_of(forward, specs)
        check_alike("the results of the function and its fwd", results, outputs[: len(results)])
        given = *outputs[len(results) :], *results, *specs[arguments:]
        check_alike("arguments and cotangents", specs[:arguments], results_of(backward, given))
    return results


def _vjp(
    inputs: Tensors,
    wanted: Sequence[bool],
    *,
    function: AbstractFunction,
    forward: AbstractFunction | None,
    backward: AbstractFunction | None,
    arguments: int,
) -> tuple[Tensors, Pullback]:
    outer = [*[False] * arguments, *wanted[arguments:]]
    if any(reached_by(closure_dependencies(function), outer)):
        refuse_closure(function.name)
    count = len(function.output_specs)
    results = inline(*inputs, function=forward or function)

    def pullback(cotangents: AnyDerivatives) -> Derivatives:
        if backward is None:
            raise UnsupportedError(
                f"{user_line()}: the graph has no gradient for {function.name}. Either defvjp was "
                f"not called, or the rules cannot be traced, or this is beyond order {MAX_ORDER}. "
                "Take ab.grad inside ab.jit or ab.vmap to find out."
            )
        filled = _for_rule(cotangents, results[:count])
        found = inline(*results[count:], *filled, *inputs[arguments:], function=backward)
        return [*found, *[None] * (len(inputs) - arguments)]

    return results[:count], pullback


def _batch(lanes: Lanes) -> Tensors:
    function, arguments = lanes.params["function"], lanes.params["arguments"]
    forward, backward = lanes.params["forward"], lanes.params["backward"]
    outer, flags = lanes.inputs[arguments:], lanes.batched
    every = [True] * len(function.output_specs)
    varying = (
        reached_by(dependencies_of(False, function=forward), flags)[len(every) :] if forward else []
    )

    def primal(*inputs: Tensor) -> Tensors:
        return batch_of(function, lanes._replace(inputs=[*inputs, *outer]), every)

    def fwd(*inputs: Tensor) -> tuple[Tensors, Tensors]:
        results = batch_of(forward, lanes._replace(inputs=[*inputs, *outer]), every + varying)
        return results[: len(every)], results[len(every) :]

    def bwd(residuals: Tensors, cotangents: Tensors) -> Tensors:
        given = lanes._replace(
            inputs=[*residuals, *cotangents, *outer], batched=[*varying, *every, *flags[arguments:]]
        )
        found = batch_of(backward, given, [True] * arguments)
        if lanes.active is not None:  # A rule may turn the zeros of a masked lane into more.
            found = [by_lane(lanes.active, g, xp.zeros_like(g)) for g in found]
        # An argument that all lanes share gets the sum of what they give it.
        pairs = zip(found, flags, strict=False)
        return [g if flag else xp.astype(xp.sum(g, axis=0), g.dtype) for g, flag in pairs]

    return _stage(function.name, lanes.inputs[:arguments], primal, (fwd, bwd) if forward else None)


# `function` and `forward` take all inputs, of which the first `arguments` get cotangents. `forward`
# gives the outputs and residuals; `backward` takes residuals, cotangents and the other inputs.
CUSTOM_VJP = higher_order(
    "custom_vjp",
    "*inputs",
    {
        "function": FUNCTION,
        "forward": FUNCTION.optional(),
        "backward": FUNCTION.optional(),
        "arguments": INT,
    },
    "function",
    _infer,
    decomposition=inline,
    value_and_jvp=lambda inputs, tangents, function, **_: _refuse_jvp(function.name),
    value_and_vjp=_vjp,
    batch=_batch,
    dependencies=rule_dependencies,
)
