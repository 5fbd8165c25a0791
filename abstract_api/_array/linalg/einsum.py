"""`einsum`, as a sequence of matrix products."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from abstract_api._array import namespace as xp
from abstract_api._array.define.arguments import sizes_agree
from abstract_api._array.define.op import as_tensors, common_dtype, device_of, fresh
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.dims import same
from abstract_api._core.shapes import element_count
from abstract_api.errors import ArgumentError, ShapeError

__all__ = ["einsum"]

_TERM = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")
_LETTERS = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"
_FOR_ELLIPSIS = "".join(map(chr, range(0x100, 0x140)))
_ASSUMED_SIZE = 64


class _Term(NamedTuple):
    tensor: Tensor
    labels: str

    def arranged(self, *groups: Sequence[str]) -> Tensor:
        """The tensor with an axis for each group of labels."""
        axes = [[self.labels.index(label) for label in group] for group in groups]
        moved = xp.permute_dims(self.tensor, [axis for group in axes for axis in group])
        return xp.reshape(moved, [element_count([self.tensor.shape[a] for a in g]) for g in axes])


def einsum(subscripts: Any, /, *operands: Any, optimize: object = True) -> Tensor:
    """NumPy's `einsum`, with ellipses, repeated labels and broadcasting.

    The order of contraction is always optimised; `optimize` is accepted and ignored.
    """
    if not isinstance(subscripts, str):
        subscripts, operands = _from_lists((subscripts, *operands))
    values = as_tensors(operands)
    dtype, device = common_dtype(values), device_of(values)
    # Bools are counted, and 16-bit floats are rounded once.
    working = dt.int64 if dtype is dt.bool else dt.float32 if dtype in dt.HALF else dtype
    tensors = [
        xp.asarray(x, dtype=working, device=None if isinstance(x, Tensor) else device)
        for x in values
    ]
    inputs, output = _parse(subscripts, tensors)
    terms, sizes = _aligned(list(map(_diagonals, map(_Term, tensors, inputs))))

    for chosen in _order(terms, output, sizes):
        first, *others = [terms.pop(i) for i in sorted(chosen, reverse=True)][::-1]
        while others:
            second = others.pop(0)
            kept = output + "".join(term.labels for term in terms + others)
            first = _contract(first, second, kept, sizes)
        terms.append(first)
    result = _summed(terms[0], output).arranged(*output)
    return fresh(xp.astype(result, dtype, copy=False))


def _from_lists(arguments: tuple[Any, ...]) -> tuple[str, tuple[Any, ...]]:
    """Turn `a, [0, 1], b, [1, 2], [0, 2]` into subscripts and operands."""

    def spell(labels: Any) -> str:
        valid = [Ellipsis, *range(len(_LETTERS))]
        if not isinstance(labels, list | tuple) or any(label not in valid for label in labels):
            raise ArgumentError(
                f"einsum: expected subscripts, or lists of ints below 52; got {labels!r:.80}"
            )
        return "".join("..." if label is Ellipsis else _LETTERS[label] for label in labels)

    count = len(arguments) // 2 * 2
    output = f"->{spell(arguments[-1])}" if len(arguments) % 2 else ""
    return ",".join(map(spell, arguments[1:count:2])) + output, arguments[:count:2]


def _parse(subscripts: str, tensors: Sequence[Tensor]) -> tuple[list[str], str]:
    """The labels of each operand and of the result, with labels of their own for the ellipses."""
    left, arrow, output = subscripts.replace(" ", "").partition("->")
    given = left.split(",")
    if not all(map(_TERM.fullmatch, [*given, output])) or len(given) != len(tensors):
        raise ArgumentError(f"einsum: {subscripts!r} is not valid for {len(tensors)} operands")
    inputs, widest = [], ""
    for term, x in zip(given, tensors, strict=True):
        extra = x.ndim - len(term.replace("...", ""))
        if extra < 0 or (extra and "..." not in term):
            raise ShapeError(f"einsum: {term!r} does not fit a {x.spec}")
        inputs.append(term.replace("...", _FOR_ELLIPSIS[:extra][::-1]))
        widest = max(widest, _FOR_ELLIPSIS[:extra][::-1], key=len)
    counts = Counter(label for label in left if label in _LETTERS)
    if not arrow:
        output = "..." + "".join(sorted(label for label, count in counts.items() if count == 1))
    named = output.replace("...", "")
    if len(set(named)) < len(named) or set(named) - set(counts) or (widest and "..." not in output):
        raise ArgumentError(
            f"einsum: the result of {subscripts!r} repeats, invents or omits an axis"
        )
    return inputs, output.replace("...", widest)


def _diagonals(term: _Term) -> _Term:
    """Take the diagonal wherever a label is repeated."""
    x, labels = term
    for label, count in Counter(labels).items():
        if count > 1:
            axes = [i for i, other in enumerate(labels) if other == label]
            x = xp.moveaxis(x, axes, range(count))
            if not sizes_agree(x, x.shape[:count], x.shape[:1] * count):
                raise ShapeError(
                    f"einsum: the axes labelled {label!r} differ in size: {x.shape[:count]}"
                )
            x = x[(xp.arange(x.shape[0], device=x.device),) * count]
            labels = label + labels.replace(label, "")
    return _Term(x, labels)


def _aligned(terms: list[_Term]) -> tuple[list[_Term], dict[str, Any]]:
    """The terms, broadcast so that each label has one size, and those sizes."""
    sizes: dict[str, Any] = {}
    for x, labels in terms:
        for label, size in zip(labels, x.shape, strict=True):
            try:
                (sizes[label],) = xp.broadcast_shapes((sizes.get(label, 1),), (size,))
            except ShapeError:
                name = repr(label) if label in _LETTERS else "the ellipsis"
                raise ShapeError(
                    f"einsum: {name} is of size {sizes[label]} and of size {size}"
                ) from None
    shapes = [[sizes[label] for label in term.labels] for term in terms]
    return [
        _Term(x if all(map(same, x.shape, shape)) else xp.broadcast_to(x, shape), labels)
        for (x, labels), shape in zip(terms, shapes, strict=True)
    ], sizes


def _order(terms: list[_Term], output: str, sizes: dict[str, Any]) -> list[tuple[int, ...]]:
    if len(terms) <= 2:
        return [tuple(range(len(terms)))]
    import opt_einsum

    known = {
        label: max(n, 1) if isinstance(n, int) else _ASSUMED_SIZE for label, n in sizes.items()
    }
    inputs = [frozenset(term.labels) for term in terms]
    return list(opt_einsum.paths.auto(inputs, frozenset(output), known))


def _summed(term: _Term, kept: str) -> _Term:
    x, labels = term
    axes = [i for i, label in enumerate(labels) if label not in kept]
    rest = "".join(label for label in labels if label in kept)
    return _Term(xp.sum(x, axis=axes, dtype=x.dtype) if axes else x, rest)


def _contract(a: _Term, b: _Term, kept: str, sizes: dict[str, Any]) -> _Term:
    a, b = _summed(a, kept + b.labels), _summed(b, kept + a.labels)
    batch = [label for label in a.labels if label in b.labels and label in kept]
    inner = [label for label in a.labels if label not in kept]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    left, right = a.arranged(batch, rows, inner), b.arranged(batch, inner, columns)
    labels = "".join(batch + rows + columns)
    product = left @ right if inner else left * right
    return _Term(xp.reshape(product, [sizes[label] for label in labels]), labels)
