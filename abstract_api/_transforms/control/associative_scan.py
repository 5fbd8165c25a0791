"""`associative_scan`: all the prefixes of a sequence, in parallel."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from abstract_api import tree
from abstract_api._array.define.arguments import checked_axis
from abstract_api._array.define.op import fresh, tensors_of
from abstract_api._array.shape.manipulation import along
from abstract_api._transforms.base.higher_order import Tensors
from abstract_api._transforms.base.leaves import function_name
from abstract_api._transforms.control.subgraphs import check_agreement
from abstract_api.errors import ShapeError

_T = TypeVar("_T")


def associative_scan(
    fn: Callable[[_T, _T], _T], elems: _T, reverse: bool = False, axis: int = 0
) -> _T:
    """`[a, fn(a, b), fn(fn(a, b), c), ...]` along an axis of a tree, in about 2 log2(n) calls.

    `fn` must be associative, and is given many slices at once, along `axis`.
    """
    function_name(fn)
    leaves, structure = tree.flatten(elems)
    xs = tensors_of(leaves)
    axes = [checked_axis("associative_scan", axis, x.ndim) for x in xs]
    lengths = {int(x.shape[a]) for x, a in zip(xs, axes, strict=True)}
    if len(lengths) != 1:
        raise ShapeError(
            f"associative_scan: {[str(x.spec) for x in xs]} need one length along axis {axis}"
        )

    def part(values: Tensors, *bounds: int | None) -> Tensors:
        return [fresh(x[along(a, slice(*bounds))]) for x, a in zip(values, axes, strict=True)]

    def combined(first: Tensors, second: Tensors) -> Tensors:
        found = tree.flatten(
            fn(tree.unflatten(structure, first), tree.unflatten(structure, second))
        )
        check_agreement(
            "associative_scan: the elements", ("fn gets", first, structure), ("returns", *found)
        )
        return found[0]

    def scanned(values: Tensors, n: int) -> Tensors:
        if n < 2:
            return part(values, None)
        # Neighbours are paired, which gives the odd places. One more call gives the even ones.
        odd = scanned(combined(part(values, 0, -1, 2), part(values, 1, None, 2)), n // 2)
        even = (
            combined(part(odd, (n - 1) // 2), part(values, 2, None, 2)) if n > 2 else part(odd, 0)
        )
        return [
            x.at[along(a, slice(1, None, 2))].set(o).at[along(a, slice(2, None, 2))].set(e)
            for x, o, e, a in zip(values, odd, even, axes, strict=True)
        ]

    step = -1 if reverse else 1
    found = scanned(part(xs, None, None, step), *lengths)
    return tree.unflatten(structure, part(found, None, None, step))  # type: ignore[no-any-return]
