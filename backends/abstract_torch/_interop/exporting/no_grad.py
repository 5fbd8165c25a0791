"""Keeps the meaning of `no_grad` and its kin, which torch's export would forget."""

from __future__ import annotations

import contextlib
import operator
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from abstract_api.errors import UnsupportedError


@contextlib.contextmanager
def detaching_no_grad(root: fx.GraphModule) -> Iterator[None]:
    """For a while, have each `no_grad` region of the graph detach what it reads."""
    regions = [
        getattr(module, node.args[1].target)
        for module in root.modules()
        if isinstance(module, fx.GraphModule)
        for node in module.graph.nodes
        if "wrap_with_set_grad_enabled" in str(node.target) and node.args[0] is False
    ]
    added = [(region, _detach_inputs(region.graph)) for region in regions]
    for region in regions:
        region.recompile()
    try:
        yield
    finally:
        for region, nodes in added:
            for node in nodes:
                node.replace_all_uses_with(node.args[0])
                region.graph.erase_node(node)
            region.recompile()


def _detach_inputs(graph: fx.Graph) -> list[Any]:
    """A tensor from outside that the region writes to keeps its gradient, as in torch."""
    outer: set[fx.Node] = set()  # The inputs, views of them, and those after a write.
    written: set[fx.Node] = set()
    added = []
    for node in list(graph.nodes):
        first = node.args[0] if node.args else None
        writes = hasattr(node.target, "_schema") and node.target._schema.is_mutable
        is_view = node.target is operator.getitem or _is_view(node.target)
        aliases = (writes or is_view) and isinstance(first, fx.Node) and first in outer
        for source in node.all_input_nodes:
            is_kept = (aliases and source is first) or (node.op == "output" and source in written)
            if source in outer and not is_kept and torch.is_tensor(source.meta.get("val")):
                with graph.inserting_before(node):
                    added.append(graph.call_function(torch.ops.aten.detach.default, (source,)))
                added[-1].meta.update(source.meta)
                node.replace_input_with(source, added[-1])
        if aliases or node.op == "placeholder":
            outer.add(node)
        if aliases and writes:
            written.add(node)
    return added


def _is_view(target: Any) -> bool:
    return bool(getattr(target, "is_view", False))


@contextlib.contextmanager
def inference_as_no_grad() -> Iterator[None]:
    """For a while, `torch.inference_mode` is `no_grad` on this thread, as only that is recorded."""
    cls: Any = torch.inference_mode
    enter, leave, thread = cls.__enter__, cls.__exit__, threading.get_ident()

    def entered(self: Any) -> None:
        self.stand_in = torch.no_grad() if self.mode and threading.get_ident() == thread else None
        if self.stand_in:
            self.stand_in.__enter__()
        else:
            enter(self)

    def left(self: Any, *error: Any) -> Any:
        stand_in = getattr(self, "stand_in", None)
        return stand_in.__exit__(*error) if stand_in else leave(self, *error)

    cls.__enter__, cls.__exit__ = entered, left
    try:
        yield
    finally:
        cls.__enter__, cls.__exit__ = enter, leave


def refuse_writes_through_detach(program: Any) -> None:
    """After `y.detach().clamp_()`, `y` keeps its gradient in torch, and loses it in the export."""
    nodes, buffers = list(program.graph.nodes), program.graph_signature.inputs_to_buffers
    for position, node in enumerate(nodes):
        if not (hasattr(node.target, "_schema") and node.target._schema.is_mutable):
            continue
        written, is_detached = node.args[0], False
        while _is_view(getattr(written, "target", None)):
            is_detached |= written.target is torch.ops.aten.detach.default
            written = written.args[0]
            is_read = is_detached and not set(written.users).isdisjoint(nodes[position:])
            if is_read and written.name not in buffers and written.meta["val"].is_floating_point():
                raise UnsupportedError(
                    "from_torch_module: the model writes to a tensor through detach() or .data, "
                    "after which the export would stop its gradient. Write under torch.no_grad(), "
                    "or use x + (new - x).detach()."
                )
