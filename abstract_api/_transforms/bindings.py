"""The closure variables and globals that a function names, so that jit notices one rebound."""

from __future__ import annotations

import dis
import functools
import sysconfig
from collections.abc import Iterable, Iterator
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

from abstract_api import tree
from abstract_api._array.tensor import Tensor
from abstract_api._core.cache import exact_key
from abstract_api._core.source import is_library
from abstract_api.errors import TracingError

_UNBOUND: Any = object()
_PLAIN = (int, float, complex, str, bytes)


class _Variable(NamedTuple):
    name: str
    home: CellType | dict[str, Any]
    value: Any

    def now(self) -> Any:
        if isinstance(self.home, dict):
            return self.home.get(self.name, _UNBOUND)
        try:
            return self.home.cell_contents
        except ValueError:
            return _UNBOUND

    def restore(self) -> None:
        if isinstance(self.home, dict):
            self.home[self.name] = self.value
        else:
            self.home.cell_contents = self.value


class Bindings:
    """What the variables named by these functions, and by those that they name, hold at present."""

    def __init__(self, roots: Iterable[object]) -> None:
        self._variables = list({(v.name, id(v.home)): v for v in _variables(roots)}.values())

    def settle(self, subject: str) -> None:
        """After the trace, let go of the variables that the function rebinds itself."""
        changed = [v for v in self._variables if v.now() is not v.value]
        self._variables = [v for v in self._variables if v.now() is v.value]
        leaked = [v for v in changed if any(map(_escaped, tree.leaves(v.now())))]
        for variable in leaked:
            if variable.value is not _UNBOUND:
                variable.restore()
        if leaked:
            raise TracingError(
                f"{subject} rebinds the outer variable `{leaked[0].name}` to a traced tensor, "
                "which later calls could not do. Return it, or assign into the old tensor, "
                f"as in {leaked[0].name}[...] = value."
            )

    def rebound(self) -> str | None:
        """The name of a variable that holds something else now, if there is one."""
        for variable in self._variables:
            if (value := variable.now()) is not variable.value and not _equal(
                value, variable.value
            ):
                return variable.name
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
