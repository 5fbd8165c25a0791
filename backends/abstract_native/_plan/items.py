"""The items of a plan. Fusion and memory planning go by the views that each reads and writes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

from abstract_api.backend import ir
from abstract_native._plan.views import FEW, Buffer, Shape, View

Axis = tuple[int, int]
"""The size and the stride of an axis that an index selects from."""


@dataclass(eq=False)
class Item:
    reads: Sequence[View]
    writes: Sequence[View]
    _: KW_ONLY
    steps: Sequence[ir.Step] = ()
    """The steps of the IR that it stems from."""

    @property
    def blocks(self) -> Sequence[Block]:
        return ()

    @property
    def may_fail(self) -> bool:
        return False


@dataclass(eq=False)
class Statement(Item):
    """`write[i] = op(*reads[i])` for each position `i` of one shape, which all its views have."""

    op: str
    _: KW_ONLY
    combine: str | None = None
    """The op that joins the values along the `reduced` axes, or a scatter's with what is there."""
    reduced: tuple[bool, ...] = ()
    is_running: bool = False
    """Whether each partial result along the reduced axis is written."""
    gathered: tuple[Axis, ...] = ()
    """If given, the other reads are indices into these further axes of the first."""
    scattered: tuple[Axis, ...] = ()
    """If given, they index these further axes of the write. Positions are visited in order."""
    errors_at: int = 0
    """If not 0, a scatter adds each of its rounding errors this many elements further on."""
    is_part: bool = False
    """Whether it writes one part of a concatenation."""

    @property
    def shape(self) -> Shape:
        return self.writes[0].shape

    @property
    def is_plain(self) -> bool:
        """Whether each position writes an element of its own."""
        return not (self.reduced or self.scattered)

    @property
    def in_registers(self) -> bool:
        """Whether it is so small that it needs no loop."""
        if self.is_running:
            return False
        terms = math.prod(n for n, flag in zip(self.shape, self.reduced, strict=False) if flag)
        return terms <= FEW and math.prod(self.shape) <= FEW * terms


@dataclass(eq=False)
class Group(Item):
    """Statements that share one nest of loops. What only they read never reaches memory."""

    statements: list[Statement]
    shape: Shape


@dataclass(eq=False)
class Move(Item):
    """A copy of a whole buffer, which is left out if the new one can take over its memory."""

    copy: Item
    """The statement or the group that makes the copy."""


@dataclass(eq=False)
class Routine(Item):
    """A product, convolution or factorisation, for each of a stack. Its result is contiguous."""

    name: str


@dataclass(eq=False)
class HostCall(Item):
    """A call of Python on NumPy arrays. It gives the arrays to write, or raises."""

    function: Callable[..., Sequence[Any]]
    condition: View | None = None
    """If given, one bool that says whether to call it. It is among the reads, last."""

    @property
    def may_fail(self) -> bool:
        return True


class Result(NamedTuple):
    """A value of a block, and the buffer in which it must end."""

    value: View
    destination: Buffer


@dataclass(eq=False)
class Block:
    """Items in the order in which they run."""

    items: list[Item] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)
    arena_bytes: int = 0
    function: object = None
    """For a branch or a part of a loop, the function that it stands for."""
    rotation: dict[Buffer, Buffer] = field(default_factory=dict)
    """For a loop's body, the memory that each of some carries has in the next turn."""
    checked: set[object] = field(default_factory=set)
    """The indices whose range has been checked."""

    def walk(self) -> Iterator[Item]:
        for item in self.items:
            yield item
            for block in item.blocks:
                yield from block.walk()

    def outer_reads(self) -> list[View]:
        """The views that it reads of buffers which it does not write."""
        written = {view.buffer for item in self.items for view in item.writes}
        reads = [view for item in self.items for view in item.reads]
        return [v for v in (*reads, *(r.value for r in self.results)) if v.buffer not in written]


@dataclass(eq=False)
class Control(Item):
    """A branch or a loop. The temporaries of its blocks lie in `arena`."""

    inner: Sequence[Block]
    _: KW_ONLY
    carries: Sequence[Buffer]
    """The results that start as an input, and that a block may therefore update in place."""
    arena: Buffer | None = None

    @property
    def blocks(self) -> Sequence[Block]:
        return self.inner


@dataclass(eq=False)
class Branch(Control):
    """Runs the first block if its first read is true, and else the second."""

    @property
    def may_fail(self) -> bool:
        return any(item.may_fail for block in self.inner for item in block.items)


@dataclass(eq=False)
class Loop(Control):
    """Runs its last block again and again. Ctrl-C can stop it."""

    _: KW_ONLY
    test: View | None = None
    """For a while loop, the bool that its first block gives."""
    length: int = 0
    reverse: bool = False
    rows: Sequence[tuple[Buffer, View]] = ()
    """For a scan, the buffers that stand for the current row of each of these arrays."""

    @property
    def may_fail(self) -> bool:
        return True
