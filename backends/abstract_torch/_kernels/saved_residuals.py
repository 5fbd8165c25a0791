"""Forward kernels that keep what their backward kernels would otherwise compute again."""

from __future__ import annotations

import functools
from typing import Any

from torch import Tensor

from abstract_api.backend import Kernel, Pairing, Signature
from abstract_torch._device import TorchDevice
from abstract_torch._kernels.nn.registration import PAIRS, PairMaker, is_untraceable
from abstract_torch._tracing import is_being_traced


def pairings_for(context: TorchDevice) -> dict[str, Pairing]:
    """The pairings of one device."""
    return {name: functools.partial(_pairing, context, make) for name, make in PAIRS.items()}


def _pairing(
    context: TorchDevice, make: PairMaker, forward: Signature, backward: Signature
) -> tuple[Kernel, Kernel] | None:
    pair, alone = make(forward, context), context.kernel(forward)
    backward_alone, is_opaque = context.kernel(backward), is_untraceable(forward, context.on_host)
    if pair is None or alone is None or backward_alone is None:
        return None

    def saving(*arrays: Tensor) -> Any:
        found = None if is_opaque and is_being_traced() else pair.saving(*arrays)
        return found or (alone(*arrays), None)

    def pulling(y: Tensor, saved: Any, *arrays: Tensor) -> Any:
        return (saved and pair.backward(saved, *arrays)) or backward_alone(*arrays)

    return context.without_autocast(forward, saving), context.without_autocast(backward, pulling)
