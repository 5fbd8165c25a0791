"""The record of an op that holds functions, such as `call`, `cond` or `scan`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple, TypeAlias

from abstract_api._array.define.op import Op, wrap
from abstract_api._array.tensor import Tensor
from abstract_api._core.attributes import AttrType
from abstract_api._core.dtypes import DType
from abstract_api._core.interfaces import AbstractContext, AbstractFunction
from abstract_api._core.op_record import register_op
from abstract_api._core.shapes import unify
from abstract_api._core.specs import TensorSpec
from abstract_api._dispatch.scope import Scope, active
from abstract_api.errors import ArgumentError, DTypeError, ShapeError, TracingError

Tensors: TypeAlias = "Sequence[Tensor]"
Derivatives: TypeAlias = "Sequence[Tensor | None]"
"""Tangents or cotangents. None is a symbolic zero, which is never multiplied, so makes no NaN."""


class MaybeZero(NamedTuple):
    """A derivative that may be absent at run time, and is then zeros. See `autodiff.maybe_zero`."""

    value: Tensor
    present: Tensor


AnyDerivative: TypeAlias = "Tensor | MaybeZero | None"
AnyDerivatives: TypeAlias = "Sequence[AnyDerivative]"
Pullback: TypeAlias = "Callable[[AnyDerivatives], AnyDerivatives]"


@dataclass(eq=False, repr=False)
class HigherOrderOp(Op):
    """An op that holds functions. Its derivative rules also give its outputs, to share the work.

    Each rule is written by transforming the op's functions, and gets the attributes as keywords.
    """

    _: KW_ONLY
    value_and_jvp: Callable[..., tuple[Tensors, AnyDerivatives]]
    """`value_and_jvp(inputs, tangents)` gives the outputs and their tangents."""
    value_and_vjp: Callable[..., tuple[Tensors, Pullback]]
    """`value_and_vjp(inputs, wanted)` gives the outputs, and a pullback to the wanted inputs."""
    dependencies: Callable[..., Sequence[int]]
    """`dependencies(by_gradient)` gives, for each output, a bit for each input that it needs."""
    unrolled: Callable[..., Tensors | None] | None = None
    """`unrolled(*inputs)` runs it op by op, or gives None if it cannot read the values it needs."""
    transparent: bool = False
    """Whether it only calls its function, so that a trace can inline it."""

    def run(self, device: AbstractContext, *inputs: Tensor, **attrs: Any) -> Tensors:
        """Call the op, which runs on `device` also if it has no inputs."""
        with Scope(active(), device):
            return self.outputs(*inputs, **attrs)


def higher_order(
    name: str,
    inputs: str,
    attrs: Mapping[str, AttrType],
    dtypes: Callable[..., Sequence[TensorSpec]],
    infer: Callable[..., Sequence[TensorSpec]],
    **record: Any,
) -> HigherOrderOp:
    """Define an op. `infer` gives the outputs' specs; `dtypes(**attrs)`, any with their dtypes."""

    def dtype(*given: DType, **attrs: Any) -> tuple[Sequence[DType], list[DType]]:
        return given, [spec.dtype for spec in dtypes(**attrs)]

    def shape(*specs: TensorSpec, **attrs: Any) -> list[Any]:
        return [spec.shape for spec in infer(*specs, **attrs)]

    op = HigherOrderOp(
        name,
        tuple(inputs.split()),
        attrs=attrs,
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
    """Give the ops of `function` to the current transform, one by one."""
    return list(map(wrap, function.inline(tuple(x.handle for x in inputs))))
