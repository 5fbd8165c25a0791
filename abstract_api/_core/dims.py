"""Symbolic dimensions: integer polynomials over symbols, `//`, `min` and `max`."""

from __future__ import annotations

import itertools
import math
import operator
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn, TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from abstract_api._support.call_site import is_asked_by_library, user_line
from abstract_api._support.locks import new_lock
from abstract_api._support.public_paths import pickled
from abstract_api.errors import ArgumentError, ShapeError, TracingError

Size: TypeAlias = "int | Dim"
_Bounds = tuple[float, float]
STANDS_FOR_NUMBER = ContextVar("abstract_api.stands_for_number", default=False)
"""Whether a function is being traced, which is written as if its sizes were ints."""


@pickled
@dataclass(frozen=True, order=True)
class _Atom:
    """A factor that cannot be expanded: a symbol, or a function of two sizes.

    Equal functions of equal sizes are one atom with a short key, so nesting costs linear space.
    """

    key: str
    text: str = field(compare=False)
    """A symbol's name, or a function's format."""
    bounds: _Bounds = field(compare=False, default=(0, math.inf))
    function: Callable[[Size, Size], Size] | None = field(compare=False, default=None)
    operands: tuple[Size, ...] = field(compare=False, default=(), repr=False)
    symbols: frozenset[Dim] = field(compare=False, default=frozenset())
    degree: int = field(compare=False, default=1)
    depth: int = field(compare=False, default=0)
    parts: tuple[int, ...] = field(compare=False, default=())
    """For a size that differs between the parts of a packed tensor, what it is in each."""


_functions: WeakValueDictionary[tuple[str, str, str], _Atom] = WeakValueDictionary()
_interning = new_lock()
_serials = itertools.count()
_RUN = os.urandom(4).hex()
_DEEPEST_SHOWN = 4
_MAX_SHOWN = 32
# Products and quotients of sums grow exponentially, and no model needs them to get this far.
_MAX_TERMS = 1024
_LONGEST_DIVISION = 64


def _serial_key() -> str:
    """A new key, which sorts after all earlier ones, and is in no pickle from another process."""
    return f"#{next(_serials):012}.{_RUN}.{os.getpid()}"


def _interned(atom: _Atom) -> _Atom:
    """This process's one atom for the same function of the same sizes. A symbol stays as it is."""
    if atom.function is None:
        return atom
    a, b = map(_key_of, atom.operands)
    with _interning:
        return _functions.setdefault((atom.text, a, b), replace(atom, key=_serial_key()))


_Terms = dict[tuple[_Atom, ...], int]


