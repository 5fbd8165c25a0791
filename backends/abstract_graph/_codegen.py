"""Turning a lowered graph into straight-line Python.

The source holds only names made here. Kernels and constants reach it as globals, so no text of the
user's can become code.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from typing import Any

from abstract_api.backend import AbstractTensorHandle, ImmediateContext, Kernel, Signature
from abstract_graph._graph import Graph


def generate(
    name: str, graph: Graph, kernels: Mapping[Signature, Kernel | None], target: ImmediateContext
) -> Callable[..., tuple[Any, ...]]:
    """A Python function that calls the kernel of each node in turn."""
    scope: dict[str, Any] = {}
    names: dict[object, str] = {p: f"p{i}" for i, p in enumerate(graph.parameters)}
    lines = [f"def run({', '.join(names.values())}):"]

    last_use = {h: node for node in graph.nodes for h in (*node.outputs, *node.inputs)}
    for handle in graph.outputs:
        last_use.pop(handle, None)
    # A dead value's variable is taken over or deleted, which frees its array at once.
    temporaries: set[AbstractTensorHandle] = set()
    free: list[str] = []
    fresh = (f"v{i}" for i in itertools.count())

    def as_global(key: object, prefix: str, value: object) -> str:
        if key not in names:
            names[key] = f"{prefix}{len(scope)}"
            scope[names[key]] = value
        return names[key]

    for node in graph.nodes:
        if node.type == "constant":
            handle = target.constant(node.signature.attrs["value"])
            as_global(node.outputs[0], "c", handle.native)  # type: ignore[attr-defined]
            continue
        kernel = as_global(node.signature, "k", kernels[node.signature])
        call = f"{kernel}({', '.join(names[handle] for handle in node.inputs)})"
        dying = [
            h for h in dict.fromkeys(node.inputs) if h in temporaries and last_use.get(h) is node
        ]
        dead = [names[handle] for handle in dying]
        for handle in node.outputs:
            names[handle] = dead.pop() if dead else free.pop() if free else next(fresh)
        temporaries.update(node.outputs)
        results = "".join(f"{names[h]}, " for h in node.outputs)
        lines.append(
            f"    {f'({results})' if node.signature.op.multiple else results[:-2]} = {call}"
        )
        dead += [names[handle] for handle in node.outputs if last_use.get(handle) is node]
        if dead:
            lines.append(f"    del {', '.join(dead)}")
            free += dead
    lines.append(f"    return ({''.join(f'{names[handle]}, ' for handle in graph.outputs)})")

    exec(compile("\n".join(lines), f"<compiled {name!r}>", "exec"), scope)
    return scope.pop("run")  # type: ignore[no-any-return]
