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
"""Tangents or cotangents. None is a zero that nothing is multiplied by, so it makes no NaN."""


class Conditional(NamedTuple):
    """A derivative that only the run can tell from None. Unless it was `given`, it is zeros."""

    value: Tensor
    given: Tensor


AnyDerivative: TypeAlias = "Tensor | Conditional | None"
AnyDerivatives: TypeAlias = "Sequence[AnyDerivative]"
Pullback: TypeAlias = "Callable[[AnyDerivatives], AnyDerivatives]"


@dataclass(eq=False, repr=False)
class HigherOrderOp(Op):
    """Its derivative rules compute the outputs too, as the two share most of their work.

    Each rule is written by transforming the op's functions, and gets the attributes as keywords.
    """

    _: KW_ONLY
    push: Callable[..., tuple[Tensors, AnyDerivatives]]
    """`push(inputs, tangents)` gives the outputs and their tangents."""
    linearize: Callable[..., tuple[Tensors, Pullback]]
    """`linearize(inputs, wanted)` gives the outputs, and the way back to the wanted inputs."""
    sources: Callable[..., Sequence[int]]
    """`sources(by_gradient)` gives, for each output, a bit for each input that it depends on."""
    unrolled: Callable[..., Tensors | None] | None = None
    """`unrolled(*inputs)` runs it op by op, or gives None if it cannot read the values it needs."""
    transparent: bool = False
    """Whether it means no more than its function does, so that a trace can do without it."""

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
    """Define an op. `dtypes(**attrs)` gives specs of the outputs' dtypes; `infer`, their own."""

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