class Dim:
    """A size that is known only when a traced function is called. It may be zero.

    `Dim("batch")` is the dimension named so in specs, and `Dim()` is a fresh one. It supports
    `+ - * // %`, and serves as a size, a slice bound or a scalar operand. `int()` raises
    `TracingError`, and so does a comparison whose result depends on the call. A traced function
    cannot look one up in a set or a dict.
    """

    __slots__ = ("_key", "_terms")
    __array_priority__ = 50
    _terms: _Terms
    _key: str

    def __init__(self, name: str | None = None) -> None:
        if name is None:
            atom = _Atom(_serial_key(), "?")
        elif isinstance(name, str) and name:
            atom = _Atom(repr(name), name)
        else:
            raise ArgumentError(f"the name of a dimension must be a non-empty str, not {name!r}")
        self._assign({(atom,): 1})

    def _assign(self, terms: _Terms) -> None:
        self._terms = dict(sorted(terms.items(), key=lambda term: (-len(term[0]), term[0])))
        self._key = _format(self._terms, lambda atom: atom.key)

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        terms: _Terms = state[1]["_terms"]
        self._assign({tuple(sorted(map(_interned, atoms))): n for atoms, n in terms.items()})

    def __repr__(self) -> str:
        return _show(self, _DEEPEST_SHOWN, itertools.count())

    def __hash__(self) -> int:
        # The library keys its caches by the expression. To a program, a Dim stands for a number,
        # and a set that missed it by its hash would answer `dim in {3, 4}` without asking `==`.
        if not is_asked_by_library() and (STANDS_FOR_NUMBER.get() or per_part(self)):
            self._refuse("a set, a dict or a cache")
        return hash(self._key)

    def _combine(self, f: Callable[[Size, Size], Any], other: object, swap: bool = False) -> Any:
        if isinstance(other, float | complex | np.floating):
            self._refuse(f"combining it with {other!r}")
        if not isinstance(other, Dim | int | np.integer):
            return NotImplemented
        size = other if isinstance(other, Dim) else int(other)
        return f(size, self) if swap else f(self, size)

    def __add__(self, other: Size) -> Size:
        return self._combine(_add, other)  # type: ignore[no-any-return]

    def __sub__(self, other: Size) -> Size:
        return self._combine(_subtract, other)  # type: ignore[no-any-return]

    def __rsub__(self, other: Size) -> Size:
        return self._combine(_subtract, other, swap=True)  # type: ignore[no-any-return]

    def __mul__(self, other: Size) -> Size:
        return self._combine(_multiply, other)  # type: ignore[no-any-return]

    def __floordiv__(self, other: Size) -> Size:
        return self._combine(_floor_divide, other)  # type: ignore[no-any-return]

    def __rfloordiv__(self, other: Size) -> Size:
        return self._combine(_floor_divide, other, swap=True)  # type: ignore[no-any-return]

    def __mod__(self, other: Size) -> Size:
        return self._combine(_remainder, other)  # type: ignore[no-any-return]

    def __rmod__(self, other: Size) -> Size:
        return self._combine(_remainder, other, swap=True)  # type: ignore[no-any-return]

    __radd__ = __add__
    __rmul__ = __mul__

    def _leave_integers(self, other: object) -> Any:
        return self._combine(lambda a, b: self._refuse("`/` or `**`"), other)

    __truediv__ = __rtruediv__ = __pow__ = __rpow__ = _leave_integers

    def __neg__(self) -> Size:
        return _multiply(self, -1)

    def __abs__(self) -> Size:
        return larger(self, -self)

    def __pos__(self) -> Dim:
        return self

    def _compare(self, symbol: str, compare: Callable[[Any, Any], bool], other: object) -> Any:
        def decide(a: Size, b: Size) -> bool:
            low, high = bounds(_subtract(a, b))
            outcomes = {compare(value, 0) for value in (low, min(max(0, low), high), high)}
            if len(outcomes) > 1 and (gaps := per_part(_subtract(a, b))):
                outcomes = {compare(gap, 0) for gap in gaps}
            if len(outcomes) > 1:
                self._refuse(f"`{a} {symbol} {b}`")
            return outcomes.pop()

        return self._combine(decide, other)

    def __eq__(self, other: object) -> bool:
        return same(self, other) or self._compare("==", operator.eq, other)

    def __lt__(self, other: Size) -> bool:
        return self._compare("<", operator.lt, other)  # type: ignore[no-any-return]

    def __le__(self, other: Size) -> bool:
        return self._compare("<=", operator.le, other)  # type: ignore[no-any-return]

    def __gt__(self, other: Size) -> bool:
        return self._compare(">", operator.gt, other)  # type: ignore[no-any-return]

    def __ge__(self, other: Size) -> bool:
        return self._compare(">=", operator.ge, other)  # type: ignore[no-any-return]

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        self._refuse("using it as a Python number")

    def _refuse(self, what: str) -> NoReturn:
        if sizes := per_part(self):
            raise TracingError(
                f"{user_line()}: a dimension is {sizes} in the parts of a packed tensor, and "
                f"{what} needs one value. Unpack it, or compute with ab.asarray(dim, dtype=...)."
            )
        raise TracingError(
            f"{user_line()}: the dimension {self} is known only at the call, and {what} needs its "
            "value now. Give it a fixed size, or compute with ab.asarray(dim, dtype=...)."
        )


def _format(terms: _Terms, show: Callable[[_Atom], str]) -> str:
    text = ""
    for atoms, factor in terms.items():
        scale = [str(abs(factor))] if abs(factor) != 1 or not atoms else []
        text += (" - " if factor < 0 else " + ") + "*".join([*scale, *map(show, atoms)])
    return text[3:] if text[1] == "+" else "-" + text[3:]


def terms_of(size: Size) -> _Terms:
    """The coefficient of each product of atoms in `size`."""
    return size._terms if isinstance(size, Dim) else {(): size}


def collect_terms(pairs: Iterable[tuple[tuple[_Atom, ...], int]]) -> Size:
    """The sum of these terms: an int if no atom is left."""
    totals: Counter[tuple[_Atom, ...]] = Counter()
    for atoms, factor in pairs:
        totals[tuple(sorted(atoms))] += factor
    terms = {atoms: factor for atoms, factor in totals.items() if factor}
    if not any(terms):
        return terms.get((), 0)
    dim = Dim.__new__(Dim)
    dim._assign(terms)
    return dim


def size_of_atom(atom: _Atom) -> Dim:
    """The size that is just this atom."""
    dim = Dim.__new__(Dim)
    dim._assign({(atom,): 1})
    return dim


