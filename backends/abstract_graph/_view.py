"""The operations and values of a function as users see them: named, linked both ways, read-only."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any

from abstract_api.backend import AbstractTensorHandle, TensorSpec
from abstract_api.backend.tracing import SourceLine, suggest
from abstract_api.errors import ArgumentError
from abstract_api.rtti import isa
from abstract_graph._graph import Graph, Node

_MOST_SUGGESTED = 2000


class Value:
    """An input of a function, or an output of one of its operations."""

    __slots__ = ("_consumers", "_handle", "_name", "_producer")

    def __init__(self, name: str, handle: AbstractTensorHandle, producer: Operation | None) -> None:
        self._name = name
        self._handle = handle
        self._producer = producer
        self._consumers: list[Operation] = []

    @property
    def name(self) -> str:
        """The input's name, or the operation's, with `.0`, `.1` and so on if it has several."""
        return self._name

    @property
    def spec(self) -> TensorSpec:
        """The shape and dtype."""
        return self._handle.spec

    @property
    def producer(self) -> Operation | None:
        """The operation that computes this value. None for an input."""
        return self._producer

    @property
    def consumers(self) -> tuple[Operation, ...]:
        """The operations that read this value, each once, in order."""
        return tuple(self._consumers)

    def __repr__(self) -> str:
        return f"<value {self.name!r}: {self.spec}>"


class Operation:
    """One use of an op in a function."""

    __slots__ = ("_inputs", "_name", "_node", "_outputs", "_position")

    def __init__(self, name: str, position: int, node: Node, inputs: tuple[Value, ...]) -> None:
        self._name = name
        self._position = position
        self._node = node
        self._inputs = inputs
        names = value_names(name, len(node.outputs))
        self._outputs = tuple(map(Value, names, node.outputs, itertools.repeat(self)))

    @property
    def type(self) -> str:
        """The name of the op, such as `add`."""
        return self._node.type

    @property
    def name(self) -> str:
        """A name such as `add_0`, which no other operation of the function has."""
        return self._name

    @property
    def inputs(self) -> tuple[Value, ...]:
        """The values that it reads."""
        return self._inputs

    @property
    def outputs(self) -> tuple[Value, ...]:
        """The values that it computes."""
        return self._outputs

    @property
    def consumers(self) -> tuple[Operation, ...]:
        """The operations that read any of its outputs, each once, in order."""
        found = {consumer for value in self._outputs for consumer in value._consumers}
        return tuple(sorted(found, key=lambda consumer: consumer._position))

    @property
    def output_specs(self) -> tuple[TensorSpec, ...]:
        """The shape and dtype of each output."""
        return self._node.signature.outputs

    @property
    def attrs(self) -> Mapping[str, Any]:
        """The attributes, with defaults filled in. A subgraph is a function among them."""
        return MappingProxyType(self._node.signature.attrs)

    @property
    def source(self) -> SourceLine:
        """Where it was traced: `source.file` and `source.line`."""
        return self._node.source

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
        self.inputs = tuple(map(Value, input_names, graph.parameters, itertools.repeat(None)))
        self._values = values = {value._handle: value for value in self.inputs}
        operations = []
        names = _operation_names(graph, input_names, output_names)
        for position, (node, name) in enumerate(zip(graph.nodes, names, strict=True)):
            operation = Operation(name, position, node, tuple([values[h] for h in node.inputs]))
            operations.append(operation)
            values.update(zip(node.outputs, operation.outputs, strict=True))
            for value in dict.fromkeys(operation.inputs):
                value._consumers.append(operation)
        self.operations = tuple(operations)
        self.outputs = tuple(values[handle] for handle in graph.outputs)
        self._named: dict[str, Value | Operation] = {
            **{operation.name: operation for operation in operations},
            **{value.name: value for value in values.values()},
            **dict(zip(output_names, self.outputs, strict=True)),
        }

    def find(self, reference: object) -> Value | Operation:
        """What a name, a value, an operation or a handle of the builder stands for."""
        if isinstance(reference, str):
            if reference in self._named:
                return self._named[reference]
            few = len(self._named) <= _MOST_SUGGESTED
            hint = suggest(reference, self._named) if few else "Printing the function lists them."
            raise ArgumentError(f"no value or operation is named {reference!r}. {hint}")
        if isinstance(reference, Operation):
            if reference in self.operations[reference._position : reference._position + 1]:
                return reference
        elif isinstance(reference, Value):
            if self._values.get(reference._handle) is reference:
                return reference
        elif isa(reference, AbstractTensorHandle):
            if reference in self._values:
                return self._values[reference]
        else:
            raise ArgumentError(f"expected a value, an operation or a name, not {reference!r:.80}")
        raise ArgumentError(f"{reference!r} belongs to another function; use its name instead")

    def find_all(self, references: object) -> list[Value | Operation]:
        """What one reference, or each in a list or a tuple of them, stands for."""
        listed = references if isinstance(references, list | tuple) else [references]
        return list(map(self.find, listed))


def values_of(found: Sequence[Value | Operation]) -> list[Value]:
    """These, with its outputs in place of each operation."""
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
