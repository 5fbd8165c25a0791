"""Keeps the meaning of `torch.no_grad` regions, which torch's decomposition would forget."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx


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
