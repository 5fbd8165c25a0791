"""Keeps the `backward` of a `torch.autograd.Function`, which torch.export would drop.

During the export, each `forward` also runs its `backward`, on cotangents that a marker op makes
up. A second marker ties the results to the gradients. Whatever depends on the first marker is then
moved out of the graph, into a rule for `ab.custom_vjp`.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from abstract_api.errors import UnsupportedError

COTANGENT, WITH_BACKWARD = "abstract_api.cotangent.default", "abstract_api.with_backward.default"
_markers: Any = torch.library.Library("abstract_api", "FRAGMENT")  # type: ignore[no-untyped-call]
_markers.define("cotangent(Tensor result) -> Tensor")
_markers.impl("cotangent", torch.empty_like, "CompositeExplicitAutograd")
_markers.define(
    "with_backward(str name, Tensor[] results, Tensor[] inputs, Tensor[] cotangents, "
    "Tensor[] gradients) -> Tensor[]"
)
_markers.impl(
    "with_backward", lambda _, ys, *rest: [y.clone() for y in ys], "CompositeExplicitAutograd"
)


def _subclasses(cls: Any) -> Iterator[Any]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _functions() -> dict[Any, Any]:
    """Each user's `Function`, with its `forward`. torch's own have the derivative of theirs."""
    classes = (c for c in _subclasses(torch.autograd.Function) if c.__module__[:6] != "torch.")
    return {cls: cls.forward for cls in classes}


@contextlib.contextmanager
def tracing_backwards() -> Iterator[set[type]]:
    """For a while, have each `forward` add the markers. Gives the classes that have done so."""
    marked: set[type] = set()
    functions = _functions()
    own = {cls: vars(cls).get("forward") for cls in functions}
    for cls, forward in functions.items():
        cls.forward = staticmethod(_marking(cls, forward, marked))
    try:
        yield marked
    finally:
        for cls, forward in own.items():
            if forward is None:
                del cls.forward
            else:
                cls.forward = forward


class _Context:
    """The `ctx` of a `backward` that runs before its `forward` has returned."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.saved_tensors: Sequence[Any] = ()
        self.non_differentiable: Sequence[Any] = ()

    def save_for_backward(self, *tensors: Any) -> None:
        self.saved_tensors = tensors

    def mark_non_differentiable(self, *tensors: Any) -> None:
        self.non_differentiable = tensors

    def mark_dirty(self, *tensors: Any) -> None:
        raise UnsupportedError(
            "from_torch_module: a torch.autograd.Function of the model writes to its argument. "
            "Have it return a new tensor."
        )

    def save_for_forward(self, *tensors: Any) -> None:
        pass

    def set_materialize_grads(self, value: bool) -> None:
        pass


def _has_gradient(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and (x.is_floating_point() or x.is_complex())


def _marking(cls: Any, forward: Callable[..., Any], marked: set[type]) -> Callable[..., Any]:
    thread = threading.get_ident()
    takes_context = cls.setup_context is torch.autograd.Function.setup_context

    @functools.wraps(forward)
    def marking(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or threading.get_ident() != thread:
            return forward(*args, **kwargs)
        if kwargs or torch.is_grad_enabled() or (takes_context and isinstance(args[0], _Context)):
            return forward(*args, **kwargs)  # It is called as a plain function, not by `apply`.
        marked.add(cls)
        inputs = args[takes_context:]
        context = _Context(tuple(map(_has_gradient, inputs)))
        result = forward(context, *inputs) if takes_context else forward(*inputs)
        if not takes_context:
            cls.setup_context(context, inputs, result)
        results = _with_backward(cls, context, inputs, result)
        return tuple(results) if isinstance(result, tuple) else results[0]

    return marking


def _with_backward(cls: Any, context: _Context, inputs: Sequence[Any], result: Any) -> list[Any]:
    markers: Any = torch.ops.abstract_api
    results = list(result) if isinstance(result, tuple) else [result]
    fixed = set(map(id, context.non_differentiable))
    varied = [i for i, y in enumerate(results) if _has_gradient(y) and id(y) not in fixed]
    cotangents = {i: markers.cotangent(results[i]) for i in varied}
    zeros = [torch.zeros_like(y) if torch.is_tensor(y) else None for y in results]
    try:
        found = cls.backward(context, *(cotangents.get(i, zero) for i, zero in enumerate(zeros)))
        found = found if isinstance(found, tuple) else (found,)
        pairs = [
            (x, g.sum_to_size(x.shape).to(x.dtype))
            for x, g in zip(inputs, found[: len(inputs)], strict=True)
            if _has_gradient(x) and g is not None
        ]
        sources, gradients = [x for x, _ in pairs], [g for _, g in pairs]
    except Exception:  # The model still runs. Inputs without gradients say that it cannot train.
        sources, gradients = list(filter(_has_gradient, inputs)), []
    given = [results[i] for i in varied]
    results = [y.detach() if torch.is_tensor(y) else y for y in results]
    if varied:
        tied = markers.with_backward(
            cls.__name__, given, sources, [*cotangents.values()], gradients
        )
        for i, y in zip(varied, tied, strict=True):
            results[i] = y
    return results


def backward_nodes(graph: fx.Graph) -> set[fx.Node]:
    """The nodes that depend on a made-up cotangent."""
    found: set[fx.Node] = set()
    for node in graph.nodes:
        is_rule = str(node.target) == WITH_BACKWARD
        sources = [*node.args[1], *node.args[2]] if is_rule else node.all_input_nodes
        if str(node.target) == COTANGENT or not found.isdisjoint(sources):
            found.add(node)
    if graph.output_node() in found:
        raise UnsupportedError(
            "from_torch_module: the backward of a torch.autograd.Function of the model writes to "
            "a buffer or an argument, which a gradient rule of ours cannot."
        )
    return found


def unmarked_finder(marked: Collection[type]) -> Callable[[fx.Node], str | None]:
    """Gives the `Function` that a node comes from, if its `backward` was not traced.

    Only the node's stack trace tells. That is all there is for a finished `ExportedProgram`.
    """
    lines = {}
    functions = _functions()
    traced = {functions.get(cls) for cls in marked}
    for cls, forward in functions.items():
        code = getattr(inspect.unwrap(forward), "__code__", None)
        if code and forward not in traced and forward is not torch.autograd.Function.forward:
            lines.update({(code.co_filename, n): cls.__name__ for *_, n in code.co_lines()})

    def find(node: fx.Node) -> str | None:
        frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
        return next(filter(None, (lines.get((file, int(n))) for file, n in frames)), None)

    return find