def _add(a: Size, b: Size) -> Size:
    return collect_terms([*terms_of(a).items(), *terms_of(b).items()])


def _subtract(a: Size, b: Size) -> Size:
    return _add(a, _multiply(b, -1))


def _multiply(a: Size, b: Size) -> Size:
    counts = len(terms_of(a)), len(terms_of(b))
    if min(counts) > 1 and math.prod(counts) > _MAX_TERMS:
        raise ShapeError(
            f"a product of symbolic sizes would have {math.prod(counts):,} terms, and the limit is "
            f"{_MAX_TERMS:,}. Give some of the dimensions a fixed size."
        )
    pairs = itertools.product(terms_of(a).items(), terms_of(b).items())
    return collect_terms((x + y, m * n) for (x, m), (y, n) in pairs)


def _show(size: Size, depth: int, shown: Iterator[int]) -> str:
    def show(atom: _Atom) -> str:
        if atom.function is None:
            return atom.text
        if depth == 0 or next(shown) >= _MAX_SHOWN:
            return "..."
        texts = [_show(operand, depth - 1, shown) for operand in atom.operands]
        return atom.text.format(*(f"({t})" if "//" in atom.text and " " in t else t for t in texts))

    return _format(size._terms, show) if isinstance(size, Dim) else str(size)


def _opaque(f: Callable[[Size, Size], Size], form: str, a: Size, b: Size, limits: _Bounds) -> Size:
    degree, depth = max(degree_of(a), degree_of(b)), max(depth_of(a), depth_of(b)) + 1
    atom = _Atom("", form, limits, f, (a, b), frozenset(symbols((a, b))), degree, depth)
    return size_of_atom(_interned(atom))


def degree_of(size: Size) -> int:
    return max(sum(atom.degree for atom in atoms) for atoms in terms_of(size))


def depth_of(size: Size) -> int:
    return max((atom.depth for atoms in terms_of(size) for atom in atoms), default=0)


def _key_of(size: Size) -> str:
    return size._key if isinstance(size, Dim) else str(size)


