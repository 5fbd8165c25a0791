"""The Python state that a function can reach, so that jit notices when some of it is rebound."""

from __future__ import annotations

import dis
import functools
import operator
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

from abstract_api import tree
from abstract_api._array.tensor import Tensor
from abstract_api._core.cache import exact_key
from abstract_api._core.source import is_library

_UNBOUND: Any = object()
_MAX_ITEMS = 10_000
_PLAIN = (int, float, complex, str, bytes, type(None))


class _Variable(NamedTuple):
    """A closure variable, a global, an attribute, a dict's entry or a list, and what it held."""

    name: str
    read: functools.partial[Any]
    value: Any

    def now(self) -> Any:
        try:
            return self.read()
        except (AttributeError, ValueError):
            return _UNBOUND


def _variable(name: str, read: Callable[..., Any], *args: Any) -> _Variable:
    unread = _Variable(name, functools.partial(read, *args), None)
    return _Variable(name, unread.read, unread.now())


class Bindings:
    """Watches what a function can reach by the names in its code, and what holds its tensors."""

    def __init__(self) -> None:
        self._packages: set[str] = set()
        self._names = {"__call__"}
        self._variables: list[_Variable] = []
        self._reads: list[Callable[[], Any]] = []
        self._values: list[Any] = []
        self._holders: dict[int, list[tuple[object, _Variable | None]]] = {}

    def find(self, f: object, arguments: Any) -> None:
        """Before `f` is traced on these arguments, note what everything holds."""
        copies, leaves = tree._nodes(arguments)
        roots = [f, *leaves, *copies]
        # A function found by an attribute brings new names, under which there may be more to find.
        while True:
            count = len(self._names)
            named = list(self._search(roots, by_name=True))
            if len(self._names) == count:
                break
        # The trees of the arguments were built for this trace, and no one can change them later.
        private = set(map(id, copies))
        self._variables = [v for holder, v, _ in named if v and id(holder) not in private]
        for holder, variable, held in self._search(
            [*roots, *(x for *_, x in named)], by_name=False
        ):
            self._holders.setdefault(id(held), []).append((holder, variable))

    def settle(self, captured: Sequence[Tensor]) -> None:
        """After the trace, keep only what a later call has to check."""
        pending: list[object] = list(captured)
        while pending:
            for holder, variable in self._holders.pop(id(pending.pop()), ()):
                pending.append(holder)
                self._variables += [variable] if variable else []
                if isinstance(holder, dict):
                    self._variables.append(_variable("a dict", tuple, holder))
        self._holders.clear()
        kept = {}
        for variable in self._variables:
            value = variable.now()
            key = id(variable.read.args[0]), variable.read.args[1:]
            # What the function changes itself, such as a counter, would have it traced every time.
            # That is right only for a traced tensor, which the next call must find and refuse.
            if _same(value, variable.value) or _has_escaped(value, variable.value, captured):
                kept[key] = variable
            elif variable.value is None or variable.value is _UNBOUND:
                kept[key] = variable._replace(value=value)  # It was set up at first use.
        self._variables = list(kept.values())
        self._reads = [variable.read for variable in self._variables]
        self._values = [variable.value for variable in self._variables]

    def rebound(self) -> str | None:
        """The name of something that has changed since the trace, if anything has."""
        try:
            # Every call of a jitted function comes here, and this takes no Python code.
            if all(map(operator.is_, map(operator.call, self._reads), self._values)):
                return None
        except (AttributeError, ValueError):
            pass
        for variable in self._variables:
            if (value := variable.now()) is not variable.value and not _same(value, variable.value):
                return variable.name
        return None

    def _search(
        self, roots: Sequence[object], by_name: bool
    ) -> Iterator[tuple[object, _Variable | None, object]]:
        """Each object within reach, with each thing that it holds and the variable for that."""
        queue, seen = list(roots), set()
        for holder in queue:
            if id(holder) in seen or isinstance(holder, (*_PLAIN, Tensor)):
                continue
            seen.add(id(holder))
            variables, fixed = self._contents(holder, by_name)
            for variable, held in [*((v, v.value) for v in variables), *((None, x) for x in fixed)]:
                queue.append(held)
                yield holder, variable, held

    def _contents(self, holder: Any, by_name: bool) -> tuple[list[_Variable], Sequence[object]]:
        """The variables of an object, and what else it holds."""
        if isinstance(holder, tuple | list | deque | dict) and len(holder) > _MAX_ITEMS:
            return [], ()
        if isinstance(holder, tuple):
            return [], (*holder, type(holder))
        if isinstance(holder, list | deque):
            return [_variable("a list", tuple, holder)], ()
        if isinstance(holder, dict):
            keys = [
                k for k in list(holder) if not (by_name and isinstance(k, str)) or k in self._names
            ]
            return [_entry(key, holder) for key in keys], ()
        if isinstance(holder, FunctionType):
            return self._of_function(holder) if by_name else ([], ())
        if isinstance(holder, functools.partial):
            return [], (holder.func, *holder.args, *holder.keywords.values())
        if isinstance(holder, MethodType | staticmethod | classmethod):
            return [], (holder.__func__, getattr(holder, "__self__", None))
        if isinstance(holder, property):
            return [], (holder.fget,)
        return self._of_object(holder, by_name)

    def _of_function(self, f: FunctionType) -> tuple[list[_Variable], Sequence[object]]:
        cells = zip(f.__code__.co_freevars, f.__closure__ or (), strict=True)
        found = [_variable(f"`{name}`", getattr, cell, "cell_contents") for name, cell in cells]
        fixed = [*vars(f).values(), *(f.__defaults__ or ()), *(f.__kwdefaults__ or {}).values()]
        module = str(f.__globals__.get("__name__"))
        if not self._packages and not is_library(module):
            self._packages.add(module.partition(".")[0])
        if not self._is_users(module):
            return [], list(filter(callable, [*fixed, *(variable.value for variable in found)]))
        global_names, other_names = _names_in(f.__code__)
        self._names |= other_names
        return found + [_entry(name, f.__globals__) for name in global_names], fixed

    def _of_object(self, holder: Any, by_name: bool) -> tuple[list[_Variable], Sequence[object]]:
        if isinstance(holder, ModuleType | type):
            module = holder.__name__ if isinstance(holder, ModuleType) else holder.__module__
            if not (by_name and self._is_users(module)):
                return [], ()
            names = self._names & vars(holder).keys()
            return [_entry(name, vars(holder)) for name in names], getattr(holder, "__bases__", ())
        kind = type(holder)
        slots = [
            name
            for base in kind.__mro__[:-1]
            for name, value in vars(base).items()
            if isinstance(value, MemberDescriptorType) and "__slots__" in vars(base)
        ]
        own = getattr(holder, "__dict__", {})
        every = not by_name and (self._is_users(kind.__module__) or kind in tree._registered)
        found = [
            _variable(f"`{name}`", object.__getattribute__, holder, name)
            for name in [*own, *slots]
            if every or name in self._names
        ]
        return found, [kind, *(filter(callable, own.values()) if callable(holder) else ())]

    def _is_users(self, module: object) -> bool:
        """Whether a module is the user's: not installed, or else in the function's own package."""
        name = str(module)
        if is_library(name):
            return False
        package = name.partition(".")[0]
        file = getattr(sys.modules.get(name), "__file__", None) or ""
        installed = package in sys.stdlib_module_names or file.startswith(_installed_folders())
        return package in self._packages or not installed


