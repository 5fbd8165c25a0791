"""Adding torch's fused kernels, of which some are right only for ordinary values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abstract_api.backend import Kernel, Signature, dtypes as dt
from abstract_torch._device import TorchDevice
from abstract_torch._kernels.basic import KERNELS

Maker = Callable[[Signature, TorchDevice], Kernel | None]


class Pair(NamedTuple):
    """An op and its gradients. On the CPU, each may give None to decline the values that it got."""

    result: Kernel
    saving: Kernel
    """Gives the result and something to save."""
    backward: Kernel
    """Takes what was saved, and then the inputs of the backward op."""


PairMaker = Callable[[Signature, TorchDevice], Pair | None]

FUSED: set[str] = set()
"""The names of the ops that have a fused kernel."""
PAIRS: dict[str, PairMaker] = {}


def fused(*names: str, halves_on_host: bool = False) -> Callable[[Maker], Maker]:
    """A decorator for what makes a kernel. Empty tensors, which torch often refuses, get none.

    Nor by default do 16-bit floats on the CPU, where torch would round them along the way.
    """

    def decorate(make: Maker) -> Maker:
        @KERNELS.specialize(*names, dtypes=dt.REAL_FLOATING)
        def specialize(signature: Signature, context: TorchDevice) -> Kernel | None:
            if any(0 in spec.shape for spec in signature.inputs + signature.outputs):
                return None
            if signature.dtype in dt.HALF and context.on_host and not halves_on_host:
                return None
            return make(signature, context)

        FUSED.update(names)
        return make

    return decorate


def paired(name: str, *, halves_on_host: bool = False) -> Callable[[PairMaker], PairMaker]:
    """Likewise for an op and its backward op. What a `Pair` declines goes to the decomposition."""

    def decorate(make: PairMaker) -> PairMaker:
        @fused(name, f"{name}_backward", halves_on_host=halves_on_host)
        def kernel_for(signature: Signature, context: TorchDevice) -> Kernel | None:
            if (pair := make(signature, context)) is None:
                return None
            decomposed = context.decomposition(signature)

            def forward(*arrays: Tensor) -> Any:
                return decomposed(*arrays) if (y := pair.result(*arrays)) is None else y

            def backward(g: Tensor, *arrays: Tensor) -> Any:
                found = pair.saving(*arrays)
                return (found and pair.backward(found[1], g, *arrays)) or decomposed(g, *arrays)

            return backward if signature.op.multiple else forward

        PAIRS[name] = make
        return make

    return decorate


def is_untraceable(signature: Signature, on_host: bool) -> bool:
    """On the CPU a `Pair` looks at values. And torch cannot trace CUDA's gradient of attention."""
    name = signature.op.name.removesuffix("_backward")
    return name in PAIRS and (on_host or name.endswith("attention"))


# Which fused kernel serves is sometimes torch's choice. Autograd then holds what that one saves.


def recorded(forward: Kernel, count: int, arrays: Sequence[Tensor]) -> tuple[Tensor, Any]:
    """The result of `forward`, and the graph that leads to it from its first `count` inputs."""
    with torch.inference_mode(False), torch.enable_grad():
        given = [x.clone() if x.is_inference() else x.detach() for x in arrays]
        leaves = [x.requires_grad_() for x in given[:count]]
        y = forward(*given)
    return y.detach(), (y, leaves)


def recorded_vjp(graph: Any, g: Tensor, *_: Tensor) -> Any:
    """The gradients of the inputs of a graph that `recorded` gave."""
    y, leaves = graph
    with torch.inference_mode(False):
        g = g.clone() if g.is_inference() else g
        return torch.autograd.grad(y, leaves, g, retain_graph=True)
