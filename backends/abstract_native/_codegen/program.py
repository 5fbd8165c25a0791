"""Writing a planned block as one function: calls of kernels, small statements, and control flow."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from abstract_native._codegen import runtime
from abstract_native._codegen.builder import Function, Reg, Symbol, Variable, type_of
from abstract_native._codegen.factorizations import factorization_kernel
from abstract_native._codegen.lanes import stored_kind
from abstract_native._codegen.loop_kernels import loop_kernel
from abstract_native._codegen.loop_nests import describe
from abstract_native._codegen.machine import Kernel, Machine
from abstract_native._codegen.products import Matrices, product_kernel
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
"""The number of the call of Python that does nothing but let signal handlers run.

Those below it number the `marks`.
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
    """What the caller must provide."""
    is_parallel: bool
    counted: Sequence[object]
    """The functions of its inner blocks. It adds their runs to the words of its last argument."""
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
        """Of buffers in registers, and of the current rows."""
        self._arenas: dict[Buffer, Reg] = {}
        self._words: dict[int, Reg] = {}
        self._host_calls: list[HostCall] = []
        self._end = fn.new_label()
        self._since_poll = Variable(fn.index(0))
        self._is_parallel = False
        self._runs: dict[Block, Variable] = {}

    def program(self, block: Block) -> Code:
        fn, on_stack = self._fn, block.arena_bytes <= _LARGEST_ON_STACK
        if on_stack:
            arena = fn.allocate(f"[{block.arena_bytes} x i8]")
        else:
            arena = self._table.at(8 * runtime.ARENA).load("ptr")
        inner = (each for item in block.walk() for each in item.blocks)
        self._runs = {each: Variable(fn.index(0)) for each in inner}
        has_failed = Variable(fn.literal(1, "i1"))
        cycles = self._block(block, arena)
        has_failed.set(fn.literal(0, "i1"))
        fn.start(self._end)
        for i, runs in enumerate(self._runs.values()):
            counts = self._table.at(8 * (runtime.HEADER + len(self._positions))).load("ptr")
            runtime.atomic("add", counts.at(8 * i), runs.get())
        is_cold = not self._runs and cycles > _COLD_CYCLES_PER_LINE * len(fn.lines)
        symbol = dataclasses.replace(fn.finish(has_failed.get()), is_cold=is_cold)
        return Code(
            symbol,
            self._host_calls,
            0 if on_stack else block.arena_bytes,
            self._is_parallel,
            [b.function for b in self._runs],
            self._marks or (),
        )

    def _pointer(self, buffer: Buffer) -> Reg:
        root = buffer.root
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
        """A pointer to these words, which lasts until the next call of this."""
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
        """Write it, and give roughly its cycles, those of inner loops aside."""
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
            return self._run(loop_kernel(nest, self._machine), views)
        if isinstance(item, Routine):
            views = [*item.reads, *item.writes]
            operands = [Matrices(view.shape, view.strides, view.buffer.dtype) for view in views]
            if item.name == "matmul":
                return self._run(product_kernel(*operands, self._machine), views)
            return self._run(factorization_kernel(item.name, *operands), views)
        if isinstance(item, HostCall):
            self._host_calls.append(item)
            with self._fn.when(
                self._is_true(item.condition) if item.condition else self._fn.literal(1, "i1")
            ):
                pointers = self._packed(
                    [self._start_of(view) for view in (*item.reads, *item.writes)]
                )
                self._call_host(len(self._host_calls) - 1, pointers)
            return 5
        assert isinstance(item, Branch | Loop)
        assert item.arena is not None
        arena = arena.at(item.arena.offset)
        return self._loop(item, arena) if isinstance(item, Loop) else self._branch(item, arena)

    def _run(self, kernel: Kernel, views: Sequence[View]) -> int:
        fn = self._fn
        words = self._packed([*map(self._start_of, views), *map(fn.index, kernel.numbers)])
        if kernel.tasks > 1 and kernel.cycles >= _FEWEST_SHARED_CYCLES:
            self._is_parallel = True
            arguments = self._table, fn.address_of(kernel.symbol), words, fn.index(kernel.tasks)
            fn.call(runtime.share(self._machine), arguments)
        else:
            fn.call(kernel.symbol, [words, fn.index(0), fn.index(kernel.tasks)])
        return kernel.cycles + 10

    def _call_host(self, number: int, pointers: Reg) -> None:
        fn = self._fn
        fn.jump(
            self._end, fn.call(runtime.call_host(), [self._table, fn.index(number), pointers], "i1")
        )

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
        fn = self._fn
        if loop.test is not None:
            with fn.forever() as done:
                cycles = self._block(loop.blocks[0], arena)
                fn.jump(done, ~self._is_true(loop.test))
                self._poll(cycles + self._block(loop.blocks[1], arena))
            return cycles
        starts = [self._start_of(array) for _, array in loop.rows]
        with fn.loop(0, loop.length) as turn:
            i = (loop.length - 1) - turn if loop.reverse else turn
            for (row, array), start in zip(loop.rows, starts, strict=True):
                self._pointers[row] = start.at(i * (array.strides[0] * array.dtype.numpy.itemsize))
            self._poll(self._block(loop.blocks[0], arena))
        return 5

    def _poll(self, cycles: int) -> None:
        """Let Ctrl-C through, some tens of times a second."""
        fn = self._fn
        self._since_poll.set(total := self._since_poll.get() + min(cycles + 5, _POLL_CYCLES))
        with fn.when(total >= _POLL_CYCLES):
            self._since_poll.set(fn.index(0))
            self._call_host(POLL, self._table)
