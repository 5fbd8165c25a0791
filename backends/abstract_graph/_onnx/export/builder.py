"""Collecting the nodes of a model, in its main graph and its subgraphs."""

from __future__ import annotations

import itertools
from collections import ChainMap
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from onnx import GraphProto, NodeProto, ValueInfoProto, helper

from abstract_api import Dim
from abstract_api.backend import DType, dtypes as dt
from abstract_api.backend.tracing import printable
from abstract_api.errors import UnsupportedError
from abstract_graph._onnx.export.constants import Constants
from abstract_graph._onnx.export.expr import Expr, element_type

# Protobuf parses 100 levels of messages. Each subgraph takes three, and its values take six more.
_DEEPEST_NESTING = 30
_REARRANGING = {
    "Cast",
    "Expand",
    "Identity",
    "Reshape",
    "Slice",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
}
_INEXACT = {"Conv", "ConvTranspose", "Gemm", "LayerNormalization", "MatMul", "Softmax"}


@dataclass
class _Scope:
    """The main graph, or a subgraph, while it is being written."""

    sizes: ChainMap[Dim, Expr]
    results: ChainMap[object, list[Expr]]
    """The outputs of the nodes so far, by kind, inputs and attributes."""
    nodes: list[NodeProto] = field(default_factory=list)
    checks: list[Expr] = field(default_factory=list)


