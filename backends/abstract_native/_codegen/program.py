"""Writing a planned block as one function: calls of kernels, small statements, and control flow."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from abstract_api.backend import DType
from abstract_native._codegen import runtime
from abstract_native._codegen.builder import Function, Reg, Symbol, Variable, type_of
from abstract_native._codegen.factorizations import factorization_kernel
from abstract_native._codegen.kernel import Kernel
from abstract_native._codegen.lanes import stored_kind
from abstract_native._codegen.loop_kernels import loop_kernel
from abstract_native._codegen.loop_nests import describe, exchange
from abstract_native._codegen.machine import Machine
from abstract_native._codegen.products import Matrices, product_kernel, window_matrices
from abstract_native._codegen.registers import write_statement
from abstract_native._plan.items import (
    Block,
    Branch,
    Group,
    HostCall,
    Item,
    Loop,
    Routine,
    Statement,
)
from abstract_native._plan.views import Buffer, View

POLL = -1
"""The number of the host call that does nothing but let signal handlers run.

Timed code reports the start of mark `i` by the number `POLL - 1 - i`.
"""
_POLL_CYCLES = 100_000_000
_FEWEST_SHARED_CYCLES = 30_000
_LARGEST_ON_STACK = 1 << 15
_COLD_CYCLES_PER_LINE = 500


class Code(NamedTuple):
    symbol: Symbol
    """`i1 (ptr table)`, which says whether it failed."""
    host_calls: Sequence[HostCall]
    arena_bytes: int
    """The scratch memory that the caller must provide."""
    is_parallel: bool
    numbers: Sequence[int]
    """The words that its last argument must hold: its counters, and its kernels' numbers."""
    counted: Sequence[object]
    """The functions of its inner blocks, whose runs it adds to the counters."""
    marks: Sequence[tuple[tuple[str, ...], Any]]
    """In timed code, the ops and the line of each piece. Python is told when one starts."""


def write_program(
    block: Block, arguments: Sequence[Buffer], machine: Machine, is_timed: bool
) -> Code:
    """`arguments` are the buffers whose addresses are in the table."""
    return _Writer(arguments, machine, is_timed).program(block)


