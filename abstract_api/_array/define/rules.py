"""What an op's derivative and batching rules are given, and the rules that many ops share."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from abstract_api._array import namespace as xp
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.dims import Size
from abstract_api._core.op_record import OpRecord, Signature


class ForwardStep(NamedTuple):
    """One op of the forward pass, as its vjp or jvp rule sees it. It is `backend.ops.Step`."""

    signature: Signature
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    wanted: Sequence[bool]
    """Which inputs need a cotangent, or have a tangent."""

    @property
    def params(self) -> Mapping[str, Any]:
        """The op's attributes, normalised."""
        return self.signature.params


def again(signature: Signature, inputs: Sequence[Tensor], changed: Mapping[str, Any]) -> Any:
    """The op of `signature` on these inputs, with some attributes changed."""
    op: Any = signature.op
    return (op.outputs if op.multiple else op)(*inputs, **{**signature.attrs, **changed})


def per_input(*rules: Callable[..., Tensor | None] | None) -> Callable[..., list[Tensor | None]]:
    """A vjp made of one `rule(g, output, *inputs, **params)` per input. Only wanted ones run."""

    def vjp(step: ForwardStep, g: Tensor) -> list[Tensor | None]:
        signature, inputs, outputs, wanted = step
        cotangents: list[Tensor | None] = [None] * len(inputs)
        for i, rule in enumerate(rules):
            if rule is not None and wanted[i]:
                cotangents[i] = rule(g, outputs[0], *inputs, **signature.params)
        return cotangents

    return vjp


def summed(*rules: Callable[..., Tensor | None] | None) -> Callable[..., list[Tensor | None]]:
    """A jvp that adds up one `rule(t, output, *inputs, **params)` per input with a tangent."""

    def jvp(step: ForwardStep, *tangents: Tensor | None) -> list[Tensor | None]:
        (y,) = step.outputs
        total = None
        for rule, t in zip(rules, tangents, strict=False):
            term = None if rule is None or t is None else rule(t, y, *step.inputs, **step.params)
            if term is not None:
                total = term if total is None else total + term
        fits = total is None or total.spec is y.spec
        return [total if total is None or fits else xp.broadcast_to(total, y.shape)]

    return jvp


def or_zeros(t: Tensor | None, x: Tensor) -> Tensor:
    """A tangent or cotangent of `x`, with zeros for None."""
    return xp.zeros_like(x) if t is None else t


def repeated_zero(x: Tensor) -> Tensor:
    """Zeros like `x` that take the memory of one element."""
    return xp.broadcast_to(xp.zeros((), dtype=x.dtype, device=x.device), x.shape)


def linear(step: ForwardStep, *tangents: Tensor | None) -> list[Tensor]:
    """The jvp of an op that is linear in its floating inputs: the op itself."""
    pairs = zip(tangents, step.inputs, strict=True)
    operands = [or_zeros(t, x) if x.dtype in dt.FLOATING else x for t, x in pairs]
    return [again(step.signature, operands, {})]


def is_linear(op: OpRecord) -> bool:
    """Whether the op says that it is linear, in its record or by its jvp."""
    return op.linear or op.jvp is linear


class Lanes(NamedTuple):
    """One op under `vmap`. A lane is an index of the mapped axis; `signature` is for one lane."""

    signature: Signature
    inputs: Sequence[Tensor]
    batched: Sequence[bool]
    """Which inputs have an extra first axis, of length `size`. The others serve every lane."""
    size: Size
    active: Tensor | None
    """In a branch or a loop, a mask of the lanes that run it. The others repeat one of those."""

    @property
    def params(self) -> Mapping[str, Any]:
        """The op's attributes, normalised."""
        return self.signature.params

    def again(self, *inputs: Tensor, **changed: Any) -> Any:
        """The same op on these inputs, with some attributes changed."""
        return again(self.signature, inputs, changed)

    def spread(self, i: int) -> Tensor:
        """An input, broadcast along a new first axis if it is not batched."""
        x = self.inputs[i]
        return x if self.batched[i] else xp.broadcast_to(x, (self.size, *x.shape))

    def padded(self, i: int, ndim: int) -> Tensor:
        """An input, made to broadcast against lanes of `ndim` dimensions as a single lane would."""
        x = self.inputs[i]
        missing = ndim + 1 - x.ndim if self.batched[i] else 0
        return x[(slice(None), *[None] * missing)] if missing else x


def broadcasting(*own_axes: int) -> Callable[[Lanes], Any]:
    """The batching rule of an op that broadcasts all but the last `own_axes` of each input."""

    def batch(lanes: Lanes) -> Any:
        specs = lanes.signature.inputs
        own = own_axes or [0] * len(specs)
        shared = max(len(spec.shape) - n for spec, n in zip(specs, own, strict=True))
        return lanes.again(*(lanes.padded(i, shared + n) for i, n in enumerate(own)))

    return batch


def all_spread(lanes: Lanes, **changed: Any) -> Any:
    """The batching rule of an op whose inputs must all have the same leading axes."""
    return lanes.again(*map(lanes.spread, range(len(lanes.inputs))), **changed)


def next_axis(lanes: Lanes) -> Any:
    """The batching rule of an op that works along one `axis` of all its inputs."""
    return all_spread(lanes, axis=lanes.params["axis"] + 1)
