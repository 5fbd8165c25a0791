"""Working inside a torch program: its tensors, its autograd and its optimisers."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from abstract_api import nn, tree
from abstract_api._array.tensor import Device, Tensor
from abstract_api._core.hidden_arrays import map_arrays, refuse_hidden_arrays
from abstract_api._core.interfaces import AbstractContext
from abstract_api._core.specs import TensorSpec
from abstract_api._plugins.registry import torch_bridge
from abstract_api._support import pytrees
from abstract_api._support.public_paths import pickled
from abstract_api._transforms.autodiff.tape import Linearized
from abstract_api._transforms.base.higher_order import Tensors
from abstract_api.errors import ArgumentError
from abstract_api.nn._modules.leaf_paths import leaf_paths

if TYPE_CHECKING:
    import torch


def to_torch(tensors: Any, /) -> Any:
    """A tensor, or a tree of them, as torch's. They share its memory, so do not write to them.

    Other leaves are kept, unless they hold tensors: see `ab.to_device`.
    """
    convert = torch_bridge().to_torch
    return map_arrays("to_torch", convert, tensors, lambda x: isinstance(x, Tensor))


def from_torch(tensors: Any, /, *, device: Device = None) -> Any:
    """A torch tensor, or a tree of them, as tensors that borrow its memory.

    Each stays on its own device unless `device` is given; "numpy" shares memory with torch's CPU.
    Other leaves are kept, unless they hold torch tensors, as a torch module does: that raises.
    """
    bridge = torch_bridge()
    return map_arrays(
        "from_torch", lambda x: bridge.from_torch(x, device), tensors, bridge.is_tensor
    )


def torch_module(model: Any, apply: Callable[..., Any] | None = None) -> torch.nn.Module:
    """A `torch.nn.Module` that owns a copy of the tree `model`, and trains under torch's autograd.

    Calling it calls `model(*args, **kwargs)`, or `apply(model, *args, **kwargs)`, with torch's
    tensors going in and coming out. Its method `unwrap()` gives the model as it has been trained.
    """
    if not callable(model if apply is None else apply):
        kind = type(model if apply is None else apply).__name__
        raise ArgumentError(
            f"torch_module: a {kind} cannot be called. Pass a callable tree such as an "
            "ab.nn.Module, or a tree of parameters and then a function that takes it first."
        )
    if any(isinstance(leaf, TensorSpec) for leaf in tree.leaves(model)):
        raise ArgumentError("torch_module: the model holds specs. Load or draw its weights first.")
    refuse_hidden_arrays("torch_module", tree.leaves(model))
    parts, structure = pytrees.flatten_down_to(nn.Module, model)
    # From here on requires_grad says what is frozen, and torch code may change it.
    unfrozen = [nn.unfreeze(part) if isinstance(part, nn.Module) else part for part in parts]
    module: torch.nn.Module = torch_bridge().wrap_model(
        model,
        apply,
        paths=[(path.name or "weight", path.number) for path in leaf_paths(model)],
        trainable=nn.trainable(model),
        unfrozen=tree.structure(structure.unflatten(unfrozen)),
        linearize=_linearize,
    )
    return module


@pickled
def _linearize(
    f: Callable[..., Tensors], inputs: Tensors, wanted: Sequence[bool], device: AbstractContext
) -> tuple[Linearized, list[bool]]:
    """A recorded run of `f`, and for each output whether it has a derivative.

    Unlike with `vjp`, an unused input gets None and not zeros, so torch's optimisers skip it.
    """
    run = Linearized(f, inputs, wanted, device)
    # A tape and its values refer to each other, and would wait for the garbage collector.
    weakref.finalize(run, run.tape.discard)
    return run, list(map(run.tape.owns, run.results))
