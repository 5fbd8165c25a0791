"""The arguments that a user of `jit` has declared to be static."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from abstract_api._core.attributes import AXES, STRING
from abstract_api._core.host import is_array
from abstract_api._support.suggest import suggest
from abstract_api._transforms.base.leaves import function_name
from abstract_api.errors import ArgumentError


class StaticArguments:
    """`static_argnums` and `static_argnames`. Either serves for both ways to pass an argument."""

    def __init__(self, f: Callable[..., Any], numbers: Any, names: Any) -> None:
        self._subject = f"jit of {function_name(f)}"
        try:
            self._numbers = set(AXES.convert(() if numbers is None else numbers))
            self._names = set(STRING.list().convert([names] if type(names) is str else names or ()))
        except TypeError:
            raise ArgumentError(
                f"{self._subject}: static_argnums holds ints and static_argnames strings, not "
                f"{numbers!r:.80} and {names!r:.80}"
            ) from None
        if self._numbers or self._names:
            self._complete(inspect.getfullargspec(inspect.unwrap(f)), inspect.signature(f))

    def _complete(self, spec: inspect.FullArgSpec, signature: inspect.Signature) -> None:
        positional = [name for name in signature.parameters if name in spec.args]
        if not spec.varkw and (unknown := self._names - set(signature.parameters)):
            name = min(unknown)
            hint = suggest(name, signature.parameters)
            raise ArgumentError(
                f"{self._subject}: it has no argument {name!r} to be static. {hint}"
            )
        count = len(positional)
        if not spec.varargs and not all(-count <= i < count for i in self._numbers):
            raise ArgumentError(
                f"{self._subject}: static_argnums is {sorted(self._numbers)}, but it takes {count} "
                "positional arguments"
            )
        self._names.update(name for i, name in enumerate(positional) if i in self._numbers)
        self._numbers.update(i for i, name in enumerate(positional) if name in self._names)

    def check(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Raise if a static argument is an array, whose value the trace would not see."""
        given: dict[Any, Any] = {i: args[i] for i in self._numbers if -len(args) <= i < len(args)}
        given.update((name, kwargs[name]) for name in self._names & kwargs.keys())
        for which, value in given.items():
            if is_array(value):
                raise ArgumentError(
                    f"{self._subject}: the argument {which!r} is declared static, but is an "
                    "array. Pass a Python number or a tuple, as from .tolist()."
                )
