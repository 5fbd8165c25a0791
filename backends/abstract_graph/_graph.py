"""What a graph is made of: values, and the nodes that compute them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from abstract_api import Dim
from abstract_api.backend import Handles, OpRecord, Signature, tracing
from abstract_api.errors import Error


class GraphTensorHandle(tracing.TracingTensorHandle):
    """A value of a graph: a parameter, or an output of a node."""

    __slots__ = ()


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Node:
    """One use of an op. Its inputs are already of the dtypes that the op works in."""

    signature: Signature
    inputs: Handles
    outputs: Handles
    source: tracing.SourceLine

    @property
    def type(self) -> str:
        """The name of the op."""
        return self.signature.op.name

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(str(h.spec) for h in hs) for hs in (self.inputs, self.outputs))
        return f"<{self.type}({inputs}) -> {outputs}>"


@dataclass
class Graph:
    """Nodes in the order in which they were traced, which is an order in which they can run."""

    parameters: list[GraphTensorHandle] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    outputs: Handles = ()
    equalities: dict[tracing.Equality, tracing.SourceLine] = field(default_factory=dict)
    """What the nodes assume about symbolic dimensions, and where."""
    names: dict[Node, str] = field(default_factory=dict)
    """The names that nodes had in the file or the function that they come from."""

    def replay(
        self,
        inputs: Sequence[Any],
        sizes: Mapping[Dim, Any],
        execute: Callable[[OpRecord, Handles, tracing.Attrs], Handles],
    ) -> Handles:
        """Give each node to `execute`, with other inputs and with `sizes` for the symbols."""
        values: dict[Any, Any] = dict(zip(self.parameters, inputs, strict=True))
        for node in self.nodes:
            op, attrs = node.signature.op, node.signature.attrs
            if sizes and attrs and tracing.symbols(tuple(attrs.values())):
                attrs = op.bind(
                    {name: tracing.substitute(value, sizes) for name, value in attrs.items()}
                )
            try:
                with tracing.on_behalf_of(node.source):
                    results = execute(op, tuple([values[handle] for handle in node.inputs]), attrs)
            except Error as error:
                error.add_note(f"in {op.name}, traced at {node.source}")
                raise
            values.update(zip(node.outputs, results, strict=True))
        return tuple(values[handle] for handle in self.outputs)
