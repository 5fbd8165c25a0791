"""A model as a `torch.nn.Module`, each call of which is one node of torch's autograd graph."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from optree import PyTreeSpec

import abstract_api as ab
from abstract_api.errors import ArgumentError
from abstract_torch._context import context_for, to_torch
from abstract_torch._interop.autograd import borrowed, owned

_Flat = Callable[..., Sequence[ab.Tensor]]
_Linearize = Callable[[_Flat, Sequence[ab.Tensor], Sequence[bool], ab.AbstractContext], Any]
"""Runs a function, recording what depends on the flagged inputs. It gives a tape, which has
`outputs` and `vjp`, and flags the outputs that have a derivative."""


class _Run(NamedTuple):
    """A function from tensors to a list of them, and which of its inputs need gradients."""

    f: _Flat
    wanted: Sequence[bool]
    linearize: _Linearize
    device: ab.AbstractContext

    def record(self, inputs: Sequence[ab.Tensor]) -> Any:
        return self.linearize(self.f, inputs, self.wanted, self.device)


def _differentiable(
    f: _Flat, inputs: Sequence[torch.Tensor], linearize: _Linearize, device: ab.AbstractContext
) -> tuple[torch.Tensor, ...]:
    """`f(*inputs)`, as one node of torch's autograd graph."""
    wanted = [torch.is_grad_enabled() and x.requires_grad for x in inputs]
    return _Node.apply(_Run(f, wanted, linearize, device), *inputs)  # type: ignore[no-any-return,no-untyped-call]


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: _Run, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        tape, varying = run.record(list(map(borrowed, inputs)))
        # Only a saved tensor keeps the tape alive, so it is freed whenever torch frees those: after
        # a backward pass without retain_graph, or at once under torch.utils.checkpoint.
        keeper: Any = torch.empty(0)
        keeper.tape = tape
        ctx.run, ctx.tape = run, weakref.ref(tape)
        # The tape borrows the inputs. Saving them has torch notice if one is written to.
        ctx.save_for_backward(keeper, *inputs)
        ctx.set_materialize_grads(False)
        outputs = tuple(map(owned, tape.outputs))
        # Running statistics, for one, would otherwise chain each step's graph to the next.
        ctx.mark_non_differentiable(*[y for y, v in zip(outputs, varying, strict=True) if not v])
        return outputs

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        run, inputs = ctx.run, ctx.saved_tensors[1:]
        # With create_graph=True, the gradients must themselves depend on the inputs.
        tape = None if torch.is_grad_enabled() else ctx.tape()

        def gradients(primals: Sequence[ab.Tensor], given: Sequence[ab.Tensor | None]) -> Any:
            return (tape or run.record(primals)[0]).vjp(given, keep=True)

        return None, *_call(gradients, (inputs, cotangents), run.linearize, run.device)


def _call(
    f: Callable[..., Any], args: Sequence[Any], linearize: _Linearize, device: ab.AbstractContext
) -> Any:
    """`f(*args)`, where the arguments and the result are trees with torch's tensors in them."""
    tensors, with_inputs = _take_out(args, torch.Tensor)
    with_outputs = None

    def flat(*inputs: ab.Tensor) -> list[ab.Tensor]:
        nonlocal with_outputs
        outputs, with_outputs = _take_out(f(*with_inputs(inputs)), ab.Tensor)
        return outputs

    outputs = _differentiable(flat, tensors, linearize, device)
    assert with_outputs is not None
    return with_outputs(outputs)


def _take_out(value: Any, kind: type) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
    """The leaves of this kind, and a function that gives the tree with others in their place."""
    leaves, structure = ab.tree.flatten(value)
    # None is never a leaf, so it can mark the gaps.
    rest = [None if isinstance(leaf, kind) else leaf for leaf in leaves]

    def put_back(tensors: Sequence[Any]) -> Any:
        remaining = iter(tensors)
        return ab.tree.unflatten(structure, [next(remaining) if x is None else x for x in rest])

    return [leaf for leaf in leaves if isinstance(leaf, kind)], put_back


