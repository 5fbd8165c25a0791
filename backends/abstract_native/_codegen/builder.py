"""Writing one LLVM function as text, with Python's operators."""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

BITS = {"i1": 1, "i8": 8, "i16": 16, "i32": 32, "i64": 64, "i128": 128}
BITS |= {"half": 16, "float": 32, "double": 64}
_FLOATS = frozenset(["half", "float", "double"])


@dataclass(frozen=True, eq=False)
class Symbol:
    """A finished function. Its name is made from its text, so equal functions compile once."""

    name: str
    declaration: str
    definition: str
    callees: tuple[Symbol, ...]
    externals: frozenset[str]
    """The declarations of the intrinsics and C functions that it calls."""
    is_cold: bool = False
    """Whether so little time is spent in its own code that it is compiled without optimisation."""


class Reg:
    """A scalar or a vector in a function. Integers are signed under Python's operators."""

    __slots__ = ("fn", "kind", "lanes", "number", "text")

    def __init__(self, fn: Function, kind: str, lanes: int, text: str, number: Any = None) -> None:
        self.fn = fn
        self.kind = kind
        """LLVM's name for the type of one lane."""
        self.lanes = lanes
        """0 for a scalar."""
        self.text = text
        self.number = number
        """For a literal, the number in every lane."""

    @property
    def type(self) -> str:
        return type_of(self.kind, self.lanes)

    @property
    def is_float(self) -> bool:
        return self.kind in _FLOATS

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    def like(self, x: Reg | float) -> Reg:
        """`x`, or if it is a number, a literal of this type."""
        return x if isinstance(x, Reg) else self.fn.literal(x, self.kind, self.lanes)

    def binary(self, name: str, other: Reg | float) -> Reg:
        return self.fn.emit(self.kind, self.lanes, f"{name} {self}, {self.like(other).text}")

    def compare(self, predicate: str, other: Reg | float) -> Reg:
        name = "fcmp" if self.is_float else "icmp"
        return self.fn.emit("i1", self.lanes, f"{name} {predicate} {self}, {self.like(other).text}")

    def cast(self, name: str, kind: str) -> Reg:
        return self.fn.emit(kind, self.lanes, f"{name} {self} to {type_of(kind, self.lanes)}")

    def intrinsic(self, name: str, *others: Reg | float) -> Reg:
        """One of LLVM's functions whose operands and result are all of this type."""
        operands = self, *map(self.like, others)
        return self.fn.call(f"llvm.{name}.{mangled(self)}", operands, self.kind, self.lanes)

    def fma(self, factor: Reg | float, term: Reg | float) -> Reg:
        """`self * factor + term`, rounded once."""
        return self.intrinsic("fma", factor, term)

    def select(self, a: Reg | float, b: Reg | float) -> Reg:
        """`a` where this is true, and `b` elsewhere. One of them must be a `Reg`."""
        model = a if isinstance(a, Reg) else b
        assert isinstance(model, Reg)
        return self.fn.emit(
            model.kind, model.lanes, f"select {self}, {model.like(a)}, {model.like(b)}"
        )

    def shuffle(self, lanes: Sequence[int], other: Reg | None = None) -> Reg:
        """A vector of these lanes. The lanes of `other`, of the same type, follow this one's."""
        if self.number is not None and other is None:
            return self.fn.literal(self.number, self.kind, len(lanes))
        if len(lanes) == self.lanes and list(lanes) == list(range(self.lanes)):
            return self
        mask = (
            ", ".join([f"i32 {i}" for i in lanes]).join("<>") if any(lanes) else "zeroinitializer"
        )
        second = other or f"{self.type} poison"
        text = f"shufflevector {self}, {second}, <{len(lanes)} x i32> {mask}"
        return self.fn.emit(self.kind, len(lanes), text)

    def resized(self, lanes: int, fill: float | None = None) -> Reg:
        """Cut to `lanes`, or padded with `fill`: by default, with copies of the first lane."""
        if fill is None or lanes <= self.lanes:
            return self.shuffle([i if i < self.lanes else 0 for i in range(lanes)])
        return self.shuffle([min(i, self.lanes) for i in range(lanes)], self.like(fill))

    def splat(self, lanes: int) -> Reg:
        """This scalar in every lane."""
        if self.number is not None:
            return self.fn.literal(self.number, self.kind, lanes)
        return Reg(self.fn, self.kind, 1, "poison").with_lane(0, self).shuffle([0] * lanes)

    def lane(self, index: Reg | int) -> Reg:
        return self.fn.emit(self.kind, 0, f"extractelement {self}, {self.fn.index(index)}")

    def with_lane(self, index: Reg | int, x: Reg) -> Reg:
        text = f"insertelement {self}, {x}, {self.fn.index(index)}"
        return self.fn.emit(self.kind, self.lanes, text)

    def any(self) -> Reg:
        """Whether any lane of this mask is true."""
        return self.fn.call(f"llvm.vector.reduce.or.{mangled(self)}", [self], "i1")

    def at(self, offset: Reg | int) -> Reg:
        """This pointer, `offset` bytes further."""
        offset = self.fn.index(offset)
        if offset.number == 0:
            return self
        return self.fn.emit("ptr", 0, f"getelementptr i8, {self}, {offset}")

    def load(self, kind: str, lanes: int = 0) -> Reg:
        """What this pointer points to. It need not be aligned."""
        return self.fn.emit(kind, lanes, f"load {type_of(kind, lanes)}, {self}, align 1")

    def store(self, x: Reg) -> None:
        self.fn.lines.append(f"  store {x}, {self}, align 1")

    def __add__(self, other: Reg | float) -> Reg:
        return self.binary("fadd" if self.is_float else "add", other)

    def __sub__(self, other: Reg | float) -> Reg:
        return self.binary("fsub" if self.is_float else "sub", other)

    def __rsub__(self, other: float) -> Reg:
        return self.like(other) - self

    def __mul__(self, other: Reg | float) -> Reg:
        return self.binary("fmul" if self.is_float else "mul", other)

    def __truediv__(self, other: Reg | float) -> Reg:
        return self.binary("fdiv", other)

    def __rtruediv__(self, other: float) -> Reg:
        return self.like(other) / self

    def __neg__(self) -> Reg:
        return self.fn.emit(self.kind, self.lanes, f"fneg {self}") if self.is_float else 0 - self

    def __abs__(self) -> Reg:
        return self.intrinsic("fabs") if self.is_float else (self < 0).select(-self, self)

    def __and__(self, other: Reg | int) -> Reg:
        return self.binary("and", other)

    def __or__(self, other: Reg | int) -> Reg:
        return self.binary("or", other)

    def __xor__(self, other: Reg | int) -> Reg:
        return self.binary("xor", other)

    def __invert__(self) -> Reg:
        return self ^ -1

    def __lshift__(self, other: Reg | int) -> Reg:
        return self.binary("shl", other)

    def __rshift__(self, other: Reg | int) -> Reg:
        return self.binary("ashr", other)

    def __lt__(self, other: Reg | float) -> Reg:
        return self.compare("olt" if self.is_float else "slt", other)

    def __le__(self, other: Reg | float) -> Reg:
        return self.compare("ole" if self.is_float else "sle", other)

    def __gt__(self, other: Reg | float) -> Reg:
        return self.like(other) < self

    def __ge__(self, other: Reg | float) -> Reg:
        return self.like(other) <= self

    def equals(self, other: Reg | float) -> Reg:
        return self.compare("oeq" if self.is_float else "eq", other)

    def differs(self, other: Reg | float) -> Reg:
        """The opposite of `equals`, and so true for NaN."""
        return self.compare("une" if self.is_float else "ne", other)

    def __bool__(self) -> bool:
        return True


