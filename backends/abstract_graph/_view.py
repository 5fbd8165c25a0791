"""The operations and values of a function as users see them: named, linked both ways, read-only."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from abstract_api.backend import AbstractTensorHandle, Signature, TensorSpec
from abstract_api.backend.tracing import SourceLine, suggest
from abstract_api.errors import ArgumentError
from abstract_api.rtti import isa
from abstract_graph._graph import Graph, Node

_MOST_SUGGESTED = 2000


@dataclass(frozen=True, eq=False, repr=False)
class GraphValue:
    """An input of a function, or an output of one of its operations."""

    name: str
    """The input's name, or the operation's, with `.0`, `.1` and so on if it has several."""
    handle: AbstractTensorHandle
    """The handle that stood for it while the graph was built."""
    producer: Operation | None
    """The operation that computes this value. None for an input."""
    consumers: tuple[Operation, ...] = ()
    """The operations that read this value, each once, in order."""

    @property
    def spec(self) -> TensorSpec:
        """The shape and dtype."""
        return self.handle.spec

    def __repr__(self) -> str:
        return f"<value {self.name!r}: {self.spec}>"


@dataclass(frozen=True, eq=False, repr=False)
class Operation:
    """One use of an op in a function."""

    name: str
    """A name such as `add_0`, which no other operation of the function has."""
    position: int
    """Its index in `function.operations`."""
    signature: Signature
    """The op's record, with what was inferred for this use."""
    source: SourceLine
    """Where it was traced: `source.file` and `source.line`."""
    inputs: tuple[GraphValue, ...]
    """The values that it reads."""
    outputs: tuple[GraphValue, ...] = ()
    """The values that it computes."""

    @property
    def type(self) -> str:
        """The name of the op, such as `add`."""
        return self.signature.op.name

    @property
    def consumers(self) -> tuple[Operation, ...]:
        """The operations that read any of its outputs, each once, in order."""
        found = {consumer for value in self.outputs for consumer in value.consumers}
        return tuple(sorted(found, key=lambda consumer: consumer.position))

    @property
    def output_specs(self) -> tuple[TensorSpec, ...]:
        """The shape and dtype of each output."""
        return self.signature.outputs

    @property
    def attrs(self) -> Mapping[str, Any]:
        """The attributes, with defaults filled in. A subgraph is a function among them."""
        return MappingProxyType(self.signature.attrs)

    def __repr__(self) -> str:
        inputs = ", ".join(repr(value.name) for value in self.inputs)
        outputs = ", ".join(map(str, self.output_specs))
        return f"<operation {self.name!r}: {self.type}({inputs}) -> ({outputs})>"


def value_names(operation: str, count: int) -> list[str]:
    """The names of an operation's outputs. Files refer to values by these."""
    return [operation] if count == 1 else [f"{operation}.{i}" for i in range(count)]


class View:
    """All the operations and values of a graph, and the ways to refer to them."""

    def __init__(
        self, graph: Graph, input_names: Sequence[str], output_names: Sequence[str]
    ) -> None:
        self.inputs = tuple(map(GraphValue, input_names, graph.parameters, itertools.repeat(None)))
        self._values = values = {value.handle: value for value in self.inputs}
        operations, consumers = [], defaultdict(list)
        names = _operation_names(graph, input_names, output_names)
        for position, (node, name) in enumerate(zip(graph.nodes, names, strict=True)):
            inputs = tuple([values[handle] for handle in node.inputs])
            operations.append(Operation(name, position, node.signature, node.source, inputs))
            named = zip(value_names(name, len(node.outputs)), node.outputs, strict=True)
            outputs = tuple([GraphValue(*pair, operations[-1]) for pair in named])
            # Operations and values refer to each other, so these two fields are set afterwards.
            object.__setattr__(operations[-1], "outputs", outputs)
            values.update(zip(node.outputs, outputs, strict=True))
            for value in dict.fromkeys(inputs):
                consumers[value].append(operations[-1])
        for value, readers in consumers.items():
            object.__setattr__(value, "consumers", tuple(readers))
        self.graph = graph
        self.operations = tuple(operations)
        self.outputs = tuple(values[handle] for handle in graph.outputs)
        self._named: dict[str, GraphValue | Operation] = {
            **{operation.name: operation for operation in operations},
            **{value.name: value for value in values.values()},
            **dict(zip(output_names, self.outputs, strict=True)),
        }

    def find(self, reference: object) -> GraphValue | Operation:
        """What a name, a value, an operation or a handle of the builder stands for."""
        if isinstance(reference, str):
            if reference in self._named:
                return self._named[reference]
            few = len(self._named) <= _MOST_SUGGESTED
            hint = suggest(reference, self._named) if few else "Printing the function lists them."
            raise ArgumentError(f"no value or operation is named {reference!r}. {hint}")
        if isinstance(reference, Operation):
            if reference in self.operations[reference.position : reference.position + 1]:
                return reference
        elif isinstance(reference, GraphValue):
            if self._values.get(reference.handle) is reference:
                return reference
        elif isa(reference, AbstractTensorHandle):
            if reference in self._values:
                return self._values[reference]
        else:
            raise ArgumentError(f"expected a value, an operation or a name, not {reference!r:.80}")
        raise ArgumentError(f"{reference!r} belongs to another function; use its name instead")

    def find_all(self, references: object) -> list[GraphValue | Operation]:
        """What one reference, or each in a list or a tuple of them, stands for."""
        listed = references if isinstance(references, list | tuple) else [references]
        return list(map(self.find, listed))


def values_of(found: Sequence[GraphValue | Operation]) -> list[GraphValue]:
    """`found`, with each operation replaced by its outputs."""
    return [v for item in found for v in (item.outputs if isinstance(item, Operation) else [item])]


def _operation_names(graph: Graph, inputs: Sequence[str], outputs: Sequence[str]) -> Iterator[str]:
    """The name that each node came with, if that is free, and otherwise its type and a number."""
    taken = set(inputs)
    # An operation may share its name with an output only if that is its own value.
    returned = dict(zip(outputs, graph.outputs, strict=True))

    def claim(name: str, node: Node) -> bool:
        owners = dict(zip(value_names(name, len(node.outputs)), node.outputs, strict=True))
        wanted = {name, *owners}
        if any(n in taken or (n in returned and returned[n] is not owners.get(n)) for n in wanted):
            return False
        taken.update(wanted)
        return True

    kept = {node: name for node, name in graph.names.items() if claim(name, node)}
    counters: dict[str, Iterator[int]] = defaultdict(itertools.count)
    for node in graph.nodes:
        numbered = (f"{node.type}_{i}" for i in counters[node.type])
        yield kept.get(node) or next(name for name in numbered if claim(name, node))
