"""Memory planning: which buffers share memory, and where the others lie in one arena.

A `Move` takes over its source if that is dead. A result is computed straight into its destination
if that is free by then. A group writes over a temporary that dies in it. All other buffers get the
first gap that fits, for as long as they live.
"""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Collection, Mapping

from abstract_api.backend import dtypes as dt
from abstract_native._plan import views
from abstract_native._plan.fusion import as_group
from abstract_native._plan.items import Block, Control, Group, Item, Loop, Move, Result, Statement
from abstract_native._plan.views import Buffer

ALIGNMENT = 64


class _Lifetimes:
    """The positions of the first write and the last use of each piece of memory in a block."""

    def __init__(self, block: Block) -> None:
        self.first: dict[Buffer, int] = {}
        self.last: dict[Buffer, int] = {}
        self._shared: dict[Buffer, Buffer] = {}
        for position, item in enumerate(block.items):
            for view in item.writes:
                self.first.setdefault(view.buffer, position)
            self.last.update((view.buffer, position) for view in (*item.reads, *item.writes))
        self.last.update((result.value.buffer, len(block.items)) for result in block.results)

    def memory_of(self, buffer: Buffer) -> Buffer:
        """The buffer that has its memory, as far as this block has decided."""
        while buffer in self._shared:
            buffer = self._shared[buffer]
        return buffer

    def share(self, buffer: Buffer, memory: Buffer) -> None:
        buffer.shares = self._shared[buffer] = memory
        self.last[memory] = max(self.last.get(memory, 0), self.last[buffer])


def plan_memory(
    block: Block,
    owned: Collection[Buffer] = (),
    spares: Mapping[Buffer, Buffer] | None = None,
    is_body: bool = False,
) -> None:
    """Plan `block`, which may write over the `owned` buffers from outside.

    With `spares`, those are donated arguments, which a call that fails must leave as they were. A
    result that cannot be computed in one goes to its spare instead. In a loop's body, such a result
    stays where it is, and the carry's pointer is changed.
    """
    failing = [i for i, item in enumerate(block.items) if item.may_fail]
    safe_from = failing[-1] + 1 if failing and spares is not None else 0
    lifetimes = _take_over(block, set(owned), safe_from, is_body)
    copies = []
    for i, (value, destination) in enumerate(block.results):
        options, memory = [destination], lifetimes.memory_of(value.buffer)
        if spares and destination in spares and not memory.in_register:
            options.append(spares[destination])
        for option in options:
            earliest = safe_from if option in owned else 0
            if memory is option or _compute_in(block, lifetimes, memory, option, earliest):
                break
        else:
            if is_body and option in owned and not memory.in_register:
                block.rotation[option] = memory
            else:
                whole = [views.dense(buffer, (buffer.size,)) for buffer in (value.buffer, option)]
                copies.append(as_group(Statement(whole[:1], whole[1:], "copy")))
        block.results[i] = Result(value, option)
    for memory in block.rotation.values():
        if memory in lifetimes.first:  # It holds a carry in the next turn.
            lifetimes.first[memory] = 0
    for position, item in enumerate(block.items):
        if isinstance(item, Group):
            _overwrite_dead_inputs(block, lifetimes, position)
        elif isinstance(item, Control):
            item.arena = Buffer(dt.uint8, _plan_blocks(item))
            lifetimes.first[item.arena] = lifetimes.last[item.arena] = position
    block.arena_bytes = _place(lifetimes)
    kept = (
        item.copy if isinstance(item, Move) else item
        for item in block.items
        if not _is_elided(item)
    )
    block.items = [*kept, *copies]


def _overwrite_dead_inputs(block: Block, lifetimes: _Lifetimes, position: int) -> None:
    """Let a group's results take the memory of temporaries that it is the last to read."""
    group = block.items[position]
    read = dict.fromkeys(lifetimes.memory_of(view.buffer) for view in group.reads)
    dead = [x for x in read if x in lifetimes.first and lifetimes.last[x] == position]
    for result in (view.buffer for view in group.writes if dead):
        if result.shares or result.in_register or lifetimes.first[result] != position:
            continue
        for memory in dead:
            fits = (memory.size, memory.nbytes) == (result.size, result.nbytes)
            if fits and memory is not result and _compute_in(block, lifetimes, result, memory, 0):
                dead.remove(memory)
                break


