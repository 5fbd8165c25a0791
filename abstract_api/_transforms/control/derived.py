"""Control flow that is written in the other kinds: `switch`, `fori_loop` and `associative_scan`."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from abstract_api import tree
from abstract_api._array import namespace as xp
from abstract_api._array.define.arguments import (
    checked_axis,
    checked_int,
)
from abstract_api._array.define.op import (
    as_tensors,
    common_dtype,
    device_of,
    fresh,
    tensors_of,
)
from abstract_api._array.shape.manipulation import along
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.dims import larger
from abstract_api._transforms.base.higher_order import Tensors
from abstract_api._transforms.base.leaves import function_name
from abstract_api._transforms.control.cond import cond, predicate
from abstract_api._transforms.control.scan import scan
from abstract_api._transforms.control.subgraphs import check_agreement, spec_of_leaf
from abstract_api._transforms.control.while_loop import while_loop
from abstract_api.errors import (
    ArgumentError,
    DTypeError,
    Error,
    ShapeError,
)

_T = TypeVar("_T")


def _integer(subject: str, value: Any) -> Any:
    value = predicate(subject, value)
    if (dtype := spec_of_leaf(value).dtype) not in dt.INTEGRAL:
        raise DTypeError(f"{subject} must be an integer, not {dtype}")
    return value


def switch(index: Any, branches: Sequence[Callable[..., _T]], *operands: Any) -> _T:
    """`branches[index](*operands)`. As in JAX, an index out of range takes the nearest branch.

    All are traced, and must return trees of the same structure, shapes and dtypes. Only one runs.
    """
    if not isinstance(branches, Sequence) or not branches:
        raise ArgumentError(f"switch: `branches` is a list of functions, not {branches!r:.80}")
    index = _integer("switch: `index`", index)

    def among(start: int, stop: int) -> Callable[..., _T]:
        if stop - start == 1:
            return branches[start]
        middle = (start + stop) // 2
        return lambda *xs: cond(index < middle, among(start, middle), among(middle, stop), *xs)

    try:
        return (
            among(0, len(branches))(*operands)
            if branches[1:]
            else cond(True, *[branches[0]] * 2, *operands)
        )
    except Error as error:
        if str(error).startswith("cond: the branches"):
            error.args = (
                re.sub("cond|true_fun|false_fun", lambda m: _IN_SWITCH[m[0]], str(error)),
            )
        raise


_IN_SWITCH = {"cond": "switch", "true_fun": "one", "false_fun": "a later one"}


def fori_loop(lower: Any, upper: Any, body_fun: Callable[[Tensor, _T], _T], init_val: _T) -> _T:
    """`value = body_fun(i, value)` for each `i` in `range(lower, upper)`, from `init_val`.

    Between ints or `Dim`s it is a `scan`, and between tensors a `while_loop`.
    """
    function_name(body_fun)
    lower, upper = _integer("fori_loop: `lower`", lower), _integer("fori_loop: `upper`", upper)

    def step(state: tuple[Tensor, _T]) -> tuple[Tensor, _T]:
        return state[0] + 1, body_fun(fresh(state[0]), state[1])

    if not isinstance(lower, Tensor) and not isinstance(upper, Tensor):
        length = larger(checked_int("fori_loop", "upper", upper - lower), 0)
        return scan(lambda state, _: (step(state), None), (lower, init_val), None, length)[0][1]  # type: ignore[no-any-return]
    first = xp.asarray(
        lower, dtype=common_dtype(as_tensors((lower, upper))), device=device_of((lower, upper))
    )
    return while_loop(lambda state: state[0] < upper, step, (first, init_val))[1]  # type: ignore[no-any-return]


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
