"""The variables of one function in the walk, and what each of its statements does to them.

A statement whose action is "item" is interpreted by the method `_item`, and so on. The method gets
a set of nodes for each operand, and returns the set for the result.
"""

from __future__ import annotations

import importlib.util
import inspect
import io
import itertools
import operator
import sys
from collections import defaultdict
from collections.abc import Hashable
from types import CodeType, GeneratorType
from typing import TYPE_CHECKING, Any

from abstract_api._transforms.jit.guards import attributes, containers
from abstract_api._transforms.jit.guards.bytecode import (
    RAISES,
    RESULT,
    YIELDED,
    Statement,
    Variable,
    blocks_of,
    uses_of,
)
from abstract_api._transforms.jit.guards.checks import PLAIN
from abstract_api._transforms.jit.guards.nodes import (
    ANYWHERE,
    LOG_METHOD,
    MISSING,
    UNKNOWN,
    Created,
    Entries,
    Existing,
    Node,
    Nodes,
    union,
)
from abstract_api._transforms.jit.guards.origins import CLOCKS, LOGGING_FUNCTIONS, full_name

if TYPE_CHECKING:
    from abstract_api._transforms.jit.guards.walk import Walk

_COMPARISONS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_REFLECTION = {id(f) for f in (eval, exec, locals, vars)}
_PRINT_AND_LOG = {id(f) for f in (print, *LOGGING_FUNCTIONS)}
_LONGEST_MESSAGE = 6  # The most statements between a value and the call that prints it.


