"""What is known of the difference between two traced integers, so that `x[i : i + 4]` has a length.

Under a transform, a sum or a multiple of 0-d integer tensors remembers how it was made.
"""

from __future__ import annotations

from collections import Counter
from typing import Any

import numpy as np

from abstract_api._array.tensor import Tensor, note_terms, stored_handle, terms_of
from abstract_api._core import dtypes as dt
from abstract_api._core.dims import Dim, Size
from abstract_api._dispatch.scope import any_active

_Terms = dict[Any, Any]
"""The factor of each handle in a sum. That of None is the constant term."""
_MOST_TERMS = 8


def _terms(x: Any) -> _Terms:
    if isinstance(x, int | np.integer | Dim):
        return {None: x if isinstance(x, Dim) else int(x)}
    return (terms_of(x) or {stored_handle(x): 1}) if isinstance(x, Tensor) else {object(): 1}


def _sum(a: _Terms, b: _Terms, sign: int) -> _Terms:
    total = Counter(a)
    total.update({key: sign * factor for key, factor in b.items()})
    return {key: n for key, n in total.items() if isinstance(n, Dim) or n} or {None: 0}


def noted(result: Tensor, op: Any, x: Any, y: Any) -> Tensor:
    """`result`, which is `op(x, y)`, and now remembers that if it may be a slice's bound."""
    spec = result.spec
    if spec.shape != () or spec.dtype not in dt.INTEGRAL or not any_active():
        return result
    a, b = _terms(x), _terms(y)
    if op.name in ("add", "subtract"):
        terms = _sum(a, b, 1 if op.name == "add" else -1)
    elif op.name == "multiply" and [None] in (list(a), list(b)):
        constant, other = (a, b) if list(a) == [None] else (b, a)
        terms = {key: factor * constant[None] for key, factor in other.items()}
    elif all(type(key) is not tuple for key in (*a, *b)):
        # So that both halves of x[i // 2 : i // 2 + 4] are the same term.
        terms = {(op, frozenset(a.items()), frozenset(b.items())): 1}
    else:
        return result
    if len(terms) <= _MOST_TERMS:
        note_terms(result, terms)
    return result


def distance(start: Any, stop: Any) -> Size | None:
    """`stop - start`, if that is the same whatever their values."""
    terms = _sum(_terms(stop), _terms(start), -1)
    return terms[None] if list(terms) == [None] else None
