"""The variables of one function in the walk, and what each of its steps does to them."""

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
    Step,
    Variable,
    blocks_of,
    uses_of,
)
from abstract_api._transforms.jit.guards.checks import PLAIN
from abstract_api._transforms.jit.guards.nodes import (
    ANYWHERE,
    MISSING,
    SPEAKER,
    UNKNOWN,
    Entries,
    Made,
    Node,
    Nodes,
    Real,
    union,
)
from abstract_api._transforms.jit.guards.origins import LOGGING_FUNCTIONS, full_name, is_clock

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
_SPEAKERS = {id(f) for f in (print, *LOGGING_FUNCTIONS)}
_LONGEST_MESSAGE = 6  # In steps from a value to the call that shows it.


class Frame:
    """One function, for all its calls at once: a variable has all the values that it ever has.

    `function` is the real function that this code is in, at any depth, and `parent` is the frame
    that made this one, if one did.
    """

    def __init__(self, walk: Walk, code: CodeType, function: Real, parent: Frame | None) -> None:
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
                packed: Node = walk.made((self, flag), kind)
                walk.grow(self.variables[next(rest)], {packed})
                for key, nodes in list(arguments.items()):
                    if key is ANYWHERE or (kind is dict and isinstance(key, str)):
                        walk.put(packed, key, nodes - {MISSING})
                    elif kind is tuple and isinstance(key, int) and key >= code.co_argcount:
                        walk.put(packed, key - code.co_argcount, nodes - {MISSING})
        walk.start(self)
        if not code.co_flags & inspect.CO_GENERATOR:
            return set(self.variables[RESULT])
        generator = walk.made((self, YIELDED), GeneratorType)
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
        """Do each step that can be reached, once."""
        outer = self.walk.at
        try:
            self._run()
        finally:
            self.walk.at = outer

    def _run(self) -> None:
        variables = self.variables
        for start, steps in blocks_of(self.code).items():
            for step in steps if start in self._reached else ():
                if step.action == "move":
                    self.walk.grow(variables[step.result], variables[step.operands[0]])
                    continue
                if step.action == RAISES:
                    if self.walk.catchers:
                        continue
                    break  # What an error message reads is in no trace that succeeds.
                self.walk.at = self, step
                operands = [set(variables[x]) or {UNKNOWN} for x in step.operands]
                if found := getattr(self, f"_{step.action}")(step, *operands):
                    self.walk.grow(variables[step.result], found - {MISSING})

    def _site(self, step: Step) -> Hashable:
        return self, step.result

    def _other(self, step: Step, *operands: Nodes) -> Nodes:
        self.walk.escape(union(operands))
        return {UNKNOWN}

    _compute = _other

    def _catch(self, step: Step) -> Nodes:
        self.walk.grow(self.walk.catchers, {self})
        return {UNKNOWN}

    def _constant(self, step: Step) -> Nodes:
        return {self.walk.outside.node(step.detail)}

    # What is only printed or logged is in no result, and so needs no guard.

    def only_shows_the_time(self, step: Step) -> bool:
        """Whether a step reads a clock, and the time is only printed or logged."""
        return (
            step.action == "call"
            and all(
                isinstance(x, Real) and is_clock(full_name(x.value))
                for x in self.variables[step.operands[0]]
            )
            and self._is_only_shown(step.result)
        )

    def _is_only_shown(self, variable: Variable, seen: tuple[Variable, ...] = ()) -> bool:
        uses = uses_of(self.code).get(variable)
        if not uses or variable in seen or len(seen) > _LONGEST_MESSAGE:
            return False
        return all(
            self._is_only_shown(step.result, (*seen, variable))
            if step.action in ("move", "compute")
            else step.action == "call" and step.operands[0] != variable and self._speaks(step)
            for step in uses
        )

    def _speaks(self, call: Step) -> bool:
        if "file" in call.detail:
            files = self.variables[call.operands[call.detail.index("file") - len(call.detail)]]
            # What is printed to a buffer may be read back.
            if not files or not all(issubclass(x.kind, io.TextIOWrapper) for x in files):
                return False
        callees = self.variables[call.operands[0]]
        return bool(callees) and all(
            x is SPEAKER or (isinstance(x, Real) and id(x.value) in _SPEAKERS) for x in callees
        )

    # A branch is left out when guarded values decide against it.

    def _jump(self, step: Step, test: Nodes | None = None) -> None:
        target, on = step.detail
        if test != {self.walk.constant(not on)}:
            self.walk.grow(self._reached, {target})

    def _truth(self, step: Step, value: Nodes) -> Nodes:
        return union(containers.truth(self.walk, x) for x in value)

    def _not(self, step: Step, value: Nodes) -> Nodes:
        truths = self._truth(step, value)
        return {self.walk.constant(not x.value) if isinstance(x, Real) else x for x in truths}

    def _is(self, step: Step, left: Nodes, right: Nodes) -> Nodes:
        none = self.walk.constant(None)
        if right != {none}:
            return {UNKNOWN}
        return {x if x is UNKNOWN else self.walk.constant(x is none) for x in left}

    def _compare(self, step: Step, left: Nodes, right: Nodes) -> Nodes:
        known: list[Any] = [x for x in left | right if isinstance(x, Real) and x.kind in PLAIN]
        if len(known) < len(left | right) or min(len(left), len(right)) > 1:
            return self._other(step, left, right)
        pairs: Any = itertools.product(left, right)
        try:
            compare = _COMPARISONS[step.detail]
            return {self.walk.constant(bool(compare(a.value, b.value))) for a, b in pairs}
        except TypeError:
            return {UNKNOWN}

    def _contains(self, step: Step, key: Nodes, holder: Nodes) -> Nodes:
        return self._truth(step, union(containers.contains(self.walk, x, key) for x in holder))

    # Variables from outside.

    def _global(self, step: Step) -> Nodes:
        name, outside = step.detail, self.walk.outside
        found = {outside.variable(self._globals, self._globals.value, name)}
        if MISSING in found:
            builtins = self.function.value.__builtins__
            if callable(builtins.get(name)):
                found.add(outside.node(builtins[name], name))
            else:
                found.add(outside.variable(outside.node(builtins), builtins, name))  # type: ignore[arg-type]
        return found.union(self._globals.items.get(name, ()))

    def _name(self, step: Step) -> Nodes:
        return self._global(step) | {UNKNOWN}

    def _loose_name(self, step: Step) -> Nodes:
        return attributes.load(self.walk, UNKNOWN, step.detail)

    def _set_global(self, step: Step, value: Nodes = frozenset()) -> None:  # type: ignore[assignment]
        self._global(step)
        self.walk.put(self._globals, step.detail, value)

    def _cell(self, name: str) -> Nodes:
        """The values of a free variable, as a set that assignments add to."""
        if self.parent is not None:
            is_free = name in self.parent.code.co_freevars
            return self.parent._cell(name) if is_free else self.parent.variables[name]
        cell = self.function.value.__closure__[self.code.co_freevars.index(name)]
        values = self.walk.outside.node(cell).attributes.setdefault("cell_contents", set())
        values.add(self.walk.cell(cell, name))
        return values

    def _free(self, step: Step) -> Nodes:
        return self._cell(step.detail)

    def _set_free(self, step: Step, value: Nodes = frozenset()) -> None:  # type: ignore[assignment]
        self.walk.grow(self._cell(step.detail), value)

    def _import(self, step: Step) -> Nodes:
        name, level, has_names = step.detail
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

    def _attribute(self, step: Step, holder: Nodes) -> Nodes:
        is_plain = all(attributes.is_plain_field(x, step.detail) for x in holder)
        if is_plain and self._is_only_shown(step.result):
            return {UNKNOWN}
        return union(attributes.load(self.walk, x, step.detail) for x in holder)

    def _set_attribute(self, step: Step, holder: Nodes, value: Nodes | None = None) -> None:
        for x in holder:
            attributes.store(self.walk, x, step.detail, value or {MISSING})

    def _item(self, step: Step, holder: Nodes, key: Nodes) -> Nodes:
        return union(containers.item(self.walk, x, key) for x in holder)

    def _set_item(self, step: Step, holder: Nodes, key: Nodes, value: Nodes | None = None) -> None:
        for x in holder:
            containers.store(self.walk, x, key, value or {MISSING})

    def _iterate(self, step: Step, holder: Nodes) -> Nodes:
        return union(containers.iterate(self.walk, x) for x in holder)

    def _unpack(self, step: Step, holder: Nodes) -> Nodes:
        return union(containers.unpack(self.walk, x, step.detail) for x in holder)

    def _build(self, step: Step, *items: Nodes) -> Nodes:
        made = self.walk.made(self._site(step), step.detail)
        made.is_literal = step.detail in (tuple, slice)
        for position, nodes in enumerate(items):
            self.walk.put(made, position, nodes)
        return {made}

    def _append(self, step: Step, holder: Nodes, item: Nodes) -> None:
        for x in holder:
            self.walk.put(x, ANYWHERE, item)

    def _merge(self, step: Step, holder: Nodes, source: Nodes) -> None:
        for x, other in itertools.product(holder, source):
            if isinstance(other, Real) and issubclass(other.kind, containers.MAPPINGS):
                self.walk.escape(containers.keys(self.walk, other))
            for key, nodes in list(containers.entries(self.walk, other).items()):
                self.walk.put(x, key, nodes)

    # Functions.

    def _function(self, step: Step) -> Nodes:
        frame = self.walk.frame(self._site(step), step.detail, self.function, self)
        routine = self.walk.routine(self._site(step), frame.call)
        frame.defaults = routine.attributes.setdefault("__defaults__", set())
        return {routine}

    def _defaults(self, step: Step, function: Nodes, defaults: Nodes) -> None:
        values = union(containers.values(self.walk, x) for x in defaults)
        for x in function:
            self.walk.grow(x.attributes["__defaults__"], values)

    def _call(self, step: Step, callee: Nodes, *given: Nodes) -> Nodes:
        keys = [*range(len(given) - len(step.detail)), *step.detail]
        arguments: Entries = dict(zip(keys, given, strict=True))
        found: Nodes = set()
        for x in callee:
            special = self._reflect(x, step, given) if isinstance(x, Real) else None
            found |= special or self.walk.call({x}, arguments, self._site(step))
        return found

    def _reflect(self, callee: Real, step: Step, given: tuple[Nodes, ...]) -> Nodes | None:
        """A call of a built-in function that looks at the frame of its caller."""
        code = self.code
        if callee.value is super and not given and "__class__" in code.co_freevars:
            first = self.variables[code.co_varnames[0]] or {UNKNOWN}
            return self._call(step, {callee}, set(self._cell("__class__")), set(first))
        if callee.value is globals:
            return {self._globals}
        if id(callee.value) in _REFLECTION and not (callee.value is vars and given):
            local = (self.variables[name] for name in (*code.co_varnames, *code.co_cellvars))
            self.walk.escape(union([*local, *map(self._cell, code.co_freevars)]))
            if given:
                self.walk.draws_from(f"{callee.name}()")
        return None

    def _spread(self, step: Step, callee: Nodes, *packs: Nodes) -> Nodes:
        arguments: Entries = {}
        for pack in union(packs):
            for key, nodes in list(containers.entries(self.walk, pack).items()):
                # One node stands for the packs of many calls, of which some may lack the entry.
                is_sure = isinstance(pack, Made) and pack.is_literal and len(packs[0]) == 1
                arguments.setdefault(key, set() if is_sure else {MISSING}).update(nodes)
        return self.walk.call(callee, arguments, self._site(step))
