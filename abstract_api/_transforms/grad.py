"""`grad` and `value_and_grad`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from abstract_api import tree
from abstract_api._array import namespace as xp
from abstract_api._array.manipulation import reshape_symbolic
from abstract_api._array.op import device_of, wrap
from abstract_api._array.tensor import Tensor
from abstract_api._core import dtypes as dt
from abstract_api._core.attributes import AXES
from abstract_api._core.interfaces import AbstractContext
from abstract_api._core.promotion import SCALAR_TYPES
from abstract_api._dispatch.scope import Scope
from abstract_api._transforms.leaves import as_array, function_name, on_device
from abstract_api._transforms.tape import TapeContext
from abstract_api.errors import ArgumentError, DTypeError, ShapeError


def grad(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """The function that gives the gradient of `f`, which returns a real scalar.

    The gradient is by the argument at `argnums`, a tensor or a tree of them, and has its structure,
    shapes and dtypes. For several `argnums` it is a tuple. With `has_aux`, `f` returns
    `(value, aux)`, and the result is `(gradient, aux)`.
    """
    both = value_and_grad(f, argnums, has_aux)

    @functools.wraps(f, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, found = both(*args, **kwargs)
        return (found, value[1]) if has_aux else found

    return gradient


def value_and_grad(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """Like `grad`, but the function returns `(value, gradient)`, or `((value, aux), gradient)`."""
    name = function_name(f)
    try:
        numbers = AXES.convert(argnums)
    except TypeError:
        raise ArgumentError(f"argnums must be an int or a tuple of ints, not {argnums!r}") from None

    @functools.wraps(f, updated=())
    def value_and_gradient(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        positions = _positions(name, numbers, len(args))
        leaves, structure = tree.flatten([args[i] for i in positions])
        leaves = [leaf if (array := as_array(leaf)) is None else array for leaf in leaves]
        on_host = not any(isinstance(leaf, Tensor) for leaf in leaves)
        device = device_of(tree.leaves((args, kwargs)) if on_host else leaves)
        variables = [_variable(leaf, device) for leaf in leaves]

        def call(*watched: Tensor) -> Any:
            replaced = dict(zip(positions, structure.unflatten(watched), strict=True))
            return f(*(replaced.get(i, arg) for i, arg in enumerate(args)), **kwargs)

        result, gradients = _differentiate(name, call, variables, device, has_aux)
        found = structure.unflatten(gradients)
        return result, tuple(found) if isinstance(argnums, Sequence) else found[0]

    return value_and_gradient


def _positions(name: str, numbers: Sequence[int], count: int) -> list[int]:
    if not all(-count <= number < count for number in numbers):
        raise ArgumentError(
            f"grad of {name}: argnums is {numbers}, but the call has {count} positional arguments"
        )
    positions = [number % count for number in numbers]
    if len(set(positions)) < len(positions):
        raise ArgumentError(f"grad of {name}: argnums {numbers} names an argument twice")
    return positions


def _variable(leaf: Any, device: AbstractContext) -> Tensor:
    if not isinstance(leaf, SCALAR_TYPES) and not hasattr(leaf, "__array__"):
        raise DTypeError(
            f"cannot differentiate by a {type(leaf).__name__}. If it holds tensors, make it a "
            "tree with ab.tree.register."
        )
    x = on_device(leaf, device)
    if x.dtype not in dt.FLOATING:
        raise DTypeError(
            f"cannot differentiate by a {x._handle.spec}: only floating tensors have gradients. "
            "Cast it, or leave it out of argnums."
        )
    return x


def _differentiate(
    name: str,
    f: Callable[..., Any],
    variables: list[Tensor],
    device: AbstractContext,
    has_aux: bool,
) -> tuple[Any, list[Tensor]]:
    tape = TapeContext(device)
    sources = tuple(tape.watch(x.handle) for x in variables)
    watched = list(map(wrap, sources))
    tape.arguments = dict(zip(map(id, variables), zip(watched, sources, strict=True), strict=True))
    try:
        try:
            with Scope(tape, device):
                result = f(*watched)
                value, aux = _split_result(name, result, has_aux)
                output = value.handle
                aux = tree.map(lambda leaf: _released(tape, leaf), aux) if has_aux else None
        finally:
            tape.close()
            for x, inner, source in zip(variables, watched, sources, strict=True):
                if inner._handle is not source:
                    if sum(other is x for other in variables) > 1:
                        raise ArgumentError(
                            f"{name} assigns to a tensor that it is differentiated by twice"
                        )
                    x._rebind(tape.unwrap(inner._handle))
        value = wrap(tape.unwrap(output))
        with Scope(tape.parent, device):
            found = tape.backward((output,), [xp.ones_like(value)], sources)
            gradients = [
                xp.zeros_like(x) if g is None else wrap(reshape_symbolic(g, x.shape).handle)
                for g, x in zip(found, variables, strict=True)
            ]
    finally:
        tape.discard()
    return (value, aux) if has_aux else value, gradients


def _released(tape: TapeContext, leaf: Any) -> Any:
    return wrap(tape.unwrap(leaf.handle)) if isinstance(leaf, Tensor) else leaf


def _split_result(name: str, result: Any, has_aux: bool) -> tuple[Tensor, Any]:
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    if has_aux and not is_pair:
        raise ArgumentError(f"with has_aux=True, {name} must return a pair (value, aux)")
    value, aux = result if has_aux else (result, None)
    if not isinstance(value, Tensor):
        remedy = "Pass has_aux=True to return more." if is_pair else "Numbers have no gradient."
        raise DTypeError(
            f"grad needs {name} to return a tensor, not a {type(value).__name__}. {remedy}"
        )
    if value.shape:
        raise ShapeError(
            f"grad needs {name} to return a scalar, not a {value._handle.spec}. "
            "Reduce it with ab.sum or ab.mean."
        )
    if value.dtype not in dt.REAL_FLOATING:
        raise DTypeError(f"grad needs {name} to return a real float, not {value.dtype}")
    return value, aux