class _Writer:
    def __init__(self, arguments: Sequence[Buffer], machine: Machine, is_timed: bool) -> None:
        self._marks: list[tuple[tuple[str, ...], Any]] | None = [] if is_timed else None
        self._machine = machine
        self._fn = fn = Function("program", "ptr")
        (self._table,) = fn.arguments
        self._positions = {buffer: runtime.HEADER + i for i, buffer in enumerate(arguments)}
        self._pointers: dict[Buffer, Reg] = {}
        """The pointers to the buffers in registers, and to the current rows of scans."""
        self._moving: dict[Buffer, Variable] = {}
        """The pointers that change from turn to turn of the loops that are being written."""
        self._arenas: dict[Buffer, Reg] = {}
        self._words: dict[int, Reg] = {}
        self._host_calls: list[HostCall] = []
        self._end = fn.new_label()
        self._since_poll = Variable(fn.index(0))
        self._loops = 0
        """How many loops are around what is being written."""
        self._is_parallel = False
        self._runs: dict[Block, Variable] = {}
        self._numbers: list[int] = []
        self._places: dict[tuple[int, ...], int] = {}
        self._numbers_at = self._table.at(8 * (runtime.HEADER + len(arguments))).load("ptr")

    def program(self, block: Block) -> Code:
        fn, on_stack = self._fn, block.arena_bytes <= _LARGEST_ON_STACK
        if on_stack:
            arena = fn.allocate(f"[{block.arena_bytes} x i8]")
        else:
            arena = self._table.at(8 * runtime.ARENA).load("ptr")
        inner = (each for item in block.walk() for each in item.blocks)
        self._runs = {each: Variable(fn.index(0)) for each in inner}
        self._numbers += [0] * len(self._runs)
        has_failed = Variable(fn.literal(1, "i1"))
        cycles = self._block(block, arena)
        has_failed.set(fn.literal(0, "i1"))
        fn.start(self._end)
        for i, runs in enumerate(self._runs.values()):
            runtime.atomic("add", self._numbers_at.at(8 * i), runs.get())
        is_cold = not self._runs and cycles > _COLD_CYCLES_PER_LINE * len(fn.lines)
        symbol = dataclasses.replace(fn.finish(has_failed.get()), is_cold=is_cold)
        return Code(
            symbol,
            self._host_calls,
            0 if on_stack else block.arena_bytes,
            self._is_parallel,
            self._numbers,
            [b.function for b in self._runs],
            self._marks or (),
        )

    def _pointer(self, buffer: Buffer) -> Reg:
        root = buffer
        while root not in self._moving and root.shares:
            root = root.shares
        if root in self._moving:
            return self._moving[root].get()
        if root in self._positions:
            return self._table.at(8 * self._positions[root]).load("ptr")
        if root.in_register and root not in self._pointers:
            self._pointers[root] = self._fn.allocate(type_of(stored_kind(root.dtype), root.size))
        if root in self._pointers or not root.size:
            return self._pointers.get(root, self._table)
        return self._arenas[root].at(root.offset)

    def _start_of(self, view: View) -> Reg:
        if view.buffer.is_iota:
            return self._fn.index(view.offset)
        return self._pointer(view.buffer).at(view.offset * view.buffer.dtype.numpy.itemsize)

    def _packed(self, words: Sequence[Reg]) -> Reg:
        """A pointer to these words on the stack. The next `_packed` may overwrite them."""
        room = 1 << len(words).bit_length()
        if room not in self._words:
            self._words[room] = self._fn.allocate(f"[{room} x i64]")
        for i, word in enumerate(words):
            self._words[room].at(8 * i).store(word)
        return self._words[room]

    def _is_true(self, view: View) -> Reg:
        if view.buffer.literal is not None:
            return self._fn.literal(any(view.buffer.literal), "i1")
        return self._start_of(view).load("i8").differs(0)

    def _block(self, block: Block, arena: Reg) -> int:
        """Write the block, and give roughly its cycles, not counting inner loops."""
        if runs := self._runs.get(block):
            runs.set(runs.get() + 1)
        for item in block.items:
            for view in item.writes:
                self._arenas.setdefault(view.buffer, arena)
        return sum(self._item(item, arena) for item in block.items)

    def _item(self, item: Item, arena: Reg) -> int:
        if self._marks is not None and item.steps:
            ops = dict.fromkeys((step.part_of or step.op).name for step in item.steps)
            self._marks.append((tuple(ops), item.steps[0].source))
            self._call_host(POLL - len(self._marks), self._table)
        if isinstance(item, Statement):
            write_statement(self._fn, item, self._pointer)
            return 5
        if isinstance(item, Group):
            nest, views = describe(item)
            kernel = loop_kernel(nest, self._machine, is_in_loop=self._loops > 0)
            return self._run(kernel, map(self._start_of, views))
        if isinstance(item, Routine):
            views = [*item.reads, *item.writes]
            operands = [Matrices(view.shape, view.strides, view.buffer.dtype) for view in views]
            if item.name == "conv":
                operands[1] = window_matrices(views[1])
            if item.name in ("conv", "matmul"):
                kernel = product_kernel(*operands, self._machine)
            else:
                kernel = factorization_kernel(item.name, *operands)
            return self._run(kernel, map(self._start_of, views))
        if isinstance(item, HostCall):
            self._host_calls.append(item)
            always = self._fn.literal(1, "i1")
            with self._fn.when(self._is_true(item.condition) if item.condition else always):
                pointers = [self._start_of(view) for view in (*item.reads, *item.writes)]
                self._call_host(len(self._host_calls) - 1, self._packed(pointers))
            return 5
        assert isinstance(item, Branch | Loop)
        assert item.arena is not None
        arena = arena.at(item.arena.offset)
        if isinstance(item, Branch):
            return self._branch(item, arena)
        self._loops += 1
        cycles = self._loop(item, arena)
        self._loops -= 1
        return cycles

    def _run(self, kernel: Kernel, pointers: Iterable[Reg]) -> int:
        fn = self._fn
        if kernel.numbers not in self._places:
            self._places[kernel.numbers] = len(self._numbers)
            self._numbers += kernel.numbers
        numbers = self._numbers_at.at(8 * self._places[kernel.numbers])
        words = self._packed([numbers, *pointers, *map(fn.address_of, kernel.helpers)])
        if kernel.tasks > 1 and kernel.cycles >= _FEWEST_SHARED_CYCLES:
            self._is_parallel = True
            arguments = self._table, fn.address_of(kernel.symbol), words, fn.index(kernel.tasks)
            fn.call(runtime.share(self._machine), arguments)
        else:
            fn.call(kernel.symbol, [words, fn.index(0), fn.index(kernel.tasks)])
        return kernel.cycles + 10

    def _call_host(self, number: int, pointers: Reg) -> None:
        fn = self._fn
        has_raised = fn.call(runtime.call_host(), [self._table, fn.index(number), pointers], "i1")
        fn.jump(self._end, has_raised)

    def _branch(self, branch: Branch, arena: Reg) -> int:
        fn, (if_true, if_false) = self._fn, branch.blocks
        after = fn.new_label()
        with fn.when(self._is_true(branch.reads[0])):
            cycles = self._block(if_true, arena)
            fn.jump(after)
        cycles = max(cycles, self._block(if_false, arena))
        fn.start(after)
        return cycles

    def _loop(self, loop: Loop, arena: Reg) -> int:
        fn, body = self._fn, loop.blocks[-1]
        if loop.test is not None:
            with self._rotating(body, arena), fn.forever() as done:
                cycles = self._block(loop.blocks[0], arena.at(body.arena_bytes))
                fn.jump(done, ~self._is_true(loop.test))
                self._poll(cycles + self._turn(body, arena))
            return cycles
        starts = [self._start_of(array) for _, array in loop.rows]
        with self._rotating(body, arena), fn.loop(0, loop.length) as turn:
            i = (loop.length - 1) - turn if loop.reverse else turn
            for (row, array), start in zip(loop.rows, starts, strict=True):
                self._pointers[row] = start.at(i * (array.strides[0] * array.dtype.numpy.itemsize))
            self._poll(self._turn(body, arena))
        return 5

    def _turn(self, body: Block, arena: Reg) -> int:
        """Run the body, then point each carry at its new value and reuse the old one's memory."""
        cycles, sources = self._block(body, arena), dict(body.rotation)
        left = [carry for carry in body.rotation if carry not in body.rotation.values()]
        for memory in body.rotation.values():
            if memory not in sources:
                sources[memory] = next(x for x in left if _extent(x) == _extent(memory))
                left.remove(sources[memory])
        for buffer, pointer in [(x, self._pointer(source)) for x, source in sources.items()]:
            self._moving[buffer].set(pointer)
        return cycles

    @contextlib.contextmanager
    def _rotating(self, body: Block, arena: Reg) -> Iterator[None]:
        """Around a loop whose carries change places. Afterwards each is put back in its own."""
        homes = {carry: self._pointer(carry) for carry in body.rotation}
        others = {x: arena.at(x.offset) for x in body.rotation.values() if x not in homes}
        places = {x: Variable(pointer) for x, pointer in (homes | others).items()}
        outer, self._moving = self._moving, self._moving | places
        yield
        self._moving = outer
        for carry, home in homes.items():
            place = places.pop(carry).get()
            with self._fn.when(place.differs(home)):
                swap = loop_kernel(exchange(*_extent(carry)), self._machine, is_in_loop=False)
                self._run(swap, [place, home])
                for other in places.values():
                    other.set(other.get().equals(home).select(place, other.get()))

    def _poll(self, cycles: int) -> None:
        """Let Ctrl-C through, some tens of times a second."""
        fn = self._fn
        self._since_poll.set(total := self._since_poll.get() + min(cycles + 5, _POLL_CYCLES))
        with fn.when(total >= _POLL_CYCLES):
            self._since_poll.set(fn.index(0))
            self._call_host(POLL, self._table)


def _extent(buffer: Buffer) -> tuple[int, DType]:
    return buffer.size, buffer.dtype
