"""What `abstract-api inspect` says about a graph file."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from abstract_api._array.conversion import CONSTANT
from abstract_api._core.interfaces import AbstractFunction
from abstract_api.rtti import isa


def describe_function(function: AbstractFunction) -> Iterator[str]:
    """A function's signature, and how much it holds. What is shared is counted once."""
    yield f"function: {function.name}"
    for title, names, specs in [
        ("inputs", function.input_names, function.input_specs),
        ("outputs", function.output_names, function.output_specs),
    ]:
        yield f"{title}: {len(names)}"
        yield from (f"  {name}: {spec}" for name, spec in zip(names, specs, strict=True))

    functions, seen = [function], {function}
    types: Counter[str] = Counter()
    constants = {}
    for each in functions:
        for operation in each.operations:
            types[operation.type] += 1
            for value in operation.attrs.values():
                if operation.type == CONSTANT.name:
                    constants[id(value)] = value.nbytes
                elif isa(value, AbstractFunction) and value not in seen:
                    seen.add(value)
                    functions.append(value)
    yield f"subgraphs: {len(functions) - 1:,}"
    yield f"constants: {len(constants):,} ({sum(constants.values()):,} bytes)"
    yield f"operations: {types.total():,}"
    yield from (f"  {name}: {count:,}" for name, count in types.most_common())