class Path(tuple[str, ...]):
    """Where in a module one of its model's tensors is kept."""

    __module__ = "abstract_torch"  # The path that pickle stores.


class WrappedModel(torch.nn.Module):
    """A model whose tensors are this module's parameters and buffers."""

    __module__ = "abstract_torch"

    def __init__(
        self,
        model: Any,
        apply: Callable[..., Any] | None,
        *,
        paths: Sequence[tuple[str, int]],
        trainable: Sequence[bool],
        unfrozen: PyTreeSpec,
        linearize: _Linearize,
    ) -> None:
        """`paths` are names with the numbers of their leaves. Calls use `unfrozen`."""
        super().__init__()
        self._function, self._thawed, self._linearize = apply, unfrozen, linearize
        leaves, self._structure = ab.tree.flatten(model)
        self._leaves = list(leaves)
        copies: dict[int, torch.Tensor] = {}
        for name, i in paths:
            leaf = leaves[i]
            if isinstance(leaf, ab.Tensor | np.ndarray | torch.Tensor):
                if id(leaf) not in copies:
                    copies[id(leaf)] = _parameter_or_buffer(leaf, trainable[i])
                self._leaves[i] = self._register(name, copies[id(leaf)])

    def _register(self, name: str, tensor: torch.Tensor) -> Path:
        *parents, last = path = Path(name.split("."))
        owner: torch.nn.Module = self
        try:
            for step in parents:
                if not isinstance(getattr(owner, step, None), torch.nn.Module):
                    owner.add_module(step, torch.nn.Module())
                owner = owner.get_submodule(step)
            if hasattr(owner, last):
                raise KeyError(f"attribute {last!r} already exists")
            if isinstance(tensor, torch.nn.Parameter):
                owner.register_parameter(last, tensor)
            else:
                owner.register_buffer(last, tensor)
        except KeyError as error:
            raise ArgumentError(
                f"torch_module: a torch.nn.Module cannot have a parameter named {name!r} "
                f"({error.args[0]}). Rename that field or key."
            ) from None
        return path

    def _model(self, structure: PyTreeSpec) -> Any:
        """The model, with torch's tensors. They are looked up each time, as torch may swap them."""
        leaves = [
            functools.reduce(getattr, leaf, self) if isinstance(leaf, Path) else leaf
            for leaf in self._leaves
        ]
        return ab.tree.unflatten(structure, leaves)

    # torch.compile has nothing to gain from tracing our dispatcher, and would freeze its caches.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call the model on trees of torch tensors."""
        call = self._model(self._thawed), args, kwargs
        first = next((x for x in ab.tree.leaves(call) if isinstance(x, torch.Tensor)), None)
        device = context_for("cpu" if first is None else str(first.device))
        # Such as a random key, which was made before the module was moved.
        call = ab.tree.map(lambda x: x.to_device(device) if isinstance(x, ab.Tensor) else x, call)
        return _call(self._evaluate, call, self._linearize, device)

    def _evaluate(self, model: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self._function is None:
            return model(*args, **kwargs)
        return self._function(model, *args, **kwargs)

    def unwrap(self) -> Any:
        """The model with a copy of the present parameters, on their device."""
        tensors, with_tensors = _take_out(self._model(self._structure), torch.Tensor)
        distinct = {id(x): x for x in tensors}
        copies = {key: borrowed(x.detach().clone()) for key, x in distinct.items()}
        return with_tensors([copies[id(x)] for x in tensors])


def _parameter_or_buffer(leaf: Any, trainable: bool) -> torch.Tensor:
    x = borrowed(leaf) if isinstance(leaf, torch.Tensor) else ab.asarray(leaf)
    # torch's optimisers write in place, and a tensor of ours never changes.
    tensor = to_torch(x).clone(memory_format=torch.contiguous_format)
    if tensor.is_floating_point() or tensor.is_complex():
        return torch.nn.Parameter(tensor, requires_grad=trainable)
    return tensor
