"""A symbolic size taken apart into plain data, and put together again."""

from __future__ import annotations

import itertools
import math
from typing import Any, NamedTuple

from abstract_api._core import dims
from abstract_api._core.dims import Dim, Size

_KINDS: dict[object, str] = {function: kind for kind, function in dims.FUNCTIONS.items()}


class Expression(NamedTuple):
    """The outermost level of a size. Its operands are sizes again, so nothing shared is repeated.

    | `kind` | `operands` |
    |---|---|
    | `symbol` | The name that it shares with every dimension of that name |
    | `fresh` | The text of a symbol that equals only itself |
    | `//`, `%`, `min`, `max` | Two sizes |
    | `sum` | For each term, an int and a tuple of the sizes that it is multiplied by |
    """

    kind: str
    operands: tuple[Any, ...]

    @staticmethod
    def of(dim: Dim) -> Expression:
        """The outermost level of `dim`."""
        match list(dims.terms_of(dim).items()):
            case [((atom,), 1)] if atom.function:
                return Expression(_KINDS[atom.function], atom.operands)
            case [((atom,), 1)]:
                return Expression(
                    "symbol" if atom.key == repr(atom.text) else "fresh", (atom.text,)
                )
        terms = [
            (scale, tuple(map(dims.size_of_atom, atoms)))
            for atoms, scale in dims.terms_of(dim).items()
        ]
        return Expression("sum", tuple(terms))

    def evaluate(self) -> Size:
        """The size that this describes. A `fresh` symbol is a new one each time."""
        if self.kind == "symbol":
            return Dim(*self.operands)
        if self.kind == "fresh":
            return dims.fresh_symbol(*self.operands)
        if self.kind != "sum":
            return dims.FUNCTIONS[self.kind](*self.operands)
        return dims.collect_terms(
            (sum((atoms for atoms, _ in chosen), ()), scale * math.prod(n for _, n in chosen))
            for scale, factors in self.operands
            for chosen in itertools.product(*(dims.terms_of(x).items() for x in factors))
        )


class Complexity(NamedTuple):
    """What it costs to compute with a size."""

    terms: int
    degree: int
    """The most symbols that are multiplied together, also by way of `//`, `%`, `min` and `max`."""
    depth: int
    """How deeply those four nest."""
    bits: int
    """The length of the longest coefficient."""


def complexity(size: Size) -> Complexity:
    """The complexity of `size`, found without descending into it."""
    terms = dims.terms_of(size)
    bits = max(scale.bit_length() for scale in terms.values())
    return Complexity(len(terms), dims.degree_of(size), dims.depth_of(size), bits)
