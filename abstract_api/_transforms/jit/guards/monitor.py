"""The monitor: watching the trace itself, for what the walk could not know beforehand.

Code that is not followed may call any of the user's: `dataclasses.replace` runs a constructor, and
`methodcaller` a method. So a `sys.settrace` hook sees each Python function start, and one that the
walk has not entered is walked there and then, before it reads or changes anything. The hook also
notes which calls of a clock or the like really run.
"""

from __future__ import annotations

import gc
import itertools
import logging
import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import CodeType, FrameType, FunctionType
from typing import TYPE_CHECKING, Any

from abstract_api._support import pytrees
from abstract_api._transforms.jit.guards import escapes
from abstract_api._transforms.jit.guards.checks import ABSENT, attempt
from abstract_api._transforms.jit.guards.origins import FILE_FUNCTIONS, INTERFACES, package_of

if TYPE_CHECKING:
    from abstract_api._transforms.jit.guards.walk import Walk

_Hook = Callable[[FrameType, str, Any], Any]
_JIT = "abstract_api._transforms.jit.trace_cache"  # Its frames are the outer end of a trace.
_LEVEL_QUERIES = logging.Logger.isEnabledFor.__code__, logging.Logger.getEffectiveLevel.__code__
# What these call, such as a handler or the body of a module, is no part of the result.
_INCIDENTAL = "logging", "warnings", "_py_warnings", "importlib"


