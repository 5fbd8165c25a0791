"""Checking that parts of a document are of the types that the format gives them."""

from __future__ import annotations

import reprlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from abstract_api.errors import Error, FormatError

_T = TypeVar("_T")
_JSON_NAMES = {dict: "an object", list: "a list", str: "a string", int: "an integer"}

_brief = reprlib.Repr()
_brief.maxlevel, _brief.maxstring, _brief.maxother = 2, 80, 80
brief = _brief.repr
"""A part of a document, short enough for a message."""


def typed(raw: object, kind: type[_T], what: str) -> _T:
    """`raw`, which must be exactly of this type."""
    if type(raw) is not kind:
        raise FormatError(f"{what} must be {_JSON_NAMES[kind]}, not {brief(raw)}")
    return raw


def fields(raw: object, what: str, **kinds: type) -> list[Any]:
    """The values of an object that has just these fields, of these types. `object` admits any."""
    found = typed(raw, dict, what)
    if found.keys() != kinds.keys():
        for name in kinds:
            if name not in found:
                raise FormatError(f"{what} lacks the field {name!r}")
        raise FormatError(f"{what} has the unknown field {brief(min(found.keys() - kinds.keys()))}")
    for name, kind in kinds.items():
        if kind is not object and type(found[name]) is not kind:
            typed(found[name], kind, f"`{name}` of {what}")
    return [found[name] for name in kinds]


def tagged(raw: object, what: str) -> tuple[str, Any]:
    """The name and the value of an object's only field."""
    if type(raw) is not dict or len(raw) != 1:
        raise FormatError(f"{what} must be an object with one field, not {brief(raw)}")
    return next(iter(raw.items()))


def entry(table: Sequence[_T], raw: object, what: str) -> _T:
    """The entry of `table` that `raw` is the number of."""
    if type(raw) is not int or not 0 <= raw < len(table):
        raise FormatError(f"{what} {brief(raw)} is not among the {len(table)} defined before it")
    return table[raw]


@contextmanager
def within(place: str) -> Iterator[None]:
    """Put whatever goes wrong down to this place in the document."""
    try:
        yield
    except Error as error:
        raise FormatError(f"{place}: {error}") from None
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        SyntaxError,
        TypeError,
        ValueError,
    ) as error:
        # Inference trusts the functions that call it for some things that a file can get wrong.
        raise FormatError(f"{place} is malformed: {error}") from error
