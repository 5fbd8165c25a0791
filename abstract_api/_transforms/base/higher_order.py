"""The record of an op that holds functions, such as `call`, `cond` or `scan`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple, TypeAlias

from abstract_api._array.define.op import Op
from abstract_api._array.tensor import Tensor
from abstract_api._core.interfaces import AbstractContext, Handles
from abstract_api._dispatch.scope import Scope, active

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
    results_from: str
    """The attribute whose function has outputs of the op's dtypes, and on its devices."""
    value_and_jvp: Callable[..., tuple[Tensors, AnyDerivatives]]
    """`value_and_jvp(inputs, tangents)` gives the outputs and their tangents."""
    value_and_vjp: Callable[..., tuple[Tensors, Pullback]]
    """`value_and_vjp(inputs, wanted)` gives the outputs, and a pullback to the wanted inputs."""
    dependencies: Callable[..., Sequence[int]]
    """`dependencies(by_gradient)` gives, for each output, a bit for each input that it needs."""
    across_devices: Callable[..., Handles | None]
    """`across_devices(op, handles, attrs)` runs it eagerly if its functions span devices."""
    unrolled: Callable[..., Tensors | None] | None = None
    """`unrolled(*inputs)` runs it op by op, or gives None if it cannot read the values it needs."""
    transparent: bool = False
    """Whether it only calls its function, so that a trace can inline it."""

    def run(self, device: AbstractContext, *inputs: Tensor, **attrs: Any) -> Tensors:
        """Call the op, which runs on `device` also if it has no inputs."""
        with Scope(active(), device):
            return self.outputs(*inputs, **attrs)
