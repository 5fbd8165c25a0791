"""The op that calls a function. Outside a trace, its jvp, vjp and batched form are compiled too."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from abstract_api import tree
from abstract_api._array import namespace as xp
from abstract_api._array.conversion import widened
from abstract_api._array.define.op import wrap
from abstract_api._array.define.rules import Lanes
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.dims import symbols
from abstract_api._core.interfaces import FUNCTION, AbstractFunction
from abstract_api._core.op_record import Effect
from abstract_api._dispatch.scope import Scope
from abstract_api._support.spans import span
from abstract_api._transforms.autodiff.half_precision import widened_spec
from abstract_api._transforms.autodiff.maybe_zero import certain
from abstract_api._transforms.autodiff.tape import Linearized
from abstract_api._transforms.base.dependencies import dependencies_of, leading_to, reached_by
from abstract_api._transforms.base.higher_order import AnyDerivatives, Pullback, Tensors
from abstract_api._transforms.base.staging import StagingContext
from abstract_api._transforms.control.define import higher_order, inline, results_of
from abstract_api._transforms.control.subgraph_rules import (
    batch_of,
    derive,
    jvp_of,
    present,
    vjp_of,
)
from abstract_api.errors import UnsupportedError


def _call_derived(
    function: AbstractFunction, key: Hashable, f: Callable[..., Any], *args: Any
) -> Any:
    """The tree `f(*args)`, traced once and cached with `function` under `key`."""
    tensors, structure = tree.flatten(args)
    specs, devices = [x.spec for x in tensors], [x.device for x in tensors]
    derived, results = derive(
        function, (key, structure), specs, devices, lambda *xs: f(*structure.unflatten(xs))
    )
    return results.unflatten(CALL.outputs(*tensors, function=derived))


def _jvp(inputs: Tensors, tangents: AnyDerivatives, *, function: AbstractFunction) -> Any:
    return _call_derived(function, "jvp", lambda xs, ts: jvp_of(function, xs, ts), inputs, tangents)


def _batch(lanes: Lanes) -> Any:
    function = lanes.params["function"]
    needed = reached_by(dependencies_of(False, function=function), lanes.batched)

    def batched(inputs: Tensors, active: Tensor | None) -> Tensors:
        return batch_of(function, lanes._replace(inputs=inputs, active=active), needed)

    key = "vmap", tuple(lanes.batched)
    return _call_derived(function, key, batched, lanes.inputs, lanes.active)


class _Split(NamedTuple):
    """A function split into a forward and a backward one, each compiled by itself."""

    forward: AbstractFunction
    """Gives the outputs, and then the residuals."""
    backward: AbstractFunction
    """Takes the cotangents of the outputs that have a gradient, and then the residuals."""
    gradients: Any
    """The treedef that turns the results of `backward` into a cotangent or None for each input."""


def _split(
    function: AbstractFunction,
    like: Tensors,
    wanted: Sequence[bool],
    has_gradient: Sequence[bool],
) -> _Split:
    """`backward` is traced inside `forward`, and the values that it captures are the residuals."""
    device = like[0].device
    with (
        span(function.name, "trace"),
        Scope(None, device),
        StagingContext(device, may_span=True).running() as outer,
    ):
        inputs = [wrap(outer.parameter(x.spec, x.device)) for x in like]
        run = Linearized(lambda *xs: inline(*xs, function=function), inputs, wanted, device)
        # Sizes are symbolic only on a parallel context. An empty tensor carries each one over.
        sizes = sorted(symbols(tuple(x.spec.shape for x in inputs)), key=repr)
        carriers = [xp.zeros((size, 0), dtype=dt.bool) for size in sizes]
        with StagingContext(device, may_span=True).running() as inner:
            cotangents = [
                wrap(inner.parameter(widened_spec(y.spec), y.device)) if flag else None
                for y, flag in zip(run.outputs, has_gradient, strict=True)
            ]
            for carrier in carriers:
                inner.read(carrier)
            gradients, structure = tree.flatten(run.raw_vjp(cotangents))
            found = [g.handle for g in gradients]
            backward = inner.finish(found, f"{function.name}.backward")
        residuals = [x.handle for x in (*run.outputs, *inner.captured)]
        return _Split(outer.finish(residuals, f"{function.name}.forward"), backward, structure)


def _vjp(
    inputs: Tensors, wanted: tuple[bool, ...], *, function: AbstractFunction
) -> tuple[Tensors, Pullback]:
    dependencies = dependencies_of(True, function=function)
    has_gradient = reached_by(dependencies, wanted)
    key = "split", tuple(x.spec for x in inputs), wanted

    def recomputing_pullback(cotangents: AnyDerivatives) -> Any:
        needed = leading_to(dependencies, present(cotangents), wanted)
        vjp = functools.partial(vjp_of, function, wanted=needed)
        return _call_derived(function, ("vjp", wanted), vjp, inputs, cotangents)

    split: Any = function.derived.get(key)  # A `_Split`, or False if there can be none.
    if split is None:
        try:
            split = _split(function, inputs, wanted, has_gradient)
        except UnsupportedError:
            if sum(has_gradient) < 2:
                raise
            split = False  # One output has no gradient, but may be an aux that needs none.
        function.derived.put(key, split)
    if not split:
        return CALL.outputs(*inputs, function=function), recomputing_pullback
    results = CALL.outputs(*inputs, function=split.forward)
    outputs, residuals = results[: len(dependencies)], results[len(dependencies) :]

    def pullback(cotangents: AnyDerivatives) -> Any:
        if certain(cotangents) != has_gradient:
            # Zeros for the unused outputs would turn an infinite slope of theirs into NaN.
            return recomputing_pullback(cotangents)
        given = [widened(g) for g in cotangents if isinstance(g, Tensor)]
        return split.gradients.unflatten(CALL.outputs(*given, *residuals, function=split.backward))

    return outputs, pullback


CALL = higher_order(
    "call",
    "*inputs",
    {"function": FUNCTION},
    "function",
    lambda *specs, function: results_of(function, specs),
    effect=Effect.MAY_RAISE,
    decomposition=inline,
    unrolled=inline,
    transparent=True,
    calls=True,
    value_and_jvp=_jvp,
    value_and_vjp=_vjp,
    batch=_batch,
    dependencies=dependencies_of,
)
