"""The structure of a document's functions, checked before anything is built from it."""

from __future__ import annotations

import graphlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

from abstract_api.backend import OPS
from abstract_api.backend.tracing import why_missing
from abstract_api.errors import FormatError
from abstract_graph._files import limits
from abstract_graph._files.schema import brief, entry, fields, typed, within
from abstract_graph._view import value_names


class OperationEntry(NamedTuple):
    """An operation as a document gives it."""

    name: str
    op: str
    inputs: list[str]
    outputs: int
    attrs: dict[str, Any]
    source: int


class FunctionEntry(NamedTuple):
    """A function as a document gives it."""

    name: str
    inputs: list[list[Any]]
    """The name, the dtype and the shape of each."""
    operations: list[OperationEntry]
    outputs: list[list[str]]
    """The name and the value of each."""
    equalities: list[list[Any]]
    """The sizes and the source of each."""


def function_entries(raw: Sequence[Any]) -> list[FunctionEntry]:
    """The functions, with known ops, sound references, and a nesting that is within the limits."""
    if not raw:
        raise FormatError("it holds no function")
    functions = []
    for number, item in enumerate(raw):
        with within(f"function {number}"):
            functions.append(_function(item))
    _check_nesting(functions)
    for function in functions:
        with within(f"function {brief(function.name)}"):
            _check_references(function)
    return functions


def _function(raw: Any) -> FunctionEntry:
    name, inputs, operations, outputs, equalities = fields(
        raw, "it", name=str, inputs=list, operations=list, outputs=list, equalities=list
    )
    return FunctionEntry(
        name,
        [fields(item, "an input", name=str, dtype=str, shape=object) for item in inputs],
        list(map(_operation, operations)),
        [fields(item, "an output", name=str, value=str) for item in outputs],
        [fields(item, "an equality", sizes=list, source=int) for item in equalities],
    )


def _operation(raw: Any) -> OperationEntry:
    operation = OperationEntry(
        *fields(
            raw, "an operation", name=str, op=str, inputs=list, outputs=int, attrs=dict, source=int
        )
    )
    if operation.op not in OPS:
        hint = why_missing(operation.op[:200]) or (
            "If a newer abstract_api wrote the file, upgrade to read it."
        )
        raise FormatError(
            f"{brief(operation.name)} names the unknown op {brief(operation.op)}. {hint}"
        )
    # Checking its attribute would start whichever backend the file names.
    if operation.op == "to_device":
        raise FormatError(f"{brief(operation.name)} is a to_device, which no graph can hold")
    if operation.outputs < 0:
        raise FormatError(f"{brief(operation.name)} has {brief(operation.outputs)} outputs")
    for name in operation.inputs:
        typed(name, str, "the input of an operation")
    return operation


def _function_numbers(raw: Any) -> Iterator[Any]:
    """The functions that these attribute values refer to."""
    pending = list(raw)
    for item in pending:
        if type(item) is list:
            pending += item
        elif type(item) is dict:
            pending += item.values()
            if "function" in item:
                yield item["function"]


def _check_nesting(functions: Sequence[FunctionEntry]) -> None:
    depths: list[int] = []
    sizes: list[int] = []
    unused = set(range(len(functions) - 1))
    for number, function in enumerate(functions):
        held = [n for op in function.operations for n in _function_numbers(op.attrs.values())]
        for other in held:
            entry(functions, other, "the function")
            if other >= number:
                raise FormatError(
                    f"function {number} holds function {other}, which is not defined before it: "
                    "the functions form a cycle, or are out of order"
                )
        unused.difference_update(held)
        depths.append(max((depths[other] + 1 for other in held), default=0))
        own = sum(max(operation.outputs, 1) for operation in function.operations)
        sizes.append(own + sum(sizes[other] for other in held))
        limits.check(depths[-1], limits.FUNCTION_DEPTH, "the nesting of functions")
        limits.check(
            sizes[-1], limits.EXPANDED_VALUES, "the number of values, with calls expanded,"
        )
    if unused:
        raise FormatError(f"nothing uses function {min(unused)}")


def _check_references(function: FunctionEntry) -> None:
    names: set[str] = set()
    values: set[str] = set()

    def define(new: Sequence[str]) -> None:
        for name in new:
            if name in names:
                raise FormatError(f"the name {brief(name)} is given twice")
            names.add(name)

    define([name for name, _, _ in function.inputs])
    values |= names
    ports = set(names)
    for operation in function.operations:
        for name in operation.inputs:
            if name not in values:
                _refuse_input(function, operation, name)
        made = value_names(operation.name, operation.outputs)
        define(made if operation.outputs == 1 else [operation.name, *made])
        values.update(made)
    for name, value in function.outputs:
        if value not in values:
            raise FormatError(
                f"the output {brief(name)} is dangling: nothing is named {brief(value)}"
            )
        if name in ports or (name in names and name != value):
            raise FormatError(f"the name {brief(name)} is given twice")
        ports.add(name)


def _refuse_input(function: FunctionEntry, operation: OperationEntry, name: str) -> NoReturn:
    """Say why an operation reads a value that nothing before it defines."""
    operations = function.operations
    producers = {v: op.name for op in operations for v in value_names(op.name, op.outputs)}
    if name not in producers:
        raise FormatError(
            f"{brief(operation.name)} has a dangling input: no value is named {brief(name)}"
        )
    needs = {op.name: [producers[v] for v in op.inputs if v in producers] for op in operations}
    try:
        graphlib.TopologicalSorter(needs).prepare()
    except graphlib.CycleError as error:
        raise FormatError(f"the operations form a cycle: {brief(error.args[1])}") from None
    raise FormatError(f"{brief(operation.name)} reads {brief(name)}, which comes after it")