class Frame:
    """One function, for all its calls at once: a variable has all the values that it ever has.

    For a nested function that the walk saw defined, `parent` is the frame that defined it, and
    `function` is the existing function around both, whose globals they share.
    """

    def __init__(
        self, walk: Walk, code: CodeType, function: Existing, parent: Frame | None
    ) -> None:
        self.walk, self.code, self.function, self.parent = walk, code, function, parent
        self.variables: dict[Variable, Nodes] = defaultdict(set)
        self.defaults: Nodes = set()
        self.started = False
        self._reached = {0}
        self._globals: Any = walk.outside.node(function.value.__globals__, "globals()")

    def call(self, arguments: Entries) -> Nodes:
        """Add these arguments to the parameters, and return what is known of the result."""
        code, walk = self.code, self.walk
        count = code.co_argcount + code.co_kwonlyargcount
        names, rest = code.co_varnames[:count], iter(code.co_varnames[count:])
        anywhere = arguments.get(ANYWHERE, set())
        for i, name in enumerate(names):
            given = arguments.get(i, set()) if i < code.co_argcount else set()
            given = given | arguments.get(name, set())
            if not given or MISSING in given:
                given |= self._default(i, name)
            walk.grow(self.variables[name], (given | anywhere) - {MISSING})
        for flag, kind in (inspect.CO_VARARGS, tuple), (inspect.CO_VARKEYWORDS, dict):
            if code.co_flags & flag:
                packed: Node = walk.created((self, flag), kind)
                walk.grow(self.variables[next(rest)], {packed})
                for key, nodes in list(arguments.items()):
                    if key is ANYWHERE or (kind is dict and isinstance(key, str)):
                        walk.put(packed, key, nodes - {MISSING})
                    elif kind is tuple and isinstance(key, int) and key >= code.co_argcount:
                        walk.put(packed, key - code.co_argcount, nodes - {MISSING})
        walk.start(self)
        if not code.co_flags & inspect.CO_GENERATOR:
            return set(self.variables[RESULT])
        generator = walk.created((self, YIELDED), GeneratorType)
        walk.put(generator, ANYWHERE, self.variables[YIELDED])
        walk.escape(self.variables[RESULT])
        return {generator}

    def _default(self, position: int, name: str) -> Nodes:
        if self.parent is not None:
            return self.defaults
        walk, from_end = self.walk, position - self.code.co_argcount
        where, key = ("__defaults__", from_end) if from_end < 0 else ("__kwdefaults__", name)
        holder = attributes.field(walk, self.function, where)
        if not containers.is_container(holder):
            return set()
        found = containers.lookup(walk, holder, {walk.constant(key)})
        for node in found:
            node.name = name if node.name.startswith(holder.name) else node.name
        return found

    def run(self) -> None:
        """Interpret each statement that can be reached, once."""
        outer = self.walk.at
        try:
            self._run()
        finally:
            self.walk.at = outer

    def _run(self) -> None:
        variables = self.variables
        for start, stmts in blocks_of(self.code).items():
            for stmt in stmts if start in self._reached else ():
                if stmt.action == "move":
                    self.walk.grow(variables[stmt.result], variables[stmt.operands[0]])
                    continue
                if stmt.action == RAISES:
                    if self.walk.catchers:
                        continue
                    break  # No trace that succeeds runs this block, so it needs no guards.
                self.walk.at = self, stmt
                operands = [set(variables[x]) or {UNKNOWN} for x in stmt.operands]
                if found := getattr(self, f"_{stmt.action}")(stmt, *operands):
                    self.walk.grow(variables[stmt.result], found - {MISSING})

    def _site(self, stmt: Statement) -> Hashable:
        return self, stmt.result

    def _other(self, stmt: Statement, *operands: Nodes) -> Nodes:
        self.walk.escape(union(operands))
        return {UNKNOWN}

    _compute = _other

    def _catch(self, stmt: Statement) -> Nodes:
        self.walk.grow(self.walk.catchers, {self})
        return {UNKNOWN}

    def _constant(self, stmt: Statement) -> Nodes:
        return {self.walk.outside.node(stmt.detail)}

    # What is only printed or logged is in no result, and so needs no guard.

    def only_shows_the_time(self, stmt: Statement) -> bool:
        """Whether a statement reads a clock, and the time is only printed or logged."""
        return (
            stmt.action == "call"
            and all(
                isinstance(x, Existing) and CLOCKS.fullmatch(full_name(x.value))
                for x in self.variables[stmt.operands[0]]
            )
            and self._is_only_shown(stmt.result)
        )

    def _is_only_shown(self, variable: Variable, seen: tuple[Variable, ...] = ()) -> bool:
        uses = uses_of(self.code).get(variable)
        if not uses or variable in seen or len(seen) > _LONGEST_MESSAGE:
            return False
        return all(
            self._is_only_shown(stmt.result, (*seen, variable))
            if stmt.action in ("move", "compute")
            else stmt.action == "call"
            and stmt.operands[0] != variable
            and self._prints_or_logs(stmt)
            for stmt in uses
        )

    def _prints_or_logs(self, call: Statement) -> bool:
        if "file" in call.detail:
            files = self.variables[call.operands[call.detail.index("file") - len(call.detail)]]
            # What is printed to a buffer may be read back.
            if not files or not all(issubclass(x.kind, io.TextIOWrapper) for x in files):
                return False
        callees = self.variables[call.operands[0]]
        return bool(callees) and all(
            x is LOG_METHOD or (isinstance(x, Existing) and id(x.value) in _PRINT_AND_LOG)
            for x in callees
        )

    # A branch is left out when guarded values decide against it.

    def _jump(self, stmt: Statement, test: Nodes | None = None) -> None:
        target, on = stmt.detail
        if test != {self.walk.constant(not on)}:
            self.walk.grow(self._reached, {target})

    def _truth(self, stmt: Statement, value: Nodes) -> Nodes:
        return union(containers.truth(self.walk, x) for x in value)

    def _not(self, stmt: Statement, value: Nodes) -> Nodes:
        truths = self._truth(stmt, value)
        return {self.walk.constant(not x.value) if isinstance(x, Existing) else x for x in truths}

    def _is(self, stmt: Statement, left: Nodes, right: Nodes) -> Nodes:
        none = self.walk.constant(None)
        if right != {none}:
            return {UNKNOWN}
        return {x if x is UNKNOWN else self.walk.constant(x is none) for x in left}

    def _compare(self, stmt: Statement, left: Nodes, right: Nodes) -> Nodes:
        known: list[Any] = [x for x in left | right if isinstance(x, Existing) and x.kind in PLAIN]
        if len(known) < len(left | right) or min(len(left), len(right)) > 1:
            return self._other(stmt, left, right)
        pairs: Any = itertools.product(left, right)
        try:
            compare = _COMPARISONS[stmt.detail]
            return {self.walk.constant(bool(compare(a.value, b.value))) for a, b in pairs}
        except TypeError:
            return {UNKNOWN}

    def _contains(self, stmt: Statement, key: Nodes, holder: Nodes) -> Nodes:
        return self._truth(stmt, union(containers.contains(self.walk, x, key) for x in holder))

    # Variables from outside.

    def _global(self, stmt: Statement) -> Nodes:
        name, outside = stmt.detail, self.walk.outside
        found = {outside.variable(self._globals, self._globals.value, name)}
        if MISSING in found:
            builtins = self.function.value.__builtins__
            if callable(builtins.get(name)):
                found.add(outside.node(builtins[name], name))
            else:
                found.add(outside.variable(outside.node(builtins), builtins, name))  # type: ignore[arg-type]
        return found.union(self._globals.items.get(name, ()))

    def _name(self, stmt: Statement) -> Nodes:
        return self._global(stmt) | {UNKNOWN}

    def _unknown_attr(self, stmt: Statement) -> Nodes:
        return attributes.load(self.walk, UNKNOWN, stmt.detail)

    def _set_global(self, stmt: Statement, value: Nodes = frozenset()) -> None:  # type: ignore[assignment]
        self._global(stmt)
        self.walk.put(self._globals, stmt.detail, value)

    def cell(self, name: str) -> Nodes:
        """The values of a free variable, as a set that assignments add to."""
        if self.parent is not None:
            is_free = name in self.parent.code.co_freevars
            return self.parent.cell(name) if is_free else self.parent.variables[name]
        cell = self.function.value.__closure__[self.code.co_freevars.index(name)]
        values = self.walk.outside.node(cell).attributes.setdefault("cell_contents", set())
        values.add(self.walk.cell(cell, name))
        return values

    def _free(self, stmt: Statement) -> Nodes:
        return self.cell(stmt.detail)

    def _set_free(self, stmt: Statement, value: Nodes = frozenset()) -> None:  # type: ignore[assignment]
        self.walk.grow(self.cell(stmt.detail), value)

    def _import(self, stmt: Statement) -> Nodes:
        name, level, has_names = stmt.detail
        if level:
            package = self._globals.value.get("__package__")
            try:
                name = importlib.util.resolve_name("." * level + name, package)
            except ImportError:
                return {UNKNOWN}
        outside = self.walk.outside
        modules: Any = outside.node(sys.modules)
        whole = outside.variable(modules, sys.modules, name)
        return {whole if has_names else outside.variable(modules, sys.modules, name.split(".")[0])}

    # Attributes and items.

    def _attribute(self, stmt: Statement, holder: Nodes) -> Nodes:
        is_plain = all(attributes.is_plain_field(x, stmt.detail) for x in holder)
        if is_plain and self._is_only_shown(stmt.result):
            return {UNKNOWN}
        return union(attributes.load(self.walk, x, stmt.detail) for x in holder)

    def _set_attribute(self, stmt: Statement, holder: Nodes, value: Nodes | None = None) -> None:
        for x in holder:
            attributes.store(self.walk, x, stmt.detail, value or {MISSING})

    def _item(self, stmt: Statement, holder: Nodes, key: Nodes) -> Nodes:
        return union(containers.item(self.walk, x, key) for x in holder)

    def _set_item(
        self, stmt: Statement, holder: Nodes, key: Nodes, value: Nodes | None = None
    ) -> None:
        for x in holder:
            containers.store(self.walk, x, key, value or {MISSING})

    def _iterate(self, stmt: Statement, holder: Nodes) -> Nodes:
        return union(containers.iterate(self.walk, x) for x in holder)

    def _unpack(self, stmt: Statement, holder: Nodes) -> Nodes:
        return union(containers.unpack(self.walk, x, stmt.detail) for x in holder)

    def _build(self, stmt: Statement, *items: Nodes) -> Nodes:
        created = self.walk.created(self._site(stmt), stmt.detail)
        created.is_literal = stmt.detail in (tuple, slice)
        for position, nodes in enumerate(items):
            self.walk.put(created, position, nodes)
        return {created}

    def _append(self, stmt: Statement, holder: Nodes, item: Nodes) -> None:
        for x in holder:
            self.walk.put(x, ANYWHERE, item)

    def _merge(self, stmt: Statement, holder: Nodes, source: Nodes) -> None:
        for x, other in itertools.product(holder, source):
            if isinstance(other, Existing) and issubclass(other.kind, containers.MAPPINGS):
                self.walk.escape(containers.keys(self.walk, other))
            for key, nodes in list(containers.entries(self.walk, other).items()):
                self.walk.put(x, key, nodes)

    # Functions.

    def _function(self, stmt: Statement) -> Nodes:
        frame = self.walk.frame(self._site(stmt), stmt.detail, self.function, self)
        routine = self.walk.routine(self._site(stmt), frame.call)
        frame.defaults = routine.attributes.setdefault("__defaults__", set())
        return {routine}

    def _defaults(self, stmt: Statement, function: Nodes, defaults: Nodes) -> None:
        values = union(containers.values(self.walk, x) for x in defaults)
        for x in function:
            self.walk.grow(x.attributes["__defaults__"], values)

    def _call(self, stmt: Statement, callee: Nodes, *given: Nodes) -> Nodes:
        keys = [*range(len(given) - len(stmt.detail)), *stmt.detail]
        arguments: Entries = dict(zip(keys, given, strict=True))
        found: Nodes = set()
        for x in callee:
            special = self._reflect(x, stmt, given) if isinstance(x, Existing) else None
            found |= special or self.walk.call({x}, arguments, self._site(stmt))
        return found

    def _reflect(self, callee: Existing, stmt: Statement, given: tuple[Nodes, ...]) -> Nodes | None:
        """A call of a built-in function that looks at the frame of its caller."""
        code = self.code
        if callee.value is super and not given and "__class__" in code.co_freevars:
            first = self.variables[code.co_varnames[0]] or {UNKNOWN}
            return self._call(stmt, {callee}, set(self.cell("__class__")), set(first))
        if callee.value is globals:
            return {self._globals}
        if id(callee.value) in _REFLECTION and not (callee.value is vars and given):
            local = (self.variables[name] for name in (*code.co_varnames, *code.co_cellvars))
            self.walk.escape(union([*local, *map(self.cell, code.co_freevars)]))
            if given:
                self.walk.cannot_guard(f"{callee.name}()")
        return None

    def _spread(self, stmt: Statement, callee: Nodes, *packs: Nodes) -> Nodes:
        arguments: Entries = {}
        for pack in union(packs):
            for key, nodes in list(containers.entries(self.walk, pack).items()):
                # One node stands for the `*args` of many calls, and some may lack this entry.
                is_sure = isinstance(pack, Created) and pack.is_literal and len(packs[0]) == 1
                arguments.setdefault(key, set() if is_sure else {MISSING}).update(nodes)
        return self.walk.call(callee, arguments, self._site(stmt))
