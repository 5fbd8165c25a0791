"""Building Python functions from text.

The text holds only names made here. Kernels and constants reach it as globals, so no text of the
user's can become code.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any


class Source:
    """The globals of generated functions."""

    def __init__(self) -> None:
        # The name makes their frames the library's, when the user's line is looked for.
        self.globals: dict[str, Any] = {"__name__": __name__}
        self._names: dict[int, str] = {}

    def name(self, value: object) -> str:
        """The name of a global that holds `value`."""
        name = self._names.get(id(value))
        if name is None:
            name = self._names[id(value)] = f"g{len(self._names)}"
            self.globals[name] = value
        return name

    def function(self, title: str, parameters: str, lines: Iterable[str]) -> Callable[..., Any]:
        """A function with this body. Tracebacks show `title`."""
        text = "\n    ".join([f"def run({parameters}):", *lines])
        exec(compile(text, f"<compiled {title!r}>", "exec"), self.globals)
        return self.globals.pop("run")  # type: ignore[no-any-return]

    def variant(self, function: Callable[..., Any], changes: dict[str, Any]) -> Callable[..., Any]:
        """One of these functions, with other values for some globals, also in those it calls."""
        changed = self.globals | changes

        def rebound(original: Any) -> FunctionType:
            # Python tunes a code object to its globals, so the two do not share one.
            return FunctionType(original.__code__.replace(), changed)

        for name, value in self.globals.items():
            if isinstance(value, FunctionType) and value.__globals__ is self.globals:
                changed[name] = rebound(value)
        return rebound(function)
