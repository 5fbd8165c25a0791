"""A function in Graphviz's DOT language. Identifiers are made here; names appear only in labels."""

from __future__ import annotations

import itertools
import re

from abstract_api.backend import AbstractFunction
from abstract_api.backend.tracing import printable
from abstract_graph._display.labels import Lines, indented, show_attrs, subgraphs
from abstract_graph._view import GraphValue

_WIDEST_LINE = 80
_MOST_LINES = 12
_ENTITY = re.compile(r"&(?=#?\w*;)")


def to_dot(function: AbstractFunction) -> str:
    """A digraph with a node for each input, operation and output, and a cluster per subgraph."""
    return "\n".join(indented(_Writer().graph(function))) + "\n"


def _label(*lines: str) -> str:
    shown = [printable(line) for line in lines[:_MOST_LINES]] + ["..."] * (len(lines) > _MOST_LINES)
    # Graphviz refuses long strings.
    shown = [s if len(s) <= _WIDEST_LINE else s[: _WIDEST_LINE - 3] + "..." for s in shown]
    # It also passes what looks like an entity on into SVG, however that is escaped.
    shown = [_ENTITY.sub(r"\\x26", line) for line in shown]
    escaped = (line.replace("\\", "\\\\").replace('"', '\\"') for line in shown)
    return 'label="' + "\\n".join(escaped) + '"'


class _Writer:
    def __init__(self) -> None:
        self._serials = itertools.count()
        self._clusters: dict[AbstractFunction, int] = {}
        # An edge inside a cluster would draw its other end into that cluster.
        self._uses: list[str] = []

    def graph(self, function: AbstractFunction) -> Lines:
        yield "digraph {"
        yield iter(
            [
                'graph [compound=true, labelloc=t, fontname="Helvetica"]',
                'node [shape=box, style=rounded, fontname="Helvetica", fontsize=11]',
                'edge [fontname="Helvetica", fontsize=9]',
            ]
        )
        yield self._contents(function, None)
        yield iter(self._uses)
        yield "}"

    def _contents(self, function: AbstractFunction, cluster: int | None) -> Lines:
        yield _label(function.name)
        made_by: dict[GraphValue, str] = {}
        for value in function.inputs:
            made_by[value] = node = f"n{next(self._serials)}"
            label = _label(value.name, str(value.spec))
            yield f"{node} [{label}, style=filled, fillcolor=lightblue]"

        def edge(value: GraphValue, to: str, position: int | None = None) -> str:
            several = value.producer is not None and len(value.producer.outputs) > 1
            notes = [f'taillabel="{value.name.rpartition(".")[2]}"'] if several else []
            notes += [] if position is None else [f'label=" {position}"']
            return f"{made_by[value]} -> {to}" + f" [{', '.join(notes)}]" * bool(notes)

        for operation in function.operations:
            node = f"n{next(self._serials)}"
            named_so = operation.name.startswith(f"{operation.type}_")
            title = operation.name if named_so else f"{operation.name}: {operation.type}"
            specs = map(str, operation.output_specs)
            yield f"{node} [{_label(title, *show_attrs(operation), *specs)}]"
            for position, value in enumerate(operation.inputs):
                yield edge(value, node, position if len(operation.inputs) > 1 else None)
            made_by.update(dict.fromkeys(operation.outputs, node))
            for name, subgraph in subgraphs(operation).items():
                if subgraph not in self._clusters:
                    self._clusters[subgraph] = len(self._clusters)
                    yield f"subgraph cluster_{self._clusters[subgraph]} {{"
                    yield self._contents(subgraph, self._clusters[subgraph])
                    yield "}"
                used = self._clusters[subgraph]
                self._uses.append(
                    f"end{used} -> {node} [{_label(name)}, style=dashed, ltail=cluster_{used}]"
                )

        if cluster is not None:
            # An edge cannot start at a cluster, only at a node inside it.
            yield f"end{cluster} [shape=point, style=invis]"
        for name, value in zip(function.output_names, function.outputs, strict=True):
            node = f"n{next(self._serials)}"
            yield f"{node} [{_label(name)}, style=filled, fillcolor=palegreen]"
            yield edge(value, node)
            if cluster is not None:
                yield f"{node} -> end{cluster} [style=invis]"
