"""Defining an op that holds functions, and the inference that such ops share."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from abstract_api._array.define.op import device_of, wrap
from abstract_api._array.tensor import Tensor
from abstract_api._core.attributes import AttrType
from abstract_api._core.dtypes import DType
from abstract_api._core.interfaces import AbstractFunction
from abstract_api._core.op_record import register_op
from abstract_api._core.shapes import unify
from abstract_api._core.specs import TensorSpec
from abstract_api._dispatch.scope import Scope, active
from abstract_api._transforms.base.devices import SPANNING
from abstract_api._transforms.base.higher_order import HigherOrderOp
from abstract_api._transforms.control.stages import drive_across_devices, run_stages
from abstract_api.errors import ArgumentError, DTypeError, ShapeError, TracingError


def higher_order(
    name: str,
    inputs: str,
    attrs: Mapping[str, AttrType],
    results_from: str,
    infer: Callable[..., Sequence[TensorSpec]],
    **record: Any,
) -> HigherOrderOp:
    """Define an op. `infer` gives the specs of its outputs."""

    def dtype(*given: DType, **attrs: Any) -> tuple[Sequence[DType], list[DType]]:
        return given, [spec.dtype for spec in attrs[results_from].output_specs]

    def shape(*specs: TensorSpec, **attrs: Any) -> list[Any]:
        return [spec.shape for spec in infer(*specs, **attrs)]

    op = HigherOrderOp(
        name,
        tuple(inputs.split()),
        attrs=attrs,
        results_from=results_from,
        across_devices=drive_across_devices,
        dtype=dtype,
        shape=shape,
        rankless=shape if record.get("transparent") else _needs_ranks,
        multiple=True,
        may_alias=True,
        widens=False,
        **record,
    )
    register_op(op)
    return op


def _needs_ranks(*specs: TensorSpec, **attrs: Any) -> None:
    raise TracingError("needs the rank of every input. Give each parameter a shape.")


def results_of(function: AbstractFunction, specs: Sequence[TensorSpec]) -> tuple[TensorSpec, ...]:
    """What `function` gives for these inputs, which are checked to fit."""
    count = len(function.input_specs)
    if len(specs) != count:
        raise ArgumentError(f"takes {count} input{'s' * (count != 1)}, but got {len(specs)}")
    return function.infer(tuple(specs))


def check_alike(what: str, first: Sequence[TensorSpec], second: Sequence[TensorSpec]) -> None:
    """Within inference, raise unless the two lists of specs can be equal."""
    fault = f"{what} must agree, but are {list(map(str, first))} and {list(map(str, second))}"
    if len(first) != len(second):
        raise ArgumentError(fault)
    for a, b in zip(first, second, strict=True):
        if a.dtype is not b.dtype:
            raise DTypeError(fault)
        if a.shape is None or b.shape is None or len(a.shape) != len(b.shape):
            raise ShapeError(fault)
        if None in map(unify, a.shape, b.shape):
            raise ShapeError(fault)


def inline(*inputs: Tensor, function: AbstractFunction, **_: Any) -> list[Tensor]:
    """Give the ops of `function` to the current transform, one by one.

    With no transform, a function that spans devices runs as compiled stages.
    """
    handles, spanned = tuple(x.handle for x in inputs), SPANNING.get(function)
    if spanned and active() is None:
        return list(map(wrap, run_stages(function, handles)))
    with Scope(active(), spanned.home if spanned else device_of(inputs)):
        return list(map(wrap, function.inline(handles)))