def _exact_quotient(a: Size, b: Size) -> Size | None:
    """`a / b` by long division of polynomials, or None if that does not soon come out even."""
    lead, lead_factor = next(iter(terms_of(b).items()))
    quotient: Size = 0
    for _ in range(_LONGEST_DIVISION):
        if same(a, 0):
            return quotient
        atoms, factor = next(iter(terms_of(a).items()))
        if factor % lead_factor or Counter(lead) - Counter(atoms):
            return None
        rest = tuple((Counter(atoms) - Counter(lead)).elements())
        term = collect_terms([(rest, factor // lead_factor)])
        quotient, a = quotient + term, a - term * b
        if len(terms_of(a)) > _MAX_TERMS:
            break
    return None


@pickled
def _floor_divide(a: Size, b: Size) -> Size:
    if same(b, 0):
        raise ShapeError(f"cannot divide the size {a} by zero")
    if isinstance(a, int) and isinstance(b, int):
        return a // b
    if (exact := _exact_quotient(a, b)) is not None:
        return exact
    low, high = bounds(a)
    if isinstance(b, int):
        whole = collect_terms((atoms, n // b) for atoms, n in terms_of(a).items() if n % b == 0)
        if not same(whole, 0):
            return whole + _floor_divide(a - whole * b, b)
        ends = [end / b if math.isinf(end) else end // b for end in (low, high)]
        limits = min(ends), max(ends)
    else:
        limits = (0, high) if low >= 0 and bounds(b)[0] >= 0 else (-math.inf, math.inf)
    return _opaque(_floor_divide, "({} // {})", a, b, limits)


@pickled
def _remainder(a: Size, b: Size) -> Size:
    rest = a - _floor_divide(a, b) * b
    if isinstance(rest, int):
        return rest
    low, high = bounds(b)
    return _opaque(_remainder, "mod({}, {})", a, b, (min(low + 1, 0), max(high - 1, 0)))


def _extreme(pick: Any, f: Callable[[Size, Size], Size], a: Size, b: Size) -> Size:
    if isinstance(a, int) and isinstance(b, int):
        return int(pick(a, b))
    low, high = bounds(a - b)
    if low >= 0 or high <= 0:
        return a if (low >= 0) == (pick is max) else b
    a, b = sorted((a, b), key=_key_of)
    (a_low, a_high), (b_low, b_high) = bounds(a), bounds(b)
    limits = pick(a_low, b_low), pick(a_high, b_high)
    return _opaque(f, pick.__name__ + "({}, {})", a, b, limits)


@pickled
def larger(a: Size, b: Size) -> Size:
    """The greater of two sizes."""
    return _extreme(max, larger, a, b)


@pickled
def smaller(a: Size, b: Size) -> Size:
    """The lesser of two sizes."""
    return _extreme(min, smaller, a, b)


FUNCTIONS = {"//": _floor_divide, "%": _remainder, "min": smaller, "max": larger}


def bounds(size: Size) -> _Bounds:
    """Limits that `size` is sure to lie within."""
    if not isinstance(size, Dim):
        return size, size
    low: float = 0
    high: float = 0
    for atoms, factor in size._terms.items():
        ends: list[float] = [factor]
        for atom in atoms:
            ends = [x * y if x and y else 0 for x in (min(ends), max(ends)) for y in atom.bounds]
        low, high = low + min(ends), high + max(ends)
    return low, high


def same(a: object, b: object) -> bool:
    """Whether two sizes are the same expression. Unlike `==`, this never raises."""
    if isinstance(a, Dim) or isinstance(b, Dim):
        return isinstance(a, Dim) and isinstance(b, Dim) and a._key == b._key
    return a == b


def is_symbol(size: Size) -> bool:
    """Whether `size` is a single symbol, not a number or an expression."""
    if not isinstance(size, Dim):
        return False
    first = next(iter(size._terms))[0]
    return first.function is None and size._key == first.key


def symbols(value: object) -> set[Dim]:
    """The symbols in a size, or in tuples and slices of sizes."""
    found: set[Any] = set()
    pending = [value]
    for item in pending:
        if isinstance(item, tuple):
            pending += item
        elif isinstance(item, slice):
            pending += item.start, item.stop, item.step
        elif isinstance(item, Dim):
            if is_symbol(item):
                found.add(item)
                continue
            for atom in itertools.chain(*item._terms):
                found |= atom.symbols if atom.function else {size_of_atom(atom)}
    return found


def substitute(value: Any, sizes: Mapping[Dim, Size]) -> Any:
    """A size, or tuples and slices of sizes, with the symbols that are in `sizes` replaced."""
    if isinstance(value, slice):
        return slice(*substitute((value.start, value.stop, value.step), sizes))
    if isinstance(value, tuple):
        return tuple(substitute(item, sizes) for item in value)
    if not isinstance(value, Dim):
        return value
    if value in sizes:
        return sizes[value]

    def atoms_in(sizes: Iterable[Size]) -> set[_Atom]:
        return {atom for size in sizes for atoms in terms_of(size) for atom in atoms}

    def evaluate(size: Size) -> Any:
        return sum(n * math.prod(known[a] for a in atoms) for atoms, n in terms_of(size).items())

    needed, frontier = set[_Atom](), atoms_in([value])
    while frontier:
        needed |= frontier
        frontier = atoms_in(size for atom in frontier for size in atom.operands) - needed
    known: dict[_Atom, Any] = {}
    # Symbols first, and then functions in the order in which they were made: operands come first.
    for atom in sorted(needed, key=lambda atom: (atom.function is not None, atom)):
        own = size_of_atom(atom)
        known[atom] = (
            atom.function(*map(evaluate, atom.operands)) if atom.function else sizes.get(own, own)
        )
    return evaluate(value)


def fresh_symbol(text: str) -> Dim:
    """A symbol that prints as `text`, and equals no other."""
    return size_of_atom(_Atom(_serial_key(), text))


def namesake(dim: Dim) -> Dim:
    """A fresh symbol that prints as `dim` does, and has the same size in each part."""
    text = f"({dim})" if len(dim._terms) > 1 else repr(dim)
    sizes = per_part(dim)
    return _varying(_serial_key(), text, sizes) if sizes else fresh_symbol(text)


def ragged(sizes: tuple[int, ...]) -> Size:
    """The size of an axis that has these sizes in the parts of a packed tensor."""
    if len(set(sizes)) == 1:
        return sizes[0]
    text = "|".join(map(str, sizes))
    return _varying(f"<{text}>", text, sizes)


def _varying(key: str, text: str, sizes: tuple[int, ...]) -> Dim:
    return size_of_atom(_Atom(key, text, (min(sizes), max(sizes)), parts=sizes))


def per_part(size: Size) -> tuple[int, ...]:
    """What a size that is made of ragged ones alone is in each part. Empty for any other."""
    known = {symbol: next(iter(symbol._terms))[0].parts for symbol in symbols(size)}
    if len(set(map(len, known.values()))) != 1:
        return ()
    rows = zip(*known.values(), strict=True)
    return tuple(substitute(size, dict(zip(known, row, strict=True))) for row in rows)
