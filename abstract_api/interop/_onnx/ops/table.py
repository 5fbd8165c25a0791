"""The table of ops, and what the annotations of their functions mean to the interpreter.

A function takes the node's inputs by position, with None for one that is left out, and its
attributes by keyword. So one parameter serves for what is an attribute in an early opset and an
input in a later one. Several outputs are a tuple.

A function that names them is also given the node's `opset`, its `output_count`, and `new_key`,
which it calls for each random key.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from abstract_api._array.tensor import Tensor
from abstract_api.errors import FormatError
from abstract_api.interop._imported import Ops

Static: TypeAlias = Sequence[Any]
"""An input that decides a shape. It arrives as a flat list of Python numbers and `Dim`s."""
Number: TypeAlias = Any
"""An input that arrives as a Python number or a `Dim` if it is a known scalar, or as a tensor."""
Ints: TypeAlias = Sequence[int]
Tensors: TypeAlias = tuple[Tensor, ...]
NewKey: TypeAlias = Callable[[], Tensor]

_F = TypeVar("_F", bound=Callable[..., Any])
_T = TypeVar("_T")
_EXTRAS = {"opset", "output_count", "new_key"}


class Op(NamedTuple):
    function: Callable[..., Any]
    is_raw: bool
    """Whether it takes its inputs as they are, with no tensor made of a known value."""
    static: dict[int, str]
    """The names of its `Static` inputs, by position."""
    numbers: set[int]
    """The positions of its `Number` inputs."""
    extras: set[str]
    """Which of `opset`, `output_count` and `new_key` it takes."""
    attributes: set[str] | None
    """None if it takes `**`, and so all that its schema allows."""
    most_inputs: float


OPS: dict[str, Op] = {}


def register(name: str, function: Callable[..., Any], *, is_raw: bool = False) -> None:
    parameters = inspect.signature(function).parameters
    inputs = [p for p in parameters.values() if p.kind not in (p.KEYWORD_ONLY, p.VAR_KEYWORD)]
    is_open = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    OPS[name] = Op(
        function,
        is_raw,
        static={i: p.name for i, p in enumerate(inputs) if str(p.annotation).startswith("Static")},
        numbers={i for i, p in enumerate(inputs) if p.annotation == "Number"},
        extras=_EXTRAS & parameters.keys(),
        attributes=None if is_open else parameters.keys() - _EXTRAS,
        most_inputs=math.inf if any(p.kind is p.VAR_POSITIONAL for p in inputs) else len(inputs),
    )


def op(function: _F) -> _F:
    """Make `function` the standard op of its name."""
    register(function.__name__, function)
    return function


def raw_op(function: _F) -> _F:
    """Like `op`, for a function that takes and may give known values."""
    register(function.__name__, function, is_raw=True)
    return function


def op_in(domain: str) -> Callable[[_F], _F]:
    """Like `op`, for another domain."""

    def add(function: _F) -> _F:
        register(f"{domain}.{function.__name__}", function)
        return function

    return add


def supplied_function(supplied: Ops, name: str) -> Callable[..., Any] | None:
    """The user's function for an op. Its domain may be left out, unless a standard op is meant."""
    domain, _, bare = name.rpartition(".")
    if domain == "fused":  # These are the importer's own.
        return None
    return supplied.get(name) or (None if bare in OPS else supplied.get(bare))


def chosen(attribute: str, value: Any, choices: Mapping[Any, _T]) -> _T:
    """What the value of an attribute stands for."""
    if value not in choices:
        listed = ", ".join(map(str, choices))
        raise FormatError(f"the attribute {attribute} must be one of {listed}, not {value!r:.80}")
    return choices[value]