class Monitor:
    """Watches this thread from `start` until `stop`, or until a call that it watches raises."""

    def __init__(self, walk: Walk) -> None:
        self._walk = walk
        self._previous: Any = sys.gettrace()
        self._is_on = self._is_inside = False
        # Code objects are equal by their contents, so these go by identity, and keep them alive.
        self._handled: dict[int, CodeType] = {}
        self._unwalked: dict[int, tuple[CodeType, list[FunctionType]]] = {}
        self._offsets: dict[int, set[int]] = {}

    def start(self) -> None:
        """Begin to watch. A debugger or a coverage tool still gets all its events."""
        self._is_on = True
        sys.settrace(self)

    def stop(self) -> None:
        """Stop watching, and count the unguardable calls that may have run."""
        if not self._is_on:
            return
        self._is_on, walk = False, self._walk
        previous = self._previous
        if sys.gettrace() is self:
            sys.settrace(previous)
        else:
            walk.cannot_guard("what cannot be watched after a call of sys.settrace()")
        for (frame, stmt), name in walk.unguardable_calls.items():
            ran = self._offsets.get(id(frame.code))
            # A function that was not seen to run may have run in another thread.
            was_skipped = ran and stmt.offsets and ran.isdisjoint(stmt.offsets)
            if not was_skipped and not frame.only_shows_the_time(stmt):
                walk.cannot_guard(name)
        walk.outside.release()
        self._unwalked.clear()

    def __call__(self, frame: FrameType, event: str, argument: Any) -> _Hook | None:
        key, local = id(frame.f_code), None
        if self._previous is not None:
            local = self._previous(frame, event, argument)
            if sys.gettrace() is self._previous:  # Coverage's hook installs itself when called.
                sys.settrace(self)
        if not self._is_inside and _JIT not in map(_module_of, _stack(frame)):
            self.stop()  # An interrupt came before the function was called.
        if not self._is_on:
            return local
        if not self._is_inside:
            self._is_inside = True
            return _both(self._outermost, local)
        # A trace that serves only one call needs no more guards.
        if key not in self._handled and not self._walk.outside.guards.unguardable:
            with self._walk.giving_up_on_errors():
                self._on_start(frame)
        if key not in self._offsets:
            return local
        frame.f_trace = hook = _both(self._note_offset, local)
        frame.f_trace_opcodes = True
        sys.settrace(sys.gettrace())  # Python 3.12 heeds the flag only when a hook is set.
        return hook

    def _outermost(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "exception":
            self.stop()
        elif event == "return":
            self._is_inside = False

    def _note_offset(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "opcode":
            self._offsets[id(frame.f_code)].add(frame.f_lasti)

    def _on_start(self, frame: FrameType) -> None:
        walk, code, module = self._walk, frame.f_code, _module_of(frame)
        if module not in walk.followed:
            if code in _LEVEL_QUERIES:
                if self._is_called_by_user(frame):
                    self._guard_level(frame.f_locals["self"])
            elif not FILE_FUNCTIONS.fullmatch(f"{module}.{code.co_qualname}"):
                self._handled[id(code)] = code
            elif self._is_called_by_user(frame):
                walk.cannot_guard(f"{code.co_name}()")
            return
        if id(code) in self._unwalked or id(code) not in walk.entered:
            if self._is_incidental(frame):
                return
            self._enter(frame)
        else:
            self._handled[id(code)] = code
            if any(each.code is code for each, _ in walk.unguardable_calls):
                self._offsets[id(code)] = set()
        # It may be a method of an object that has escaped, called by a name that was computed.
        walk.grow(walk.unknown_attrs, escapes.names_of_method(walk, code))
        walk.run_to_fixed_point()

    def _enter(self, frame: FrameType) -> None:
        walk, code = self._walk, frame.f_code
        if code.co_name == "<module>":
            walk.cannot_guard("eval()")
            return
        if id(code) not in self._unwalked:
            self._unwalked[id(code)] = code, _functions_of(frame)
        functions = self._unwalked[id(code)][1]
        if not any(_may_run_in(function, frame) for function in functions):
            functions[:] = _functions_of(frame)
        running = [function for function in functions if _may_run_in(function, frame)]
        if not running:
            walk.cannot_guard(f"{code.co_qualname}()")
        walk.escape({walk.outside.node(function, code.co_name) for function in running})

    def _guard_level(self, logger: logging.Logger) -> None:
        def level() -> tuple[int, int, bool]:
            return logger.getEffectiveLevel(), logger.manager.disable, logger.disabled

        outside = self._walk.outside
        guard = partial(outside.guards.add_snapshot, f"the level of logger {logger.name}", level)
        outside.once((outside.node(logger), "effective level"), guard)

    def _is_called_by_user(self, frame: FrameType) -> bool:
        caller = frame.f_back
        if caller and caller.f_code.co_qualname.startswith("LoggerAdapter."):
            return self._is_called_by_user(caller)
        return caller is not None and id(caller.f_code) in self._walk.entered

    def _is_incidental(self, frame: FrameType) -> bool:
        """Whether it runs for a logger, an import, a finalizer or a backend, and not for `f`."""
        for each in _stack(frame):
            code = each.f_code
            if each is not frame and id(code) in self._walk.entered:
                return False
            if _module_of(each) == _JIT:
                return False
            owner = each.f_globals.get(code.co_qualname.partition(".")[0])
            is_backend = issubclass(type(owner), type) and issubclass(owner, INTERFACES)  # type: ignore[arg-type]
            if (
                is_backend
                or package_of(_module_of(each)) in _INCIDENTAL
                or code.co_name == "__del__"
            ):
                return True
        return False


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _both(ours: _Hook, theirs: _Hook | None) -> _Hook:
    """A hook for the events of one frame, which also passes them to a debugger's hook."""

    def hook(frame: FrameType, event: str, argument: Any) -> _Hook:
        nonlocal theirs
        ours(frame, event, argument)
        if theirs is not None and event != "opcode":
            theirs = theirs(frame, event, argument) or theirs
        return hook

    return hook


def _functions_of(frame: FrameType) -> list[FunctionType]:
    """The functions that a frame may be running. A frame knows only its code object."""
    code = frame.f_code
    if not (code.co_freevars or code.co_argcount or code.co_kwonlyargcount):
        return [FunctionType(code, frame.f_globals)]  # It has no cells or defaults to tell it by.
    first, *rest = code.co_qualname.split(".")
    named = frame.f_globals.get(first)
    for name in rest:
        named = vars(named).get(name) if issubclass(type(named), type) else None
    # A generated `__init__` has no name of its own, and a closure that the trace made is young.
    instance = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
    methods = (vars(kind).get(code.co_name) for kind in type(instance).__mro__)
    for x in itertools.chain([named], methods, _tree_functions(), gc.get_objects(0)):
        if type(x) is FunctionType and x.__code__ is code and _may_run_in(x, frame):
            return [x]
    # This takes a pass over the heap, and misses what `gc.freeze` has set aside.
    return [x for x in gc.get_referrers(code) if type(x) is FunctionType and x.__code__ is code]


def _tree_functions() -> Iterator[object]:
    for kind in list(pytrees.REGISTERED):
        entry = pytrees.load_optree().register_pytree_node.get(kind, namespace=pytrees.SORTED)
        yield from (entry.flatten_func, entry.unflatten_func)


def _may_run_in(function: FunctionType, frame: FrameType) -> bool:
    cells = zip(frame.f_code.co_freevars, function.__closure__ or (), strict=True)
    return function.__globals__ is frame.f_globals and all(
        attempt(partial(getattr, cell, "cell_contents")) is frame.f_locals.get(name, ABSENT)
        for name, cell in cells
    )