def _entry(name: object, namespace: Any) -> _Variable:
    return _variable(f"`{name}`", type(namespace).get, namespace, name, _UNBOUND)


def _same(a: object, b: object) -> bool:
    if type(a) is tuple and type(b) is tuple and len(a) == len(b):
        return all(map(operator.is_, a, b)) or all(map(_same, a, b))
    return a is b or (
        isinstance(a, _PLAIN) and isinstance(b, _PLAIN) and exact_key(a) == exact_key(b)
    )


def _has_escaped(value: object, before: object, captured: Sequence[Tensor]) -> bool:
    """Whether a traced tensor has taken the place of one that the trace read."""
    read = set(map(id, captured))
    return any(id(x) in read for x in tree.leaves(before)) and any(
        isinstance(x, Tensor) and x._handle.context.closed for x in tree.leaves(value)
    )


@functools.cache
def _installed_folders() -> tuple[str, ...]:
    return sysconfig.get_path("purelib"), sysconfig.get_path("platlib")


@functools.lru_cache(1024)
def _names_in(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals that `code` uses, and all its names and strings. Inner functions count too."""
    uses = "LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL"
    found = frozenset(i.argval for i in dis.get_instructions(code) if i.opname in uses)
    names = frozenset([*code.co_names, *(c for c in code.co_consts if isinstance(c, str))])
    for inner in (_names_in(c) for c in code.co_consts if isinstance(c, CodeType)):
        found, names = found | inner[0], names | inner[1]
    return found, names
