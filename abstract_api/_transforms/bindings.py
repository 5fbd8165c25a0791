"""The closure variables and globals that a function names, so that jit notices one rebound."""

from __future__ import annotations

import dis
import functools
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from abstract_api import tree
from abstract_api._array.tensor import Tensor
from abstract_api._core.cache import exact_key
from abstract_api._core.source import is_library
from abstract_api.rtti import Kinded

_UNBOUND: Any = object()
_MAX_SEARCHED = 20_000
_PLAIN = (int, float, complex, str, bytes)


class _Variable(NamedTuple):
    """A closure variable, a global, an attribute or an item, and what it held."""

    name: Any
    home: CellType | dict[Any, Any] | list[Any]
    value: Any

    def now(self) -> Any:
        home = self.home
        try:
            if isinstance(home, dict):
                return home.get(self.name, _UNBOUND)
            return home[self.name] if isinstance(home, list) else home.cell_contents
        except (IndexError, ValueError):
            return _UNBOUND


class Bindings:
    """What the variables named by these functions, and by those that they name, hold at present.

    The attributes and items that lead from there to a captured tensor count as variables too.
    """

    def __init__(self, roots: Sequence[object]) -> None:
        self._variables = list({(v.name, id(v.home)): v for v in _variables(roots)}.values())
        self._holders = _holders([*roots, *(variable.value for variable in self._variables)])

    def settle(self, captured: Sequence[Tensor]) -> None:
        """After the trace, keep only what a later call has to check."""
        pending = list(map(id, captured))
        while pending:
            for holder, variable in self._holders.pop(pending.pop(), ()):
                pending.append(holder)
                self._variables += [variable] if variable else []
        self._holders.clear()
        # What the function rebinds itself, such as a counter, would have it traced at every call.
        # That is right only for a traced tensor, which the next call must find and refuse.
        self._variables = [
            v
            for v in self._variables
            if v.now() is v.value or any(map(_escaped, tree.leaves(v.now())))
        ]

    def rebound(self) -> str | None:
        """The name of a variable that holds something else now, if there is one."""
        for variable in self._variables:
            if (value := variable.now()) is not variable.value and not _equal(
                value, variable.value
            ):
                return repr(variable.name)
        return None


def _escaped(leaf: object) -> bool:
    return isinstance(leaf, Tensor) and leaf._handle.context.closed


def _equal(a: object, b: object) -> bool:
    if type(a) is tuple and type(b) is tuple and len(a) == len(b):
        return all(x is y or _equal(x, y) for x, y in zip(a, b, strict=True))
    return isinstance(a, _PLAIN) and isinstance(b, _PLAIN) and exact_key(a) == exact_key(b)


def _variables(roots: Iterable[object]) -> Iterator[_Variable]:
    # With each function goes the package of the user's function that led to it, if one did.
    pending: list[tuple[object, str | None]] = [(root, None) for root in roots]
    seen: dict[int, object] = {}
    while pending:
        f, package = pending.pop()
        if not callable(f) or isinstance(f, type) or id(f) in seen:
            continue
        seen[id(f)] = f
        held = _held_by(f)
        if isinstance(f, FunctionType):
            found = [
                _at_present(*pair)
                for pair in zip(f.__code__.co_freevars, f.__closure__ or (), strict=True)
            ]
            module = str(f.__globals__.get("__name__"))
            own = module.partition(".")[0]
            if not is_library(module) and not (_is_installed(f) and package not in (None, own)):
                found += [_at_present(name, f.__globals__) for name in _global_names(f.__code__)]
                package = own
                yield from found
            held += [variable.value for variable in found]
        pending += [(other, package) for other in held]


def _holders(roots: Sequence[object]) -> dict[int, list[tuple[int, _Variable | None]]]:
    """For the id of each object near `roots`: the ids of those that hold it, and where they do."""
    found: dict[int, list[tuple[int, _Variable | None]]] = {id(root): [] for root in roots}
    queue, budget = list(roots), _MAX_SEARCHED
    for holder in queue:
        home: Any = holder
        if isinstance(holder, MethodType):
            home = (holder.__self__,)
        elif isinstance(holder, functools.partial):
            home = holder.func, holder.args, holder.keywords
        elif not isinstance(holder, dict | list | tuple):
            home = (
                ()
                if isinstance(holder, type | ModuleType | Kinded)
                else getattr(holder, "__dict__", ())
            )
        if not isinstance(home, dict | list | tuple) or len(home) > budget:
            continue
        budget -= len(home)
        for name, value in list(home.items() if isinstance(home, dict) else enumerate(home)):
            if id(value) not in found:
                queue.append(value)
            variable = None if isinstance(home, tuple) else _Variable(name, home, value)
            found.setdefault(id(value), []).append((id(holder), variable))
    return found


def _at_present(name: str, home: CellType | dict[str, Any]) -> _Variable:
    return _Variable(name, home, _Variable(name, home, None).now())


def _held_by(f: object) -> list[Any]:
    """What a callable may pass a call on to, other than by way of a variable."""
    if isinstance(f, functools.partial):
        return [f.func, *f.args, *f.keywords.values()]
    if isinstance(f, MethodType):
        return [f.__func__]
    attributes = list(getattr(f, "__dict__", {}).values())
    if isinstance(f, FunctionType):
        return [*attributes, *(f.__defaults__ or ()), *(f.__kwdefaults__ or {}).values()]
    return [*attributes, type(f).__call__]


def _is_installed(f: FunctionType) -> bool:
    return f.__code__.co_filename.startswith(_installed_folders())


@functools.cache
def _installed_folders() -> tuple[str, ...]:
    return "<frozen", *map(sysconfig.get_path, ("stdlib", "purelib", "platlib"))


@functools.lru_cache(1024)
def _global_names(code: CodeType) -> frozenset[str]:
    """The globals that `code` uses, also in the functions and classes that it defines."""
    uses = "LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL"
    names = frozenset(i.argval for i in dis.get_instructions(code) if i.opname in uses)
    return names.union(*(_global_names(c) for c in code.co_consts if isinstance(c, CodeType)))
