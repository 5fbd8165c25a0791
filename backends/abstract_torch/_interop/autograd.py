"""The autograd function that calls a `Procedure`, for `ab.interop.native`.

torch never differentiates or batches our kernels. Each rule applies the function again, to a
procedure that our own transforms have made. So torch's transforms nest in any order.
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import torch
from torch._C import _functorch as functorch
from torch.autograd import forward_ad

import abstract_api as ab
from abstract_api.backend.tracing import Procedure
from abstract_torch._context import adopt, to_torch


def is_transformed() -> bool:
    """Whether a transform of `torch.func` is running."""
    return torch._C._are_functorch_transforms_active()  # noqa: SLF001 - there is no public way


def has_tangent(x: torch.Tensor) -> bool:
    """Whether `x` is a dual tensor, even inside an autograd function, which hides tangents."""
    with forward_ad._set_fwd_grad_enabled(True):  # noqa: SLF001
        return forward_ad.unpack_dual(x).tangent is not None  # type: ignore[no-untyped-call]


def is_followed(x: torch.Tensor) -> bool:
    """Whether torch must see the ops on `x`. Inside `torch.func` even constants are wrapped."""
    if (x.requires_grad and torch.is_grad_enabled()) or is_transformed():
        return True
    return functorch.is_legacy_batchedtensor(x) or has_tangent(x)


def borrowed(x: torch.Tensor) -> ab.Tensor:
    """A tensor on the memory of `x`."""
    return ab.Tensor(adopt(x.detach()))


def owned(x: ab.Tensor) -> torch.Tensor:
    """A copy that torch may write to: `x` may be an input, a constant or a value on a tape."""
    return to_torch(x).clone()


def call(procedure: Procedure, arrays: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    """The results of `procedure`, as one node of torch's graph."""
    if any(map(functorch.is_legacy_batchedtensor, arrays)):
        return _call_for_each_cotangent(procedure, arrays)
    # Under torch.func the backward pass is itself differentiable, and so has no use for a tape.
    taping = torch.is_grad_enabled() and not is_transformed()
    wanted = [x.requires_grad for x in arrays]
    innermost = functorch.peek_interpreter_stack()
    is_reverse = innermost is not None and innermost.key() == functorch.TransformType.Grad
    outer = procedure.under_derivative(wanted) if is_reverse and any(wanted) else procedure
    use = _Use(procedure, outer, wanted if taping else (), taping)
    return _Function.apply(use, *arrays)  # type: ignore[no-any-return,no-untyped-call]


def _call_for_each_cotangent(
    procedure: Procedure, arrays: Sequence[torch.Tensor]
) -> Sequence[torch.Tensor]:
    """`is_grads_batched` and `vectorize` use an older vmap, which asks a function for no rule."""
    level = max(torch._C._vmapmode_increment_nesting() - 1, 1)  # noqa: SLF001
    torch._C._vmapmode_decrement_nesting()  # noqa: SLF001
    flags = list(map(functorch.is_legacy_batchedtensor, arrays))
    pairs = zip(arrays, flags, strict=True)
    lanes = [torch._remove_batch_dim(x, level, 0, 0) if flag else x for x, flag in pairs]  # noqa: SLF001
    batched, has_lanes = procedure.batched(flags, len(lanes[flags.index(True)]))
    results = zip(call(batched, lanes), has_lanes, strict=True)
    return [torch._add_batch_dim(y, 0, level) if flag else y for y, flag in results]  # noqa: SLF001


@dataclass
class _Use:
    procedure: Procedure
    outer: Procedure
    """What the transforms around the innermost one see."""
    wanted: Sequence[bool]
    """The inputs for which the forward pass records a tape."""
    is_taping: bool
    pullback: Any = None


def _scattered(values: Iterable[Any], flags: Sequence[bool]) -> tuple[Any, ...]:
    remaining = iter(values)
    return tuple(next(remaining) if flag else None for flag in flags)


def _hidden_from_dynamo(f: Callable[..., Any]) -> Callable[..., Any]:
    """A compiled function may run a backward pass. Only then is torch's compiler imported."""
    disabled = functools.cache(lambda: torch.compiler.disable(f))  # type: ignore[no-untyped-call]

    def rule(*args: Any) -> Any:
        return (disabled() if "torch._dynamo" in sys.modules else f)(*args)

    return rule


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(use: _Use, *arrays: torch.Tensor) -> tuple[torch.Tensor, ...]:
        inputs = list(map(borrowed, arrays))
        # torch turns derivatives off in here. A tensor that the function computes from an outer one
        # would then pass for a constant, where it has to be refused.
        with torch.set_grad_enabled(use.is_taping), forward_ad._set_fwd_grad_enabled(True):  # noqa: SLF001
            if any(use.wanted):
                outputs, use.pullback = use.procedure.record(inputs, use.wanted)
            else:
                outputs = use.procedure(*inputs)
        return tuple(map(owned, outputs))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[torch.Tensor]) -> None:
        use, *arrays = inputs
        ctx.procedure, ctx.pullback, keepers = use.procedure, lambda: None, []
        if use.pullback is not None:
            # Only a saved tensor keeps the tape alive, so it is freed whenever torch frees those.
            keeper: Any = torch.empty(0)
            keeper.pullback, ctx.pullback = use.pullback, weakref.ref(use.pullback)
            use.pullback, keepers = None, [keeper]
        # The tape borrows the inputs. Saving them has torch notice if one is written to.
        ctx.save_for_backward(*arrays, *keepers)
        ctx.save_for_forward(*arrays)
        ctx.outer = use.outer
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*compress(output, (not f for f in use.procedure.floating)))

    @staticmethod
    @_hidden_from_dynamo
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        procedure, wanted = ctx.procedure, ctx.needs_input_grad[1:]
        arrays, pullback = ctx.saved_tensors[: len(wanted)], ctx.pullback()
        pairs = zip(cotangents, procedure.floating, strict=True)
        flags = [g is not None and is_floating for g, is_floating in pairs]
        given: list[Any] = list(compress(cotangents, flags))
        if not given:
            return (None,) * (1 + len(wanted))
        if pullback and not any(map(is_followed, (*arrays, *given))):
            found = pullback(_scattered(map(borrowed, given), flags))
            return None, *(None if g is None else owned(g) for g in found)
        return None, *_scattered(call(procedure.pullback(wanted, flags), [*arrays, *given]), wanted)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        procedure, flags = ctx.outer, [t is not None for t in tangents]
        arrays: list[Any] = [*ctx.saved_tensors, *compress(tangents, flags)]
        return _scattered(call(procedure.pushforward(flags), arrays), procedure.floating)

    @staticmethod
    def vmap(info: Any, axes: Sequence[Any], use: _Use, *arrays: torch.Tensor) -> Any:
        pairs = zip(arrays, axes[1:], strict=True)
        lanes = [x if axis is None else x.movedim(axis, 0) for x, axis in pairs]
        flags = [axis is not None for axis in axes[1:]]
        batched, has_lanes = use.outer.batched(flags, info.batch_size)
        results = call(batched, lanes)
        return tuple(results), tuple(0 if flag else None for flag in has_lanes)
