"""The walk: interpreting each function that is reached, over and over, until no set grows."""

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
from abstract_api._transforms.jit.guards.bytecode import Statement
from abstract_api._transforms.jit.guards.checks import Guards, attempt
from abstract_api._transforms.jit.guards.frames import Frame
from abstract_api._transforms.jit.guards.monitor import Monitor
from abstract_api._transforms.jit.guards.nodes import (
    ANYWHERE,
    UNKNOWN,
    Created,
    Entries,
    Existing,
    Node,
    Nodes,
    Routine,
    union,
)
from abstract_api._transforms.jit.guards.origins import Followed
from abstract_api._transforms.jit.guards.outside import Outside

_T = TypeVar("_T")
_DEEPEST = 16  # Deeper frames wait for the next round, which spares Python's stack.
# These make the walk end whatever it is given. Real programs need far fewer.
_MOST_ROUNDS, _MOST_FRAMES = 100, 20_000


def guards_for(f: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Guards:
    """Guards on all that `f(*args, **kwargs)` may read from outside, as it is now.

    The containers in the arguments must be fresh copies, as they get no guards. The caller must
    make that call next, and then call `finish`: this thread is monitored until then, or until the
    call raises.
    """
    walk = Walk(pytrees.containers((args, kwargs)))
    node = walk.outside.node
    named = zip(argument_names(f, len(args)), args, strict=False)
    arguments: Entries = {i: {node(value, name)} for i, (name, value) in enumerate(named)}
    arguments.update({name: {node(value, name)} for name, value in kwargs.items()})
    with walk.giving_up_on_errors():
        walk.root = node(f, getattr(f, "__name__", "self")), arguments
        walk.run_to_fixed_point()
    guards, monitor = walk.outside.guards, Monitor(walk)
    guards.complete = monitor.stop
    monitor.start()
    return guards


class Walk:
    """The state of one walk. A `site` tells apart the objects that different statements create."""

    def __init__(self, fresh: Collection[object]) -> None:
        self.outside = Outside(fresh)
        self.followed = Followed()
        self.unknown_attrs: set[str] = set()
        """The attribute names read on `UNKNOWN`, which may be any object that has escaped."""
        self.catchers: set[Frame] = set()
        """The frames with an `except` clause. Without any, code that only raises is skipped."""
        self.appended: Nodes = set()
        """The lists and deques that the function may append to."""
        self.entered: set[int] = set()
        """The identities of the code objects that have been walked."""
        self.at: tuple[Frame, Statement] | None = None
        """The statement that is being interpreted."""
        self.unguardable_calls: dict[tuple[Frame, Statement], str] = {}
        """The statements that call a clock or the like. Each counts only if the trace runs it."""
        self.escaped_code: list[Node] = []
        """The escaped functions, classes and objects, whose code anything may now call."""
        self.root: tuple[Node, Entries] = UNKNOWN, {}
        """The jitted function and its arguments."""
        self._frames: list[Frame] = []
        self._escaping: list[Node] = []
        self._calling: set[Node] = set()
        self._depth = 0
        self._grew = True

    @contextmanager
    def giving_up_on_errors(self) -> Iterator[None]:
        """Make an error mean "do not cache": it may be from an object that `f` never touches."""
        try:
            yield
        except Exception as error:
            self.cannot_guard(f"an object that cannot be guarded ({error!r:.80})")
            self._grew = False

    def run_to_fixed_point(self) -> None:
        """Interpret every frame again, until a round adds nothing to any set."""
        function, arguments = self.root
        rounds = 0
        while self._grew:
            if (rounds := rounds + 1) > _MOST_ROUNDS or len(self._frames) > _MOST_FRAMES:
                self.cannot_guard("objects that keep making more of their kind")
                return
            self._grew = False
            # Arguments flow to the frames that started later, and results to the earlier ones.
            self._frames.reverse()
            for frame in self._frames:
                frame.run()
            escapes.flatten(self, self.call({function}, arguments, function))
            for node in self.escaped_code:
                self.escape(escapes.run_by_unknown_code(self, node))
            while self._escaping:
                node = self._escaping.pop()
                self.escape(escapes.held_by(self, node))
                if escapes.may_run_code(self, node):
                    self.escaped_code.append(node)
                    self._grew = True

    def grow(self, known: set[_T], found: set[_T]) -> None:
        """Add to a set that other statements read, and ask for another round if that is new."""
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
        if isinstance(holder, Existing | Created):
            self.grow(holder.items.setdefault(key, set()), nodes)
        if holder.escaped or not isinstance(holder, Existing | Created):
            self.escape(nodes)

    def cannot_guard(self, name: str) -> None:
        """Note that the function reads something unguardable, so its trace serves one call."""
        self.outside.guards.unguardable = self.outside.guards.unguardable or name

    def calls_unrepeatable(self, name: str) -> None:
        """Note that the present statement calls a function that never gives the same twice."""
        if self.at is None:
            self.cannot_guard(name)
        else:
            self.unguardable_calls.setdefault(self.at, name)

    def constant(self, value: object) -> Node:
        """The node of a number, a string or None."""
        key = "constant", exact_key(value)
        return self.outside.once(key, partial(self.outside.node, value))  # type: ignore[no-any-return]

    def cell(self, cell: CellType, name: str, guarded: bool = True) -> Node:
        """What a closure variable holds."""
        read = partial(getattr, cell, "cell_contents")
        holder: Any = self.outside.node(cell)
        if guarded:
            return self.outside.reference(holder, "cell_contents", name, read)
        return self.outside.node(attempt(read), name)

    def created(self, site: Hashable, kind: type) -> Created:
        """The node of the objects of this class that are made at `site`."""
        return self.outside.once((Created, site, kind), partial(Created, kind))  # type: ignore[no-any-return]

    def listed(self, site: Hashable, items: Nodes) -> Nodes:
        """A new list of these items."""
        self.put(created := self.created(site, list), ANYWHERE, items)
        return {created}

    def zipped(self, site: Hashable, *columns: Nodes) -> Nodes:
        """A new list of tuples, each with an item of every column."""
        row = self.created(site, tuple)
        for position, nodes in enumerate(columns):
            self.put(row, position, nodes)
        return self.listed(site, {row})

    def routine(self, site: Hashable, call: Callable[[Entries], Nodes]) -> Routine:
        """The node of the callables that are made at `site`, whose effect is `call`."""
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
            # A callable that wraps itself, which is how `f = partial(f, x)` in a loop looks here.
            self.escape(union(arguments.values()) | {callee})
            return {UNKNOWN}
        self._calling.add(callee)
        try:
            return calls.call(self, callee, arguments, site)
        finally:
            self._calling.discard(callee)

    def enter(self, function: Existing, arguments: Entries) -> Nodes:
        """Call an existing function whose code is followed."""
        attributes.field(self, function, "__code__")  # Reloading a module may replace it.
        return self.frame(function, function.value.__code__, function, None).call(arguments)

    def frame(
        self, site: Hashable, code: CodeType, function: Existing, parent: Frame | None
    ) -> Frame:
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
