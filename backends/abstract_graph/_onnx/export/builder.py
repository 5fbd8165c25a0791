"""Writing ONNX nodes, with Python's operators."""

from __future__ import annotations

import itertools
from collections import ChainMap
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from abstract_api import Dim
from abstract_api.backend import DType, HostArray, dtypes as dt
from abstract_api.backend.tracing import printable
from abstract_api.errors import UnsupportedError

Operand: TypeAlias = "Expr | float"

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


def element_type(dtype: DType) -> int:
    """ONNX's number for a dtype."""
    names = {dt.float32: "FLOAT", dt.float64: "DOUBLE"}
    return int(TensorProto.DataType.Value(names.get(dtype, dtype.name.upper())))


class Expr:
    """A tensor of the model. Its operators are ONNX's: `/` truncates integers."""

    def __init__(
        self, builder: Builder, name: str, dtype: DType, known: HostArray | None = None
    ) -> None:
        self.builder = builder
        self.name = name
        self.dtype = dtype
        self.known = known
        """The elements, if this is a constant."""
        self.foldable = known is not None
        """Whether it depends on no input's elements, so that a runtime may make it a constant."""
        self.computed_by = ""
        """The kind of the last node that did more than rearrange it."""

    @property
    def number(self) -> Any:
        """The element of a constant that has just one, or else None."""
        return self.known.item() if self.known is not None and self.known.size == 1 else None

    def like(self, other: Operand) -> Expr:
        """`other`, where a Python number takes this dtype."""
        return other if isinstance(other, Expr) else self.builder.constant(other, self.dtype)

    def op(self, kind: str, *others: Operand | list[int], **attrs: Any) -> Expr:
        """The result, of this dtype, of a node. A list is an input such as `axes`."""
        rest = [
            self.builder.constant(x, dt.int64) if isinstance(x, list) else self.like(x)
            for x in others
        ]
        return self.builder.node(kind, [self, *rest], [self.dtype], **attrs)[0]

    def test(self, kind: str, *others: Operand) -> Expr:
        """The result of a node that gives bools."""
        return self.builder.node(kind, [self, *map(self.like, others)], [dt.bool])[0]

    def cast(self, dtype: DType) -> Expr:
        if dtype is self.dtype:
            return self
        return self.builder.node("Cast", [self], [dtype], to=element_type(dtype))[0]

    def shape(self) -> Expr:
        return self.builder.node("Shape", [self], [dt.int64])[0]

    def reshape(self, shape: Expr | list[int]) -> Expr:
        return self.op("Reshape", shape, allowzero=1)

    def equals(self, other: Operand) -> Expr:
        return self.test("Equal", other)

    def __lt__(self, other: Operand) -> Expr:
        return self.test("Less", other)

    def __le__(self, other: Operand) -> Expr:
        return self.test("LessOrEqual", other)

    def __gt__(self, other: Operand) -> Expr:
        return self.test("Greater", other)

    def __ge__(self, other: Operand) -> Expr:
        return self.test("GreaterOrEqual", other)

    def __add__(self, other: Operand) -> Expr:
        return self.op("Add", other)

    def __sub__(self, other: Operand) -> Expr:
        return self.op("Sub", other)

    def __rsub__(self, other: float) -> Expr:
        return self.like(other) - self

    def __mul__(self, other: Operand) -> Expr:
        return self.op("Mul", other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __truediv__(self, other: Operand) -> Expr:
        return self.op("Div", other)

    def __rtruediv__(self, other: float) -> Expr:
        return self.like(other) / self

    def __neg__(self) -> Expr:
        return self.op("Neg")

    def __abs__(self) -> Expr:
        return self.op("Abs")

    def _bitwise(self, kind: str, *others: Operand) -> Expr:
        return self.op(kind if self.dtype is dt.bool else f"Bitwise{kind}", *others)

    def __and__(self, other: Operand) -> Expr:
        return self._bitwise("And", other)

    def __or__(self, other: Operand) -> Expr:
        return self._bitwise("Or", other)

    def __xor__(self, other: Operand) -> Expr:
        return self._bitwise("Xor", other)

    def __invert__(self) -> Expr:
        return self._bitwise("Not")


@dataclass
class _Scope:
    """The main graph, or a subgraph, while it is being written."""

    sizes: ChainMap[Dim, Expr]
    nodes: list[NodeProto] = field(default_factory=list)
    checks: list[Expr] = field(default_factory=list)


class Builder:
    """Collects the nodes and constants of one model. A node goes to the innermost open graph."""

    def __init__(self, reserved: Collection[str]) -> None:
        self.origin = "input"
        """What the next nodes are named after, which is what a runtime's errors show."""
        self._serials = itertools.count()
        self._names = (name for i in itertools.count() if (name := f"v{i}") not in reserved)
        self._scopes = [_Scope(ChainMap())]
        self._constants: dict[object, Expr] = {}
        self._read: set[str] = set()

    @property
    def sizes(self) -> ChainMap[Dim, Expr]:
        """The symbolic sizes that the open graphs have computed."""
        return self._scopes[-1].sizes

    def constant(self, data: Any, dtype: DType) -> Expr:
        array = np.asarray(data, dtype.numpy)
        key = dtype, array.shape, array.tobytes()
        if key not in self._constants:
            self._constants[key] = Expr(self, next(self._names), dtype, array)
        return self._constants[key]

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
        """Append a node, with an output for each of `dtypes`. None is an input left out."""
        sources = [x.name if x else "" for x in inputs]
        self._read.update(sources)
        names = names or [next(self._names) for _ in dtypes]
        label = printable(f"{note or self.origin} #{next(self._serials)}")
        self._scopes[-1].nodes.append(helper.make_node(kind, sources, names, label, **attrs))
        outputs = [Expr(self, name, dtype) for name, dtype in zip(names, dtypes, strict=True)]
        given = [x for x in inputs if x]
        for y in outputs:
            y.foldable = kind == "Shape" or all(x.foldable for x in given)
            y.computed_by = given[0].computed_by if kind in _REARRANGING else kind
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
            self.node("Identity", [x], [x.dtype], names=names[i : i + 1])[0]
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
        self._scopes.append(_Scope(self.sizes.new_child()))
        inputs = [Expr(self, next(self._names), dtype) for dtype, _ in parameters]
        outputs = self.finish(body(*inputs))
        self.origin = origin
        return helper.make_graph(
            self._scopes.pop().nodes,
            next(self._names),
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

    def main_graph(
        self, name: str, inputs: Sequence[ValueInfoProto], outputs: Sequence[ValueInfoProto]
    ) -> GraphProto:
        """The outermost graph. It holds the constants of all, as subgraphs can read them."""
        graph = helper.make_graph(self._scopes[0].nodes, name, inputs, outputs)
        for x in self._constants.values():
            if x.name in self._read:
                assert x.known is not None
                graph.initializer.add().CopyFrom(numpy_helper.from_array(x.known, x.name))
        return graph


def _declare(x: Expr, rank: int | None) -> ValueInfoProto:
    shape = None if rank is None else [None] * rank
    return helper.make_tensor_value_info(x.name, element_type(x.dtype), shape)