class Variable:
    """A value that can be assigned to. LLVM keeps it in registers."""

    def __init__(self, initial: Reg) -> None:
        self._kind, self._lanes = initial.kind, initial.lanes
        self._slot = initial.fn.allocate(initial.type)
        self.set(initial)

    def get(self) -> Reg:
        return self._slot.load(self._kind, self._lanes)

    def set(self, x: Reg) -> None:
        self._slot.store(x)


class Function:
    """A function that is being written. `parameters` are (kind, lanes) pairs, or scalars' kinds."""

    def __init__(self, title: str, *parameters: str | tuple[str, int]) -> None:
        types = [(p, 0) if isinstance(p, str) else p for p in parameters]
        self.title = title
        self.arguments = [Reg(self, kind, n, f"%a{i}") for i, (kind, n) in enumerate(types)]
        self.lines: list[str] = []
        self._entry: list[str] = []
        self._callees: dict[str, Symbol] = {}
        self._externals: set[str] = set()
        self._count = 0

    def emit(self, kind: str, lanes: int, instruction: str) -> Reg:
        self._count += 1
        name = f"%v{self._count}"
        self.lines.append(f"  {name} = {instruction}")
        return Reg(self, kind, lanes, name)

    def literal(self, number: float, kind: str, lanes: int = 0) -> Reg:
        if kind in _FLOATS:
            with np.errstate(over="ignore"):
                number = float(np.float32(number) if kind == "float" else number)
            text = f"0x{struct.unpack('Q', struct.pack('d', number))[0]:016X}"
        else:
            half = 1 << BITS[kind] - 1
            number = (int(number) + half) % (2 * half) - half
            text = str(number) if kind != "i1" else "true" if number else "false"
        return Reg(self, kind, lanes, f"splat ({kind} {text})" if lanes else text, number)

    def index(self, x: Reg | int) -> Reg:
        """`x`, or if it is an int, a 64-bit literal."""
        return x if isinstance(x, Reg) else Reg(self, "i64", 0, str(x), x)

    def indices(self, numbers: Sequence[int]) -> Reg:
        """A vector of 64-bit literals."""
        return Reg(self, "i64", len(numbers), f"<{', '.join(f'i64 {n}' for n in numbers)}>")

    def first_lanes(self, count: Reg, lanes: int) -> Reg:
        """A mask whose first `count` lanes are true."""
        numbers = Reg(self, "i32", lanes, f"<{', '.join(f'i32 {n}' for n in range(lanes))}>")
        return numbers < count.cast("trunc", "i32").splat(lanes)

    def allocate(self, type_: str) -> Reg:
        """A pointer to room on the stack, which lasts for the call."""
        self._count += 1
        aligned = ", align 64" * type_.startswith("[")
        self._entry.append(f"  %v{self._count} = alloca {type_}{aligned}")
        return Reg(self, "ptr", 0, f"%v{self._count}")

    @contextmanager
    def at_entry(self) -> Iterator[None]:
        """What is written meanwhile runs once, at the start."""
        lines, self.lines = self.lines, self._entry
        yield
        self.lines = lines

    def address_of(self, symbol: Symbol) -> Reg:
        self._callees[symbol.name] = symbol
        return Reg(self, "ptr", 0, f"@{symbol.name}")

    def call(
        self,
        callee: Symbol | Reg | str,
        arguments: Sequence[Reg],
        kind: str = "void",
        lanes: int = 0,
    ) -> Reg:
        """Call one of our functions, a pointer, or by name an intrinsic or a C function."""
        result = type_of(kind, lanes)
        if isinstance(callee, str):
            self.declare(f"declare {result} @{callee}({', '.join(x.type for x in arguments)})")
            target = f"@{callee}"
        else:
            target = (self.address_of(callee) if isinstance(callee, Symbol) else callee).text
        instruction = f"call {result} {target}({', '.join(map(str, arguments))})"
        if kind != "void":
            return self.emit(kind, lanes, instruction)
        self.lines.append(f"  {instruction}")
        return Reg(self, kind, 0, "")

    def declare(self, declaration: str) -> None:
        self._externals.add(declaration)

    def new_label(self) -> str:
        self._count += 1
        return f"b{self._count}"

    def start(self, label: str) -> None:
        """Fall through into a new basic block."""
        self.lines += f"  br label %{label}", f"{label}:"

    def jump(self, label: str, condition: Reg | None = None) -> None:
        """Go to `label`, or if `condition` is false, go on."""
        rest = self.new_label()
        branch = f"{condition}, label %{label}, label %{rest}" if condition else f"label %{label}"
        self.lines += f"  br {branch}", f"{rest}:"

    def leave(self, result: Reg | None = None) -> None:
        self.lines += f"  ret {result or 'void'}", f"{self.new_label()}:"

    @contextmanager
    def when(self, condition: Reg) -> Iterator[None]:
        then, after = self.new_label(), self.new_label()
        self.lines += f"  br {condition}, label %{then}, label %{after}", f"{then}:"
        yield
        self.start(after)

    @contextmanager
    def forever(self) -> Iterator[str]:
        """A loop. It gives the label that leaves it."""
        top, after = self.new_label(), self.new_label()
        self.start(top)
        yield after
        self.lines += f"  br label %{top}", f"{after}:"

    @contextmanager
    def loop(self, start: Reg | int, stop: Reg | int) -> Iterator[Reg]:
        """A loop over `range(start, stop)`. It gives the counter."""
        start, stop = self.index(start), self.index(stop)
        is_known = start.number is not None and stop.number is not None
        if is_known and stop.number - start.number == 1:
            yield start
            return
        before, top, latch, after = (self.new_label() for _ in range(4))
        if not (is_known and start.number < stop.number):
            self.jump(after, start >= stop)
        self.start(before)
        self.start(top)
        yield (
            i := self.emit("i64", 0, f"phi i64 [{start.text}, %{before}], [%{top}.next, %{latch}]")
        )
        self.start(latch)
        self.lines.append(f"  %{top}.next = add nsw {i}, 1")
        more = self.emit("i1", 0, f"icmp slt i64 %{top}.next, {stop.text}")
        self.lines += f"  br {more}, label %{top}, label %{after}", f"{after}:"

    def finish(self, result: Reg | None = None) -> Symbol:
        """Return `result`, and give the function."""
        body = "\n".join(["entry:", *self._entry, *self.lines, f"  ret {result or 'void'}"])
        parameters = ", ".join(map(str, self.arguments))
        name = f"{self.title}_{hashlib.sha256((parameters + body).encode()).hexdigest()[:32]}"
        head = f"{result.type if result else 'void'} @{name}({parameters})"
        definition = f"define {head} nounwind {{\n{body}\n}}"
        callees, externals = tuple(self._callees.values()), frozenset(self._externals)
        return Symbol(name, f"declare {head}", definition, callees, externals)


def type_of(kind: str, lanes: int) -> str:
    return f"<{lanes} x {kind}>" if lanes else kind


def mangled(x: Reg, kind: str | None = None) -> str:
    """The type of `x`, perhaps with lanes of another kind, as the name of an intrinsic has it."""
    kind = kind or x.kind
    return f"v{x.lanes}" * bool(x.lanes) + (f"f{BITS[kind]}" if kind in _FLOATS else kind)
