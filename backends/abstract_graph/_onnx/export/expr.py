"""A tensor of the model, with Python's operators."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from onnx import TensorProto

from abstract_api.backend import DType, HostArray, dtypes as dt
from abstract_graph._onnx.export.ranges import ANYTHING

if TYPE_CHECKING:
    from abstract_graph._onnx.export.builder import Builder

Operand: TypeAlias = "Expr | float"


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
        self.inexact = False
        """Whether it depends on a node such as MatMul, whose last bits are the runtime's choice."""
        self.range = ANYTHING
        """What is known of its elements."""
        self.narrow: Expr | None = None
        """The float16 that it is a cast of."""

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
        if self.narrow and dtype is dt.float16:
            return self.narrow
        widens = self.dtype is dt.float16 and dtype is dt.float32
        if widens and self.known is not None and self.known.size == 1:
            y = self.builder.constant(self.known, dtype)
        else:
            (y,) = self.builder.node("Cast", [self], [dtype], to=element_type(dtype))
        if widens:
            y.narrow, y.range = self, self.range
        return y

    def reduce(self, kind: str, axes: Sequence[int], keepdims: bool) -> Expr:
        """A reduction, which along no axes does nothing."""
        if not axes:
            return self
        if kind == "ReduceSum" or self.builder.opset >= 18:
            return self.op(kind, list(axes), keepdims=int(keepdims))
        return self.op(kind, axes=list(axes), keepdims=int(keepdims))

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
        if self.dtype is dt.bool or self.builder.opset >= 18:
            return self.op(kind if self.dtype is dt.bool else f"Bitwise{kind}", *others)
        if kind == "Not":
            return -1 - self
        other = self.like(others[0])
        both = _common_bits(self, other)
        return both if kind == "And" else self + other - (both if kind == "Or" else both * 2)

    def __and__(self, other: Operand) -> Expr:
        return self._bitwise("And", other)

    def __or__(self, other: Operand) -> Expr:
        return self._bitwise("Or", other)

    def __xor__(self, other: Operand) -> Expr:
        return self._bitwise("Xor", other)

    def __invert__(self) -> Expr:
        return self._bitwise("Not")


def _common_bits(a: Expr, b: Expr) -> Expr:
    """`a & b` of int64 without BitwiseAnd, by spreading the bits along a new axis."""
    places = np.arange(64, dtype=np.uint64)

    def bits(x: Expr) -> Expr:
        counts = x.builder.constant(places, dt.uint64)
        shifted = x.cast(dt.uint64).op("Unsqueeze", [-1]).op("BitShift", counts, direction="RIGHT")
        return shifted.cast(dt.int64).op("Mod", 2)

    weights = a.builder.constant((np.uint64(1) << places).view(np.int64), dt.int64)
    return (bits(a) * bits(b) * weights).op("CumSum", -1).op("Gather", -1, axis=-1)
