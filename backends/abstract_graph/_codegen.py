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

# Python's compiler takes 4 KB for each line of a function, and more than linear time.
_NODES_PER_FUNCTION = 2000


def generate(
    name: str, graph: Graph, kernels: Mapping[Signature, Kernel | None], target: ImmediateContext
) -> Callable[..., tuple[Any, ...]]:
    """A Python function that calls the kernel of each node in turn.

    A long graph becomes several, which pass values on in the dict `s`.
    """
    scope: dict[str, Any] = {}
    is_long = len(graph.nodes) > _NODES_PER_FUNCTION
    names: dict[object, str] = {
        p: f"s[{i}]" if is_long else f"p{i}" for i, p in enumerate(graph.parameters)
    }
    header = f"def run({'s' if is_long else ', '.join(names.values())}):"
    parts: list[list[str]] = [[] for _ in range(0, len(graph.nodes) or 1, _NODES_PER_FUNCTION)]

    last_use = {h: i for i, node in enumerate(graph.nodes) for h in (*node.outputs, *node.inputs)}
    last_use.update(dict.fromkeys(graph.outputs, len(graph.nodes)))
    # A dead value's variable is taken over or deleted, which frees its array at once.
    temporaries: set[AbstractTensorHandle] = set()
    free: list[str] = []
    fresh = (f"v{i}" for i in itertools.count())

    def as_global(key: object, prefix: str, value: object) -> str:
        if key not in names:
            names[key] = f"{prefix}{len(scope)}"
            scope[names[key]] = value
        return names[key]

    def part_of(position: int) -> int:
        return min(position // _NODES_PER_FUNCTION, len(parts) - 1)

    for i, node in enumerate(graph.nodes):
        if node.type == "constant":
            handle = target.constant(node.signature.attrs["value"])
            as_global(node.outputs[0], "c", handle.native)  # type: ignore[attr-defined]
            continue
        kernel = as_global(node.signature, "k", kernels[node.signature])
        call = f"{kernel}({', '.join(names[handle] for handle in node.inputs)})"
        dying = [
            names[h] for h in dict.fromkeys(node.inputs) if h in temporaries and last_use[h] == i
        ]
        dead = [variable for variable in dying if variable[0] == "v"]
        for handle in node.outputs:
            if part_of(last_use[handle]) > part_of(i):
                names[handle] = f"s[{len(names)}]"
            else:
                names[handle] = dead.pop() if dead else free.pop() if free else next(fresh)
        temporaries.update(node.outputs)
        results = "".join(f"{names[h]}, " for h in node.outputs)
        lines = parts[part_of(i)]
        lines.append(f"{f'({results})' if node.signature.op.multiple else results[:-2]} = {call}")
        dead += [names[handle] for handle in node.outputs if last_use[handle] == i]
        free += dead
        if deleted := dead + [variable for variable in dying if variable[0] == "s"]:
            lines.append(f"del {', '.join(deleted)}")
    parts[-1].append(f"return ({''.join(f'{names[handle]}, ' for handle in graph.outputs)})")

    functions = []
    for lines in filter(None, parts):
        exec(compile("\n    ".join([header, *lines]), f"<compiled {name!r}>", "exec"), scope)
        functions.append(scope.pop("run"))
    return _in_turn(functions) if is_long else functions[0]


def _in_turn(functions: list[Callable[..., Any]]) -> Callable[..., Any]:
    def run(*arrays: Any) -> Any:
        shared = dict(enumerate(arrays))
        return [function(shared) for function in functions][-1]

    return run
