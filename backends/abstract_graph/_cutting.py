"""Cutting out the part of a graph that lies between feeds and fetches."""

from __future__ import annotations

import contextlib
import copy
from collections import Counter
from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from typing import Any

from abstract_api import Dim
from abstract_api.backend import Handles, OpRecord, TensorSpec
from abstract_api.backend.tracing import (
    Attrs,
    Equality,
    collect_equalities,
    is_symbol,
    namesake,
    on_behalf_of,
    same,
    substitute,
    symbols,
    unify,
)
from abstract_api.errors import ArgumentError, ShapeError
from abstract_graph._graph import Graph, Node
from abstract_graph._recorder import Recorder
from abstract_graph._view import GraphValue, Operation, View, values_of

_MOST_LISTED = 8


def listed(names: Iterable[str]) -> str:
    """Names as an error lists them."""
    shown = list(map(repr, names))
    more = len(shown) - _MOST_LISTED
    return ", ".join(shown[:_MOST_LISTED]) + f" and {more} more" * (more > 0)


def needed_operations(
    view: View, fetches: Sequence[GraphValue | Operation], known: Container[GraphValue]
) -> list[Operation]:
    """The operations that lead from the `known` values to the fetches, in order."""
    needed = {item for item in fetches if isinstance(item, Operation) and not item.outputs}
    pending = [*values_of(fetches), *(value for operation in needed for value in operation.inputs)]
    missing = set()
    for value in pending:
        if value in known or value.producer in needed:
            continue
        if value.producer is None:
            missing.add(value)
        else:
            needed.add(value.producer)
            pending += value.producer.inputs
    if missing:
        inputs = listed(value.name for value in view.inputs if value in missing)
        raise ArgumentError(
            f"fetching {listed(item.name for item in fetches)} needs a feed for {inputs}"
        )
    return sorted(needed, key=lambda operation: operation.position)


def solve(pairs: Sequence[Equality]) -> tuple[dict[Dim, Any], list[Equality]]:
    """What pairs of a traced and a given size tell: sizes to substitute, and what must be equal.

    A symbol is known if it stands alone, or in a size such as `6*n + 1`. Any other size is known
    only as a whole.
    """
    sizes: dict[Any, Any] = {}
    for traced, given in pairs:
        if is_symbol(traced):
            sizes.setdefault(traced, given)
    implied: list[Equality] = []
    for traced, given in pairs:
        unknown = [symbol for symbol in symbols(traced) if symbol not in sizes]
        if len(unknown) == 1 and (line := _as_line(traced, unknown[0])):
            size = sizes[unknown[0]] = (given - substitute(line[1], sizes)) // line[0]
            implied.append((abs(size), size))
    for traced, given in pairs:
        if any(symbol not in sizes for symbol in symbols(traced)):
            sizes.setdefault(traced, given)
    return sizes, [*((substitute(traced, sizes), given) for traced, given in pairs), *implied]


def _as_line(size: Any, symbol: Dim) -> tuple[int, Any] | None:
    """The slope and the offset of `size` as a function of `symbol`, if that is a straight line."""
    with contextlib.suppress(ShapeError):  # The symbol may be a divisor.
        offset = substitute(size, {symbol: 0})
        slope = substitute(size, {symbol: 1}) - offset
        if isinstance(slope, int) and same(size, slope * symbol + offset):
            return slope, offset
    return None


def check_sizes_known(
    view: View, operations: Sequence[Operation], sizes: Mapping[Dim, Any], shown: Collection[Dim]
) -> None:
    """Raise if an operation has a dimension among its attributes that the feeds do not show."""
    for operation in operations:
        for symbol in symbols(substitute(tuple(operation.attrs.values()), sizes)):
            if symbol not in shown:
                having = (
                    value.name
                    for value in view.inputs
                    if any(same(size, symbol) for size in value.spec.shape or ())
                )
                raise ArgumentError(
                    f"{operation.name!r} needs the dimension {symbol}, which no feed shows. "
                    f"Feed a value that has it, such as {listed(having)}."
                )


def cut(view: View, feeds: object, fetches: object) -> tuple[Graph, list[str]]:
    """The graph from the values `feeds` to the values `fetches`, and the names of them all."""
    inputs, wanted = values_of(view.find_all(feeds)), view.find_all(fetches)
    outputs = values_of(wanted)
    if repeated := [value.name for value, count in Counter(inputs).items() if count > 1]:
        raise ArgumentError(f"the feeds have {listed(repeated)} more than once")
    operations = needed_operations(view, wanted, set(inputs))

    # A call binds only symbols that stand alone, so a size made of others becomes a symbol itself.
    dims = dict.fromkeys(n for v in inputs for n in v.spec.shape or () if isinstance(n, Dim))
    # But a symbol never broadcasts, so a size that did, such as that of x[:1], becomes 1.
    ones = {a for a, b in view.graph.equalities if same(b, 1)}
    given = {
        dim: dim if symbols(dim) <= dims.keys() else 1 if dim in ones else namesake(dim)
        for dim in dims
    }
    sizes, equalities = solve(list(given.items()))
    context = Recorder()
    parameters = [
        context.add_parameter(TensorSpec(substitute(value.spec.shape, given), value.spec.dtype))
        for value in inputs
    ]
    check_sizes_known(view, operations, sizes, context.dimensions)
    _assume(context, equalities)
    for equality, source in view.graph.equalities.items():
        with on_behalf_of(source):
            _assume(context, [substitute(equality, sizes)])

    names = (operation.name for operation in operations)

    def execute(op: OpRecord, handles: Handles, attrs: Attrs) -> Handles:
        results = context.execute(op, handles, attrs)
        context.graph.names[context.graph.nodes[-1]] = next(names)
        return results

    results = part(inputs, operations, outputs).replay(parameters, sizes, execute)
    return context.finish(results), [value.name for value in (*inputs, *outputs)]


def _assume(context: Recorder, equalities: Iterable[Equality]) -> None:
    with collect_equalities() as undecided:
        for a, b in equalities:
            unify(a, b)
    context.assume(undecided)


def part(
    inputs: Sequence[GraphValue], operations: Sequence[Operation], outputs: Sequence[GraphValue]
) -> Graph:
    """A graph of just these. An input wins over an operation that computes it among others."""
    fed = {value.handle for value in inputs}
    nodes = [
        Node(
            operation.signature,
            tuple(value.handle for value in operation.inputs),
            tuple(copy.copy(v.handle) if v.handle in fed else v.handle for v in operation.outputs),
            operation.source,
        )
        for operation in operations
    ]
    parameters: list[Any] = [value.handle for value in inputs]
    return Graph(parameters, nodes, tuple(value.handle for value in outputs))
