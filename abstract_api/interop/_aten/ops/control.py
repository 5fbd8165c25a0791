"""torch's control flow, as ours. A subgraph arrives as a function that returns a list."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from abstract_api._array import namespace as xp
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.dims import Dim
from abstract_api._transforms.control.cond import cond
from abstract_api._transforms.control.scan import scan
from abstract_api._transforms.control.while_loop import while_loop
from abstract_api.errors import TracingError
from abstract_api.interop._aten.ops.operands import cast
from abstract_api.interop._aten.ops.scalars import item
from abstract_api.interop._aten.ops.table import OPS

_Graph = Callable[..., list[Any]]


def _tensors(values: Sequence[Any]) -> list[Tensor]:
    return [cast(x, None) for x in values]


def _like(values: Sequence[Any], examples: Sequence[Any]) -> list[Any]:
    """`values`, with numbers where the examples are numbers."""
    pairs = zip(values, examples, strict=True)
    return [x if isinstance(example, Tensor) else item(x) for x, example in pairs]


def branch(predicate: Any, if_true: _Graph, if_false: _Graph, operands: Sequence[Any]) -> Any:
    if isinstance(predicate, Tensor):
        # With a known value, the branches may differ in shape, or have shapes that data decides.
        predicate = item(cast(predicate, dt.bool))
    if not isinstance(predicate, Tensor | Dim):
        return (if_true if predicate else if_false)(*operands)
    return cond(
        cast(predicate, dt.bool),
        lambda: _tensors(if_true(*operands)),
        lambda: _tensors(if_false(*operands)),
    )


def loop(test: _Graph, body: _Graph, carried: Sequence[Any], others: Sequence[Any]) -> Any:
    def goes_on(state: Sequence[Any]) -> Tensor:
        return xp.reshape(cast(test(*state, *others)[0], dt.bool), ())

    try:
        state = while_loop(goes_on, lambda s: _tensors(body(*s, *others)), _tensors(carried))
        return _like(state, carried)
    except TracingError:
        # The body may need values, as for a slice. If they are unknown too, this raises again.
        state = list(carried)
        while goes_on(state):
            state = body(*state, *others)
        return state


def scanned(body: _Graph, initial: Sequence[Any], xs: Sequence[Any], others: Sequence[Any]) -> Any:
    def step(carry: list[Tensor], x: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        results = body(*carry, *x, *others)
        return results[: len(carry)], results[len(carry) :]

    carry, ys = scan(step, list(initial), list(xs))
    return [*carry, *ys]


def mapped(body: _Graph, xs: Sequence[Any], others: Sequence[Any]) -> Any:
    return scanned(body, [], xs, others)


OPS["higher_order.cond"] = branch
OPS["higher_order.while_loop"] = loop
OPS["higher_order.scan"] = scanned
OPS["higher_order.map_impl"] = mapped
