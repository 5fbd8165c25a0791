"""`closure_convert`: what a function closes over, made into arguments for a derivative rule."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._dispatch.scope import restoring_scope
from abstract_api._transforms.base.flat_tensors import TreeTemplate
from abstract_api._transforms.base.higher_order import Tensors
from abstract_api._transforms.base.leaves import function_name, on_device
from abstract_api._transforms.base.wrapping import is_differentiated
from abstract_api._transforms.control.define import inline
from abstract_api._transforms.control.subgraphs import (
    Subgraphs,
    check_agreement,
    numeric_leaves,
)
from abstract_api.errors import ArgumentError
from abstract_api.interop._native.callbacks import Callback, values_of

_Closed = Callable[[Sequence[Any], Tensors], Any]
"""A function of its arguments, and of tensors in place of those that it closes over."""


@restoring_scope
def closure_convert(
    f: Callable[..., Any], /, *args: Any
) -> tuple[Callable[..., Any], list[Tensor]]:
    """`f` with what it closes over as further arguments, and the tensors to pass for those.

    With `g, extra = closure_convert(f, *args)`, `g(*args, *extra)` is `f(*args)`. `extra` has every
    tensor that may be differentiated, so a `custom_vjp` or `custom_jvp` that takes it can give the
    derivatives. `f` is a callback of a native function, or any function of tensors. `args` are an
    example, whose shapes and dtypes later calls must have.
    """
    name = function_name(f)
    closed, captured = f.opened(args) if isinstance(f, Callback) else _traced(f, args)
    flags = list(map(_may_vary, captured))
    count, total = len(args), len(args) + sum(flags)

    def converted(*given: Any) -> Any:
        if len(given) != total:
            raise ArgumentError(
                f"{name} takes {count} arguments and then the {total - count} tensors from "
                f"closure_convert, but got {len(given)} in all"
            )
        if not any(flags):
            return f(*given)
        extra = iter(given[count:])
        pairs = zip(captured, flags, strict=True)
        return closed(given[:count], [next(extra) if flag else x for x, flag in pairs])

    return converted, list(compress(captured, flags))


def _may_vary(x: Tensor) -> bool:
    """Whether `x` is being differentiated, or is in a trace that may be later."""
    return x.dtype in dt.FLOATING and (is_differentiated(x) or values_of([x]) is None)


def _traced(f: Callable[..., Any], example: Sequence[Any]) -> tuple[_Closed, Tensors]:
    subject = f"the arguments of {function_name(f)}"
    leaves, structure = numeric_leaves(subject, tuple(example))
    with Subgraphs("closure_convert", leaves) as subgraphs:
        with subgraphs.trace(leaves) as (subgraph, inputs):
            results, outputs = TreeTemplate.of(f(*structure.unflatten(inputs)), subgraphs.device)
        (graph,), captured = subgraphs.finish((subgraph, function_name(f), outputs))

    def closed(args: Sequence[Any], outer: Tensors) -> Any:
        given, layout = numeric_leaves(subject, tuple(args))
        check_agreement(subject, ("the example has", leaves, structure), ("got", given, layout))
        tensors = [on_device(x, subgraphs.device) for x in given]
        return results.filled(inline(*tensors, *outer, function=graph))

    return closed, captured
