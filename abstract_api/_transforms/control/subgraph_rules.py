"""The jvp, vjp and batched form of a finished function, for the rules of the ops that hold one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, cast

from abstract_api import tree
from abstract_api._array import namespace as xp
from abstract_api._array.define.op import Op, device_of, wrap
from abstract_api._array.define.rules import Lanes
from abstract_api._array.tensor import Tensor
from abstract_api._core.attributes import Attrs
from abstract_api._core.interfaces import AbstractContext, AbstractFunction, Handles
from abstract_api._core.op_record import OPS, OpRecord, has_collectives
from abstract_api._core.specs import TensorSpec
from abstract_api._dispatch.scope import Scope, placement
from abstract_api._support.call_site import user_line
from abstract_api._support.spans import span
from abstract_api._transforms.autodiff.forward import flat_jvp
from abstract_api._transforms.autodiff.tape import Linearized
from abstract_api._transforms.base.dependencies import dependencies_of, leading_to, reached_by
from abstract_api._transforms.base.devices import SPANNING
from abstract_api._transforms.base.higher_order import AnyDerivatives, Tensors
from abstract_api._transforms.base.staging import StagingContext
from abstract_api._transforms.batch.context import run_batched
from abstract_api._transforms.control.callback import CALLBACK
from abstract_api._transforms.control.debug_print import DEBUG_PRINT
from abstract_api._transforms.control.define import inline
from abstract_api.errors import UnsupportedError
from abstract_api.rtti import isa


def present(values: AnyDerivatives) -> list[bool]:
    """Which of these are not None."""
    return [value is not None for value in values]


def jvp_of(
    function: AbstractFunction, inputs: Tensors, tangents: AnyDerivatives
) -> tuple[Tensors, AnyDerivatives]:
    """The outputs, and their tangents."""
    f = functools.partial(inline, function=function)
    return flat_jvp(f, inputs, tangents, device_of(inputs))


def vjp_of(
    function: AbstractFunction, inputs: Tensors, cotangents: AnyDerivatives, wanted: Sequence[bool]
) -> AnyDerivatives:
    """Run a function a second time, to find the cotangents of the `wanted` inputs.

    The cotangent of a 16-bit input may be float32.
    """
    f = functools.partial(inline, function=without_effects(function))
    return Linearized(f, inputs, wanted, device_of(inputs)).raw_vjp(cotangents)


def always_has_tangent(function: AbstractFunction, tangents: Sequence[bool]) -> list[bool]:
    """Which outputs get a tangent at every run, if these inputs have one."""
    is_sure = not _may_skip_ops(function)
    return [is_sure and x for x in reached_by(dependencies_of(True, function=function), tangents)]


def always_has_cotangent(function: AbstractFunction, cotangents: Sequence[bool]) -> list[bool]:
    """Which inputs get a cotangent at every run, if these outputs have one."""
    among = [not _may_skip_ops(function)] * len(function.input_specs)
    return leading_to(dependencies_of(True, function=function), cotangents, among)


def _may_skip_ops(function: AbstractFunction) -> bool:
    return any(op and op.branches and not op.loops for op in map(OPS.get, function.op_types))


def batch_of(function: AbstractFunction, lanes: Lanes, needed: Sequence[bool]) -> list[Tensor]:
    """The outputs for all lanes. The `needed` ones, which include all that vary, are batched."""
    f = functools.partial(inline, function=function)
    device = device_of(lanes.inputs)
    outputs, batched = run_batched(f, lanes.inputs, lanes.batched, lanes.size, device, lanes.active)
    results = lanes._replace(inputs=outputs, batched=batched)
    return [results.spread(i) if needed[i] else y for i, y in enumerate(outputs)]


def masked_lanes(lanes: Lanes, mask: Tensor, *functions: AbstractFunction) -> Lanes:
    """`lanes`, with the inputs of the first lane in `mask` given to every lane outside it.

    A masked lane then raises, loops or overflows in `functions` only if a real lane does, and
    gets no gradient. If `functions` hold collectives, all ranks are checked to have the same mask.
    """
    for group in dict.fromkeys(_groups(functions)):
        cast(Op, OPS["same_lanes"])(mask, group=group)
    numbers = xp.arange(lanes.size, device=mask.device)
    chosen = xp.where(mask, numbers, xp.count_nonzero(xp.cumulative_sum(mask) == 0))
    inputs = [
        by_lane(mask, x, xp.stop_gradient(x)[chosen.to_device(x.device)]) if batched else x
        for x, batched in zip(lanes.inputs, lanes.batched, strict=True)
    ]
    active = mask if lanes.active is None else mask & lanes.active.to_device(mask.device)
    return lanes._replace(inputs=inputs, active=active)


def _groups(values: Iterable[object]) -> Iterator[object]:
    """The group of each collective that exchanges tensors, in the functions among `values`."""
    for function in values:
        if isa(function, AbstractFunction) and has_collectives(function):
            for operation in function.operations:
                if getattr(OPS[operation.type], "exchanges", False):  # A trait of `Collective`.
                    yield operation.attrs["group"]
                yield from _groups(operation.attrs.values())


def by_lane(mask: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """The lanes of `a` that are in `mask`, and the others of `b`."""
    return xp.where(mask.to_device(a.device)[(..., *[None] * (a.ndim - 1))], a, b)


def derive(
    function: AbstractFunction,
    key: Hashable,
    specs: Sequence[TensorSpec],
    devices: Sequence[AbstractContext],
    f: Callable[..., Any],
    staging: type[StagingContext] = StagingContext,
) -> tuple[AbstractFunction, Any]:
    """`f` traced for inputs of these `specs` and `devices`, and the structure of its result.

    Both are cached with `function`, so they must follow from it, `key` and `specs` alone.
    """
    key = key, tuple(specs)
    found: tuple[AbstractFunction, Any] | None = function.derived.get(key)
    if found is None:
        device = devices[0] if devices else placement()
        with (
            span(function.name, "trace"),
            Scope(None, device),
            staging(device, may_span=True).running() as context,
        ):
            context.spans_devices = function in SPANNING
            parameters = list(map(wrap, map(context.parameter, specs, devices)))
            results, structure = tree.flatten(f(*parameters))
            found = context.finish([y.handle for y in results], function.name), structure
        function.derived.put(key, found)
    return found


class _DroppingEffects(StagingContext):
    def execute(self, op: OpRecord, inputs: Handles, attrs: Attrs) -> Handles:
        if op is DEBUG_PRINT:
            return ()
        if op is CALLBACK and not attrs["pure"]:
            if attrs["dtypes"]:
                raise UnsupportedError(
                    f"{user_line()}: a gradient runs this branch, loop or remat again, and would "
                    "repeat its io_callback. Use pure_callback, or call it outside and pass in "
                    "its result."
                )
            return ()
        # A custom backward pass has not run yet, and so keeps its prints.
        held = {
            name: without_effects(value)
            for name, value in attrs.items()
            if isa(value, AbstractFunction) and name != "backward"
        }
        return super().execute(op, inputs, op.bind({**attrs, **held}) if held else attrs)


def without_effects(function: AbstractFunction) -> AbstractFunction:
    """`function` without its prints and callbacks, which took effect the first time it ran."""
    if {DEBUG_PRINT.name, CALLBACK.name}.isdisjoint(function.op_types):
        return function
    f = functools.partial(inline, function=function)
    specs, spanned = function.input_specs, SPANNING.get(function)
    devices = spanned.inputs if spanned else [placement()] * len(specs)
    return derive(function, "muted", specs, devices, f, _DroppingEffects)[0]
