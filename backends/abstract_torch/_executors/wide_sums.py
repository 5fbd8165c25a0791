"""A pass for Inductor on the CPU, whose code adds thousands of floats in a row and loses digits.

y = sum(x, [0])    ->    wide = sum(x, [0], dtype=float64)
                         y = convert_element_type(wide, float32)

It runs after Inductor's decompositions, and so also finds the sums inside softmax and the norms.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from torch._inductor.custom_graph_pass import CustomGraphPass

aten = torch.ops.aten
_SUMS = aten.sum.default, aten.sum.dim_IntList, aten.mean.default, aten.mean.dim
_convert = torch.ops.prims.convert_element_type.default
# Shorter sums are good to five digits, and are left quick.
_LONGEST_PLAIN = 1024
_IN_DOUBLE = {"dtype": torch.float64}


class WideSums(CustomGraphPass):
    """Makes each long sum of float32 accumulate in float64."""

    def __call__(self, graph: torch.fx.Graph) -> None:
        for node in [node for node in graph.nodes if node.target in _SUMS]:
            terms, result = node.args[0].meta["val"], node.meta["val"]
            if result.dtype is torch.float32 and terms.numel() > _LONGEST_PLAIN * result.numel():
                with graph.inserting_before(node):
                    wide = graph.call_function(
                        node.target, node.args, {**node.kwargs, **_IN_DOUBLE}
                    )
                wide.meta["val"] = result.to(torch.float64)
                node.target, node.args, node.kwargs = _convert, (wide, torch.float32), {}

    def uuid(self) -> Any:
        """What Inductor's cache on disk knows this pass by."""
        return Path(__file__).read_bytes()
