"""Fusion: gathering statements into groups that each share one nest of loops.

    a = x * 2
    b = exp(a)       ->    for i: s[row of i] += exp(x[i] * 2)
    s = sum(b)

A group is open until something outside it needs one of its results. A statement merges the open
groups that it reads from, if it visits the same elements in the same order as they write them.
Each group runs in the place of its last statement.
"""

from __future__ import annotations

import itertools
import operator
from collections import defaultdict
from dataclasses import dataclass

from abstract_native._plan.items import Block, Group, Item, Move, Statement
from abstract_native._plan.views import Buffer, View

# More would save little, and their arrays would crowd the registers and the cache.
_MOST_STATEMENTS = 256


@dataclass(eq=False)
class _Nest:
    """A group that is being built.

    Its loops are given as running products of their sizes, innermost first: a shape of (4, 3) is
    {1, 3, 12}. Two nests can merge if, in the union of their products, each divides the next.
    """

    members: list[tuple[int, Statement]]
    products: frozenset[int]
    reduced: frozenset[int]
    """The products at which the loops change between kept and reduced."""
    is_open: bool = True
    merged_into: _Nest | None = None

    def current(self) -> _Nest:
        nest = self
        while nest.merged_into:
            nest = nest.merged_into
        return nest

    def take(self, other: _Nest) -> bool:
        """Merge `other` into this, if one nest of loops can serve both."""
        products = sorted(self.products | other.products)
        if (
            max(self.products) != max(other.products)
            or any(outer % inner for inner, outer in itertools.pairwise(products))
            or (self.reduced and other.reduced and self.reduced != other.reduced)
            or len(self.members) + len(other.members) > _MOST_STATEMENTS
        ):
            return False
        self.members += other.members
        self.products, self.reduced = frozenset(products), self.reduced or other.reduced
        other.merged_into = self
        return True


def _nest_of(position: int, statement: Statement) -> _Nest:
    products = [1, *itertools.accumulate(reversed(statement.shape), operator.mul)]
    flags = [False, *reversed(statement.reduced), False]
    changes = [n for n, (a, b) in zip(products, itertools.pairwise(flags), strict=False) if a != b]
    return _Nest([(position, statement)], frozenset(products), frozenset(changes))


def fuse(block: Block) -> None:
    """Replace the statements that need loops by groups, in this block and those inside it."""
    writers: defaultdict[Buffer, list[tuple[Item, _Nest | None]]] = defaultdict(list)
    readers: defaultdict[Buffer, list[tuple[View, _Nest]]] = defaultdict(list)
    nests, placed = [], {}
    for position, item in enumerate(block.items):
        for inner in item.blocks:
            fuse(inner)
        nest = None
        if isinstance(item, Statement) and not item.in_registers:
            nests.append(nest := _nest_of(position, item))
            nest.is_open = not (item.scattered or item.is_running)
        else:
            placed[position] = _alone(item) if isinstance(item, Move) else item
        sources = _sources(item, writers, bool(nest and (nest.is_open or _scatters_rows(item))))
        for source, may_merge in sources.items():
            may_merge = may_merge and bool(nest and (nest.is_open or _only_moves(source)))
            if not (may_merge and nest and nest.take(source)):
                source.is_open = False
        if isinstance(item, Move):  # The array's readers must finish before it is taken over.
            for _, reader in readers[item.reads[0].buffer]:
                reader.current().is_open = False
        elif nest and nest.is_open:
            _join_readers(nest, item, readers)
        for view in item.writes:
            writers[view.buffer].append((item, nest))

    for nest in nests:
        if nest.merged_into is None:
            nest.members.sort(key=operator.itemgetter(0))
            placed[nest.members[-1][0]] = _group(nest)
    block.items = [placed[position] for position in sorted(placed)]
    _drop_needless_writes(block)


def _scatters_rows(item: Item) -> bool:
    """Whether it is a scatter whose last axis can be a vector."""
    if not (isinstance(item, Statement) and item.scattered):
        return False
    return item.shape[-1] >= 8 and not any(index.strides[-1] for index in item.reads[1:])


def _only_moves(nest: _Nest) -> bool:
    """A scatter runs on one thread, so it takes in only what is quicker than a pass over memory."""
    return all(s.op in ("copy", "multiply", "negative") and s.is_plain for _, s in nest.members)


def _sources(
    item: Item, writers: dict[Buffer, list[tuple[Item, _Nest | None]]], can_merge: bool
) -> dict[_Nest, bool]:
    """The open groups that `item` depends on, each with whether `item` may merge with it."""
    found: dict[_Nest, bool] = {}
    for i, view in enumerate([*item.reads, *item.writes]):
        is_write = i >= len(item.reads)
        earlier = writers.get(view.buffer, ())
        for writer, nest in earlier:
            if nest is None or not (nest := nest.current()).is_open:
                continue
            assert isinstance(writer, Statement)
            is_indirect = i == 0 and isinstance(item, Statement) and bool(item.gathered)
            if is_write and isinstance(item, Statement) and item.is_part and writer.is_part:
                continue  # The parts of a concatenation do not overlap.
            lines_up = (
                len(earlier) == 1 and writer.is_plain and writer.writes[0].pattern == view.pattern
            )
            may_merge = can_merge and lines_up and not (is_write or is_indirect)
            found[nest] = found.get(nest, True) and may_merge
    return found


def _join_readers(nest: _Nest, item: Item, readers: dict[Buffer, list[tuple[View, _Nest]]]) -> None:
    """A statement that has merged nothing may share a pass over its input with another."""
    for view in item.reads:
        if view.buffer.has_memory:
            for other, group in readers[view.buffer][-4:] if len(nest.members) == 1 else ():
                group = group.current()
                is_same = view.size <= view.buffer.size and other.pattern == view.pattern
                if group.is_open and group is not nest and is_same:
                    nest.take(group)
            readers[view.buffer].append((view, nest))


def _group(nest: _Nest) -> Group:
    statements = [statement for _, statement in nest.members]
    shape = tuple(outer // inner for inner, outer in itertools.pairwise(sorted(nest.products)))
    reads, made = [], set()
    for statement in statements:
        reads += [view for view in statement.reads if view.buffer not in made]
        made.add(statement.writes[0].buffer)
    steps = list(dict.fromkeys(step for statement in statements for step in statement.steps))
    writes = [statement.writes[0] for statement in statements]
    return Group(reads, writes, statements, shape[::-1], steps=steps)


def as_group(statement: Statement) -> Item:
    """The item that runs one statement by itself."""
    return statement if statement.in_registers else _group(_nest_of(0, statement))


def _alone(move: Move) -> Move:
    assert isinstance(move.copy, Statement)
    move.copy = as_group(move.copy)
    return move


def _drop_needless_writes(block: Block) -> None:
    """A value that only its own group reads stays in registers. Unused groups go altogether."""
    needed = {result.value.buffer for result in block.results}
    kept = []
    for item in reversed(block.items):
        if isinstance(item, Group | Statement | Move):
            item.writes = [view for view in item.writes if view.buffer in needed]
            if not item.writes:
                continue
        needed.update(view.buffer for view in item.reads)
        kept.append(item)
    block.items = kept[::-1]