def _plan_blocks(item: Control) -> int:
    """Plan the blocks, and give the bytes that they need. A condition's lie after the body's."""
    if not isinstance(item, Loop):
        for block in item.blocks:
            plan_memory(block, item.carries)
        return max(block.arena_bytes for block in item.blocks)
    for block in item.blocks[:-1]:
        plan_memory(block)
    plan_memory(item.blocks[-1], item.carries, is_body=True)
    return sum(block.arena_bytes for block in item.blocks)


def _is_elided(item: Item) -> bool:
    return isinstance(item, Move) and item.reads[0].buffer.root is item.writes[0].buffer.root


def _take_over(block: Block, owned: set[Buffer], safe_from: int, is_body: bool) -> _Lifetimes:
    """Let each `Move` take over its source, where it may."""
    while True:
        lifetimes = _Lifetimes(block)
        moves = [(i, item) for i, item in enumerate(block.items) if isinstance(item, Move)]
        for position, move in moves:
            source, target = move.reads[0].buffer, move.writes[0].buffer
            memory = lifetimes.memory_of(source)
            is_ours = memory in lifetimes.first or (memory in owned and position >= safe_from)
            target.shares = None
            if is_ours and lifetimes.last[memory] == position:
                lifetimes.share(target, memory)
        # A result in the memory of another's destination could be overwritten before it is copied.
        ends = [(lifetimes.memory_of(value.buffer), wanted) for value, wanted in block.results]
        misplaced = {memory for memory, wanted in ends if memory in owned and memory is not wanted}
        if is_body or not misplaced:
            return lifetimes
        owned -= misplaced


def _compute_in(
    block: Block, lifetimes: _Lifetimes, memory: Buffer, destination: Buffer, earliest: int
) -> bool:
    """Place the temporary `memory` in `destination` if that is free, and say whether it was."""
    if memory not in lifetimes.first or memory.in_register:
        return False
    start, busy_until = lifetimes.first[memory], lifetimes.last.get(destination, -1)
    if start < max(earliest, busy_until):
        return False
    if start == busy_until:
        # A group reads each position before it writes there.
        group = block.items[start]
        if not isinstance(group, Group):
            return False
        pair = memory, destination
        for s in group.statements:
            indirect = [*s.reads[: bool(s.gathered)], *(() if s.is_plain else s.writes)]
            if any(lifetimes.memory_of(view.buffer) in pair for view in indirect):
                return False
        accesses = (*group.reads, *group.writes)
        if len({v.pattern for v in accesses if lifetimes.memory_of(v.buffer) in pair}) > 1:
            return False
    lifetimes.share(memory, destination)
    return True


def _place(lifetimes: _Lifetimes) -> int:
    """Give an offset to each buffer that needs one, and return the size of the arena."""
    starting, ending = defaultdict(list), defaultdict(list)
    for buffer, position in lifetimes.first.items():
        if buffer.shares is None and buffer.size and not buffer.in_register:
            starting[position].append(buffer)
            ending[lifetimes.last[buffer]].append(buffer)
    taken: list[tuple[int, int]] = []
    top = 0
    for position in sorted({*starting, *ending}):
        for buffer in starting[position]:
            size, offset = _padded(buffer.nbytes), 0
            for start, end in taken:
                if start - offset >= size:
                    break
                offset = end
            buffer.offset, top = offset, max(top, offset + size)
            bisect.insort(taken, (offset, offset + size))
        for buffer in ending[position]:
            del taken[bisect.bisect_left(taken, (buffer.offset, 0))]
    return top


def _padded(size: int) -> int:
    # Arrays that lie a multiple of 4 KiB apart would compete for the same sets of the cache.
    return -(-size // ALIGNMENT) * ALIGNMENT + 5 * ALIGNMENT * (size % 4096 == 0)
