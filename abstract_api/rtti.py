"""Run-time type information in the style of LLVM: kinds, `isa`, `dyn_cast` and `cast`.

Every context, operation, function and handle has a `kind`. Kinds form a tree, and a plugin extends
it just by subclassing. A kind tells an object's class, never which context owns it.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any, ClassVar, TypeGuard, TypeVar

from abstract_api.errors import ArgumentError

__all__ = ["Kind", "Kinded", "cast", "dyn_cast", "isa"]


class Kind:
    """A node in the tree of kinds. Kinds compare by identity, so names need not be unique."""

    __slots__ = ("name", "parent")

    def __init__(self, name: str, parent: Kind | None = None) -> None:
        self.name = name
        self.parent = parent

    def is_a(self, other: Kind) -> bool:
        """Whether this kind is `other` or lies below it."""
        return self is other or (self.parent is not None and self.parent.is_a(other))

    def __repr__(self) -> str:
        return f"Kind({self.name!r})"


# A kind belongs to a class, so the default `classof` can be answered when classes are defined.
_CLASSES_BELOW: defaultdict[Kind, set[type]] = defaultdict(set)
_ACCEPTED: dict[type, set[type]] = {}
"""For each class that keeps the default `classof`, the classes whose instances it accepts."""


class Kinded:
    """The base of classes with RTTI. Each subclass gets a kind of its own, below its base's."""

    __slots__ = ()
    kind: ClassVar[Kind] = Kind("Kinded")

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        parents = [base.kind for base in cls.__bases__ if issubclass(base, Kinded)]
        if len(parents) > 1:
            raise ArgumentError(f"kinds form a tree, but {cls.__name__} has parents {parents}")
        if "kind" not in vars(cls):
            cls.kind = Kind(cls.__name__, parents[0])
        elif not isinstance(cls.kind, Kind) or cls.kind.parent is not parents[0]:
            raise ArgumentError(f"the kind of {cls.__name__} must be a Kind below {parents[0]}")
        kind: Kind | None = cls.kind
        while kind is not None:
            _CLASSES_BELOW[kind].add(cls)
            kind = kind.parent
        if next(base for base in cls.__mro__ if "classof" in vars(base)) is Kinded:
            _ACCEPTED[cls] = _CLASSES_BELOW[cls.kind]

    @classmethod
    def classof(cls, obj: object) -> bool:
        """Whether `obj` is an instance whose kind is this class's, or lies below it."""
        return isinstance(obj, Kinded) and obj.kind.is_a(cls.kind)


_T = TypeVar("_T", bound=Kinded)


def isa(obj: object, cls: type[_T]) -> TypeGuard[_T]:
    """Whether `obj` is of the kind of `cls`."""
    try:
        return type(obj) in _ACCEPTED[cls]
    except (KeyError, TypeError):
        if not hasattr(cls, "classof"):
            raise ArgumentError(f"{cls!r} has no RTTI: expected a class with `classof`") from None
    return cls.classof(obj)


def dyn_cast(obj: object, cls: type[_T]) -> _T | None:
    """`obj` if it is of the kind of `cls`, and otherwise None."""
    try:  # Calling `isa` would double the cost.
        return obj if type(obj) in _ACCEPTED[cls] else None  # type: ignore[return-value]
    except (KeyError, TypeError):
        return obj if isa(obj, cls) else None


def cast(obj: object, cls: type[_T]) -> _T:
    """`obj`, which must be of the kind of `cls`. Raises `ArgumentError` if it is not."""
    if isa(obj, cls):
        return obj
    raise ArgumentError(f"cannot cast a {type(obj).__name__} to {cls.__name__}")
