"""The text form of a function. It is for reading, and nothing parses it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from abstract_api.backend import AbstractFunction
from abstract_api.backend.tracing import printable
from abstract_graph._display.labels import (
    Lines,
    indented,
    show_attrs,
    show_name,
    show_source,
    subgraphs,
)
from abstract_graph._view import GraphValue, Operation


def text_lines(function: AbstractFunction) -> Iterator[str]:
    """A line for each operation. A subgraph is written out below its first use."""
    return map(printable, indented(_function(function, "", {})))


def _function(function: AbstractFunction, lead: str, labels: dict[object, str]) -> Lines:
    if function in labels:
        yield f"{lead}function {labels[function]}, as above"
        return
    # Every lambda has the same name, so a subgraph also gets a number.
    labels[function] = show_name(function.name) + f" #{len(labels)}" * bool(labels)
    yield f"{lead}function {labels[function]}({_declared(function.inputs)}):"
    yield _body(function, labels)


def _body(function: AbstractFunction, labels: dict[object, str]) -> Lines:
    for operation in function.operations:
        yield _operation(operation)
        for name, subgraph in subgraphs(operation).items():
            yield _function(subgraph, f"{name} = ", labels)
    results = (
        show_name(name) + f"={show_name(value.name)}" * (name != value.name)
        for name, value in zip(function.output_names, function.outputs, strict=True)
    )
    yield f"return {', '.join(results)}".rstrip()


def _operation(operation: Operation) -> str:
    arguments = [*(show_name(value.name) for value in operation.inputs), *show_attrs(operation)]
    results = _declared(operation.outputs) or f"{show_name(operation.name)}: ()"
    return f"{results} = {operation.type}({', '.join(arguments)})  # {show_source(operation)}"


def _declared(values: Iterable[GraphValue]) -> str:
    return ", ".join(f"{show_name(value.name)}: {value.spec}" for value in values)
