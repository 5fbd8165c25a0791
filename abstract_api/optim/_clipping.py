"""Limiting gradients. Those of frozen parameters are neither counted nor changed."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from abstract_api import tree
from abstract_api._array import namespace as xp
from abstract_api._array.conversion import widened
from abstract_api._array.define.op import device_of
from abstract_api._array.tensor import Tensor
from abstract_api._transforms.control.custom_vjp import custom_vjp
from abstract_api.errors import UnsupportedError
from abstract_api.linalg import vector_norm
from abstract_api.nn._modules.slices import Ranks, check_slices, refuse_stray_slices, slices_of
from abstract_api.optim._arguments import checked_scalar
from abstract_api.optim._leaves import trained

_T = TypeVar("_T")


def global_norm(grads: Any) -> Tensor:
    """The Euclidean norm of all the gradients together, in float32 or wider.

    Of a sharded model's gradients, it is the norm over all ranks, which must all call it.
    """
    norm = _norm("global_norm", grads)
    if not any(cut and cut.ranks.size > 1 for cut in slices_of(grads)):
        return norm
    # The ranks' cotangents would have to be averaged if the norm goes into a loss, and summed if it
    # scales slices. Nothing here can tell which.
    final = custom_vjp(_global_norm_of_slices)
    final.defvjp(lambda x: (final(x), None), _refuse_gradient)
    return final(norm)


def _global_norm_of_slices(norm: Tensor) -> Tensor:
    """The identity. An error about a graph's missing gradient shows its name."""
    return norm


def _refuse_gradient(*_: Any) -> NoReturn:
    raise UnsupportedError(
        "global_norm of a sharded model has no gradient. In a loss, take the norm of "
        "distributed.gather_model(tree), or use the optimiser's weight_decay. If it is only "
        "reported, put ab.stop_gradient around it."
    )


def _norm(name: str, grads: Any) -> Tensor:
    refuse_stray_slices(f"optim.{name}", grads)
    check_slices(grads)
    slices = slices_of(grads)
    by_ranks: defaultdict[Ranks | None, list[Tensor]] = defaultdict(list)
    for i, g in trained(name, grads).items():
        cut = slices[i]
        for run in cut.without_padding(g) if cut else [g]:
            by_ranks[cut.ranks if cut else None].append(vector_norm(widened(run)))
    norms = by_ranks.pop(None, [])
    for ranks, own in by_ranks.items():
        if ranks is not None:
            norms.append(vector_norm(ranks.joined(vector_norm(xp.stack(own))[None], "global_norm")))
    if not norms:
        return xp.zeros((), device=device_of(tree.leaves(grads)))
    return vector_norm(xp.stack([norm.to_device(norms[0].device) for norm in norms]))


def clip_by_global_norm(grads: _T, max_norm: float | Tensor) -> _T:
    """The gradients, all scaled down by one factor if their `global_norm` is over `max_norm`."""
    name = "clip_by_global_norm"
    # The 1e-6 is torch's.
    factor = xp.minimum(checked_scalar(name, "max_norm", max_norm) / (_norm(name, grads) + 1e-6), 1)
    on = functools.cache(factor.to_device)  # A model's layers may live on several devices.
    return _map(name, lambda g: widened(g) * on(g.device), grads)


def clip_by_value(grads: _T, limit: float | Tensor) -> _T:
    """The gradients, with each element clipped to between `-limit` and `limit`."""
    limit = checked_scalar("clip_by_value", "limit", limit)
    return _map("clip_by_value", lambda g: xp.clip(widened(g), -limit, limit), grads)


def _map(name: str, f: Callable[[Tensor], Tensor], grads: _T) -> _T:
    leaves, structure = tree.flatten(grads)
    for i, g in trained(name, grads).items():
        leaves[i] = xp.astype(f(g), g.dtype, copy=False)
    return tree.unflatten(structure, leaves)  # type: ignore[no-any-return]
