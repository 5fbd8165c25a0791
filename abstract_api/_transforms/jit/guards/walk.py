"""The walk: running frames on sets of nodes until no set grows."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from types import CellType, CodeType
from typing import Any, TypeVar

from abstract_api._support import pytrees
from abstract_api._support.cache import exact_key
from abstract_api._transforms.base.naming import argument_names
from abstract_api._transforms.jit.guards import attributes, calls, escapes
from abstract_api._transforms.jit.guards.bytecode import Step
from abstract_api._transforms.jit.guards.checks import Guards, attempt
from abstract_api._transforms.jit.guards.frames import Frame
from abstract_api._transforms.jit.guards.nodes import (
    ANYWHERE,
    UNKNOWN,
    Entries,
    Made,
    Node,
    Nodes,
    Real,
    Routine,
    union,
)
from abstract_api._transforms.jit.guards.origins import Followed
from abstract_api._transforms.jit.guards.outside import Outside
from abstract_api._transforms.jit.guards.witness import Witness

_T = TypeVar("_T")
_DEEPEST = 16  # Frames below that wait for the next round, which spares Python's stack.


def guards_for(f: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Guards:
    """Guards on all that `f(*args, **kwargs)` may read from outside, as it is now.

    The trees of the arguments must have been built for this call, so that no one else has them.
    The caller must make that call next, and then call `finish`: this thread is watched until then,
    or until the call raises.
    """
    walk = Walk(pytrees.containers((args, kwargs)))
    node = walk.outside.node
    named = zip(argument_names(f, len(args)), args, strict=False)
    arguments: Entries = {i: {node(value, name)} for i, (name, value) in enumerate(named)}
    arguments.update({name: {node(value, name)} for name, value in kwargs.items()})
    with walk.giving_up_on_errors():
        walk.run(node(f, getattr(f, "__name__", "self")), arguments)
    guards, witness = walk.outside.guards, Witness(walk)
    guards.complete = witness.stop
    witness.start()
    return guards


class Walk:
    """All that is known so far, and the operations that the kinds of steps share."""

    def __init__(self, private: Collection[object]) -> None:
        self.outside = Outside(private)
        self.followed = Followed()
        self.loose_names: set[str] = set()
        """The attributes that are read of unknown objects, and so of any that has escaped."""
        self.catchers: set[Frame] = set()
        """The frames that may look at an exception."""
        self.appended: Nodes = set()
        """The lists and deques that the function may append to."""
        self.entered: set[int] = set()
        """The identities of the code objects that have been walked."""
        self.at: tuple[Frame, Step] | None = None
        """The step that is being done."""
        self.draws: dict[tuple[Frame, Step], str] = {}
        """The steps that call a clock or the like, which counts only if the trace runs them."""
        self.active: list[Node] = []
        """The nodes that have escaped and may run code."""
        self._root: tuple[Node, Entries] = UNKNOWN, {}
        self._frames: list[Frame] = []
        self._escaping: list[Node] = []
        self._calling: set[Node] = set()
        self._depth = 0
        self._grew = True

    def run(self, function: Node, arguments: Entries) -> None:
        """Find all that this call may read."""
        self._root = function, arguments
        self.settle()

    @contextmanager
    def giving_up_on_errors(self) -> Iterator[None]:
        """Any object may refuse to be looked at, and be one that the function never touches."""
        try:
            yield
        except Exception as error:
            self.draws_from(f"an object that cannot be guarded ({error!r:.80})")
            self._grew = False

    def settle(self) -> None:
        """Go on until nothing new is found."""
        function, arguments = self._root
        while self._grew:
            self._grew = False
            # Arguments flow to the frames that started later, and results to the earlier ones.
            self._frames.reverse()
            for frame in self._frames:
                frame.run()
            escapes.flatten(self, self.call({function}, arguments, function))
            for node in self.active:
                self.escape(escapes.used(self, node))
            while self._escaping:
                node = self._escaping.pop()
                self.escape(escapes.held_by(self, node))
                if escapes.is_active(self, node):
                    self.active.append(node)
                    self._grew = True

    def grow(self, known: set[_T], found: set[_T]) -> None:
        """Add to a set that other steps read."""
        if not known.issuperset(found):
            known |= found
            self._grew = True

    def escape(self, nodes: Nodes) -> None:
        """Give up following these nodes, and guard them whole."""
        for node in nodes:
            if not node.escaped and not escapes.is_inert(self, node):
                node.escaped = self._grew = True
                self._escaping.append(node)

    def put(self, holder: Node, key: Hashable, nodes: Nodes) -> None:
        """Note that the function may store these nodes in a container."""
        if isinstance(holder, Real | Made):
            self.grow(holder.items.setdefault(key, set()), nodes)
        if holder.escaped or not isinstance(holder, Real | Made):
            self.escape(nodes)

    def draws_from(self, name: str) -> None:
        """Note that the function reads something that no guard can hold still."""
        self.outside.guards.draws_from = self.outside.guards.draws_from or name

    def calls_unrepeatable(self, name: str) -> None:
        """Note that the present step calls a function that never gives the same twice."""
        if self.at is None:
            self.draws_from(name)
        else:
            self.draws.setdefault(self.at, name)

    def constant(self, value: object) -> Node:
        """The node of a number, a string or None."""
        key = "constant", exact_key(value)
        return self.outside.once(key, partial(self.outside.node, value))  # type: ignore[no-any-return]

    def cell(self, cell: CellType, name: str, guarded: bool = True) -> Node:
        """What a closure variable holds."""
        read = partial(getattr, cell, "cell_contents")
        holder: Any = self.outside.node(cell)
        if guarded:
            return self.outside.link(holder, "cell_contents", name, read)
        return self.outside.node(attempt(read), name)

    def made(self, site: Hashable, kind: type) -> Made:
        """The node of the objects of this class that are made at `site`."""
        return self.outside.once((Made, site, kind), partial(Made, kind))  # type: ignore[no-any-return]

    def listed(self, site: Hashable, items: Nodes) -> Nodes:
        """A new list of these items."""
        self.put(made := self.made(site, list), ANYWHERE, items)
        return {made}

    def zipped(self, site: Hashable, *columns: Nodes) -> Nodes:
        """A new list of tuples, each with an item of every column."""
        row = self.made(site, tuple)
        for position, nodes in enumerate(columns):
            self.put(row, position, nodes)
        return self.listed(site, {row})

    def routine(self, site: Hashable, call: Callable[[Entries], Nodes]) -> Routine:
        """The node of the callables that are made at `site`, which from now on do this."""
        routine: Routine = self.outside.once((Routine, site), partial(Routine, call))
        routine.call = call
        return routine

    def bound(self, function: Node, instance: Node) -> Routine:
        """A method, with its `self`."""
        site = function, instance
        return self.routine(
            site,
            lambda arguments: self.call({function}, calls.after([{instance}], arguments), site),
        )

    def call(self, callees: Nodes, arguments: Entries, site: Hashable) -> Nodes:
        """What a call of any of these may return."""
        return union([self._call(callee, arguments, site) for callee in list(callees)])

    def _call(self, callee: Node, arguments: Entries, site: Hashable) -> Nodes:
        if callee in self._calling:
            # It wraps itself, as `f = partial(f, x)` in a loop seems to.
            self.escape(union(arguments.values()) | {callee})
            return {UNKNOWN}
        self._calling.add(callee)
        try:
            return calls.call(self, callee, arguments, site)
        finally:
            self._calling.discard(callee)

    def enter(self, function: Real, arguments: Entries) -> Nodes:
        """Call a real function whose code is followed."""
        attributes.field(self, function, "__code__")  # Reloading a module may replace it.
        return self.frame(function, function.value.__code__, function, None).call(arguments)

    def frame(self, site: Hashable, code: CodeType, function: Real, parent: Frame | None) -> Frame:
        """The frame of the functions that are made at `site`."""
        return self.outside.once((Frame, site), partial(Frame, self, code, function, parent))  # type: ignore[no-any-return]

    def start(self, frame: Frame) -> None:
        """Run a frame at its first call, so that the caller can go on with its result."""
        if frame.started:
            return
        frame.started = self._grew = True
        self._frames.append(frame)
        self.entered.add(id(frame.code))
        if self._depth < _DEEPEST:
            calling, self._calling = self._calling, set()
            self._depth += 1
            frame.run()
            self._depth -= 1
            self._calling = calling
