"""Forward kernels that keep what their backward kernels would otherwise compute again."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor

from abstract_api.backend import Kernel, Pairing, Signature
from abstract_torch import _neural

if TYPE_CHECKING:
    from abstract_torch._context import TorchContext

_Pair = tuple[Kernel, Kernel]


def pairings_for(context: TorchContext) -> dict[str, Pairing]:
    """The pairings of one device."""

    def pairing(make: Callable[..., _Pair], forward: Signature, backward: Signature) -> _Pair:
        first, second = make(**forward.params)
        return context.without_autocast(forward, first), context.without_autocast(backward, second)

    return {name: functools.partial(pairing, make) for name, make in _PAIRS.items()}


def _with_statistics(forward: Kernel, backward: Kernel, *, eps: float) -> _Pair:
    def saving(x: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Any]:
        y, *statistics = forward(x, weight, bias, eps)
        return y, statistics

    return saving, lambda y, statistics, *inputs: backward(*inputs, eps=eps, statistics=statistics)


def _with_graph(forward: Kernel, count: int, **params: Any) -> _Pair:
    """Which fused kernel serves is torch's choice, so autograd holds what that one saves."""

    def saving(*arrays: Tensor) -> tuple[Tensor, Any]:
        y, leaves = _neural.recorded(forward, count, arrays, params)
        return y.detach(), (y, leaves)

    return saving, lambda y, graph, g, *inputs: _neural.pulled(graph[0], graph[1], g)


def _attention(**params: Any) -> _Pair:
    saving, backward = _with_graph(_neural.attention, 3, **params)

    def with_nans(q: Tensor, k: Tensor, *others: Tensor) -> tuple[Tensor, Any]:
        y, graph = saving(q, k, *others)
        # Through `data`, autograd does not take this for a change to the result that it saved.
        return _neural.restore_nans(y.data, q, k), graph

    return with_nans, backward


_PAIRS: dict[str, Callable[..., _Pair]] = {
    "layer_norm": functools.partial(
        _with_statistics, _neural.layer_norm, _neural.layer_norm_backward
    ),
    "batch_norm": functools.partial(
        _with_statistics, _neural.batch_norm, _neural.batch_norm_backward
    ),
    "rms_norm": functools.partial(_with_graph, _neural.rms_norm, 2),
    "attention": _attention,
}