class Builder:
    """Collects the nodes and constants of one model. A node goes to the innermost open graph."""

    def __init__(self, reserved: Collection[str], opset: int) -> None:
        self.opset = opset
        self.origin = "input"
        """What the next nodes are named after, which is what a runtime's errors show."""
        self._serials = itertools.count()
        self._names = (name for i in itertools.count() if (name := f"v{i}") not in reserved)
        self._scopes = [_Scope(ChainMap(), ChainMap())]
        self._read_by: dict[str, set[str]] = {}
        """The names that each subgraph reads."""
        self.constants = Constants(lambda dtype, array: Expr(self, next(self._names), dtype, array))

    @property
    def sizes(self) -> ChainMap[Dim, Expr]:
        """The symbolic sizes that the open graphs have computed."""
        return self._scopes[-1].sizes

    def constant(self, data: Any, dtype: DType) -> Expr:
        return self.constants.get(data, dtype)

    def require(self, opset: int) -> None:
        """Raise unless the model has at least this opset."""
        if self.opset < opset:
            raise UnsupportedError(
                f"to_onnx: cannot export {self.origin} with opset {self.opset}, which has no op "
                f"that computes it. Pass opset={opset} or more."
            )

    def node(
        self,
        kind: str,
        inputs: Sequence[Expr | None],
        dtypes: Sequence[DType],
        *,
        names: Sequence[str] = (),
        note: str = "",
        **attrs: Any,
    ) -> list[Expr]:
        """A node, with an output for each of `dtypes`. None is an input left out.

        Unless it is given `names` or a subgraph, an equal node that exists serves again.
        """
        scope, sources = self._scopes[-1], [x.name if x else "" for x in inputs]
        is_unique = names or kind in ("If", "Loop")
        key = object() if is_unique else (kind, *sources, len(dtypes), repr(attrs))
        if key in scope.results:
            return scope.results[key]
        names = names or [next(self._names) for _ in dtypes]
        label = printable(f"{note or self.origin} #{next(self._serials)}")
        scope.nodes.append(helper.make_node(kind, sources, names, label, **attrs))
        outputs = [Expr(self, name, dtype) for name, dtype in zip(names, dtypes, strict=True)]
        given = [x for x in inputs if x]
        for y in outputs:
            y.foldable = kind == "Shape" or all(x.foldable for x in given)
            y.computed_by = given[0].computed_by if kind in _REARRANGING else kind
            y.inexact = kind != "Shape" and (kind in _INEXACT or any(x.inexact for x in given))
        scope.results[key] = outputs
        return outputs

    def expect(self, holds: Expr, message: str) -> Expr:
        """Make the open graph fail unless the 0-d `holds` is true. Gives a zero that waits for it.

        ONNX has no assertion, but an index out of range is an error, and names its node.
        """
        inputs = [self.constant([0], dt.int64), (~holds).cast(dt.int64)]
        (zero,) = self.node("Gather", inputs, [dt.int64], note=message)
        self._scopes[-1].checks.append(zero)
        return zero

    def finish(self, results: Sequence[Expr], names: Sequence[str] = ()) -> list[Expr]:
        """The outputs of the open graph: each has a node of its own, and waits for the checks."""
        if checks := self._scopes[-1].checks:
            zero = sum(checks[1:], checks[0])
            results = [x.reshape(x.shape() + zero) for x in results]
        return [
            self.node("Identity", [x], [x.dtype], names=names[i : i + 1] or [next(self._names)])[0]
            for i, x in enumerate(results)
        ]

    def subgraph(
        self, body: Callable[..., Sequence[Expr]], *parameters: tuple[DType, int | None]
    ) -> GraphProto:
        """The graph of what `body` does to parameters, each given by its dtype and its rank."""
        if len(self._scopes) > _DEEPEST_NESTING:
            raise UnsupportedError(
                f"to_onnx: {self.origin} is nested more than {_DEEPEST_NESTING} levels deep, and "
                "no reader of ONNX parses that. Flatten the control flow around it."
            )
        origin = self.origin
        self._scopes.append(_Scope(self.sizes.new_child(), self._scopes[-1].results.new_child()))
        inputs = [Expr(self, next(self._names), dtype) for dtype, _ in parameters]
        outputs = self.finish(body(*inputs))
        self.origin = origin
        name = next(self._names)
        nodes, self._read_by[name] = self._needed(self._scopes.pop(), (x.name for x in outputs))
        return helper.make_graph(
            nodes,
            name,
            [_declare(x, rank) for x, (_, rank) in zip(inputs, parameters, strict=True)],
            [_declare(x, None) for x in outputs],
        )

    def branch(
        self,
        condition: Expr,
        dtypes: Sequence[DType],
        if_true: Callable[[], Sequence[Expr]],
        if_false: Callable[[], Sequence[Expr]],
    ) -> list[Expr]:
        """An If."""
        branches = {"then_branch": self.subgraph(if_true), "else_branch": self.subgraph(if_false)}
        return self.node("If", [condition], dtypes, **branches)

    def loop(
        self, condition: Callable[..., Expr], step: Callable[..., Sequence[Expr]], *carry: Expr
    ) -> list[Expr]:
        """A Loop that replaces `carry` by `step(*carry)` while `condition(*carry)` holds."""

        def body(trip: Expr, going: Expr, *current: Expr) -> list[Expr]:
            following = step(*current)
            return [condition(*following), *following]

        graph = self.subgraph(body, (dt.int64, 0), (dt.bool, 0), *((x.dtype, None) for x in carry))
        inputs = [None, condition(*carry), *carry]
        return self.node("Loop", inputs, [x.dtype for x in carry], body=graph)

    def write(self, graph: GraphProto) -> None:
        """Fill the outermost graph. It holds the constants of all, as subgraphs can read them."""
        nodes, read = self._needed(self._scopes[0], (x.name for x in graph.output))
        self.constants.write(graph, read)
        graph.node.extend(nodes)

    def _needed(self, scope: _Scope, outputs: Iterable[str]) -> tuple[list[NodeProto], set[str]]:
        """The nodes that these outputs need, and the names that those read."""
        wanted, read, nodes = set(outputs), set[str](), []
        # The Identity of an output goes if the node before it can take the output's name.
        renamed: dict[str, str] = {}
        made = {name for node in scope.nodes for name in node.output}
        for node in reversed(scope.nodes):
            if wanted.isdisjoint(node.output):
                continue
            if node.op_type == "Identity" and node.input[0] in made - {*renamed}:
                renamed[node.input[0]] = node.output[0]
                wanted.add(node.input[0])
                continue
            inner = [self._read_by[a.g.name] for a in node.attribute if a.HasField("g")]
            for names in (node.input, *inner):
                wanted.update(names)
                read.update(names)
            nodes.append(node)
        nodes.reverse()
        for node in nodes:
            node.output[:] = [
                name if name in read else renamed.get(name, name) for name in node.output
            ]
        kept = [(a, b) for a, b in renamed.items() if a in read]
        return nodes + [helper.make_node("Identity", [a], [b]) for a, b in kept], read


def _declare(x: Expr, rank: int | None) -> ValueInfoProto:
    shape = None if rank is None else [None] * rank
    return helper.make_tensor_value_info(x.name, element_type(x.dtype), shape)
