"""The derivatives that users call: `grad`, `vjp`, `jvp` and those made from them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, Literal, ParamSpec, TypeVar, overload

from abstract_api import tree
from abstract_api._array import namespace as xp
from abstract_api._array.define.op import device_of, wrap, wrap_all
from abstract_api._array.define.rules import or_zeros, repeated_zero
from abstract_api._array.tensor import Tensor, stored_handle
from abstract_api._core import dtypes as dt
from abstract_api._core.attributes import AXES
from abstract_api._core.interfaces import AbstractContext
from abstract_api._core.promotion import SCALAR_TYPES
from abstract_api._dispatch.scope import Scope, active, restoring_scope
from abstract_api._support import pytrees
from abstract_api._transforms.autodiff.forward import flat_jvp
from abstract_api._transforms.autodiff.maybe_zero import plain
from abstract_api._transforms.autodiff.tape import Linearized
from abstract_api._transforms.base.array_arguments import assignments
from abstract_api._transforms.base.flat_tensors import TreeTemplate, shaped_like
from abstract_api._transforms.base.higher_order import Derivatives, Tensors
from abstract_api._transforms.base.leaves import as_array, function_name, on_device, positions_of
from abstract_api._transforms.batch.vmap import vmap
from abstract_api.errors import ArgumentError, DTypeError, ShapeError

_Numbers = int | Sequence[int]
_P = ParamSpec("_P")
_T = TypeVar("_T")
_Aux = TypeVar("_Aux")


@overload
def grad(  # type: ignore[overload-overlap]
    f: Callable[Concatenate[_T, _P], Any], argnums: Literal[0] = 0, has_aux: Literal[False] = False
) -> Callable[Concatenate[_T, _P], _T]: ...
@overload
def grad(
    f: Callable[Concatenate[_T, _P], tuple[Any, _Aux]],
    argnums: Literal[0] = 0,
    *,
    has_aux: Literal[True],
) -> Callable[Concatenate[_T, _P], tuple[_T, _Aux]]: ...
@overload
def grad(f: Callable[_P, Any], argnums: _Numbers, has_aux: bool = False) -> Callable[_P, Any]: ...
@overload
def grad(f: Callable[_P, Any], *, has_aux: bool) -> Callable[_P, Any]: ...
def grad(f: Callable[..., Any], argnums: _Numbers = 0, has_aux: bool = False) -> Callable[..., Any]:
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


@overload
def value_and_grad(  # type: ignore[overload-overlap]
    f: Callable[Concatenate[_T, _P], Any], argnums: Literal[0] = 0, has_aux: Literal[False] = False
) -> Callable[Concatenate[_T, _P], tuple[Tensor, _T]]: ...
@overload
def value_and_grad(
    f: Callable[Concatenate[_T, _P], tuple[Any, _Aux]],
    argnums: Literal[0] = 0,
    *,
    has_aux: Literal[True],
) -> Callable[Concatenate[_T, _P], tuple[tuple[Tensor, _Aux], _T]]: ...
@overload
def value_and_grad(
    f: Callable[_P, Any], argnums: _Numbers, has_aux: bool = False
) -> Callable[_P, tuple[Any, Any]]: ...
@overload
def value_and_grad(f: Callable[_P, Any], *, has_aux: bool) -> Callable[_P, tuple[Any, Any]]: ...
def value_and_grad(
    f: Callable[..., Any], argnums: _Numbers = 0, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """Like `grad`, but the function returns `(value, gradient)`, or `((value, aux), gradient)`."""
    argnums = _checked_argnums(f, argnums)

    @functools.wraps(f, updated=())
    @restoring_scope
    def value_and_gradient(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        call = _Call(f, args, kwargs, argnums, has_aux, scalar=True)
        call.check_floating()
        run = call.linearize()
        found = call.gradients(run, [xp.ones_like(run.outputs[0])], keep=False)
        return (run.outputs[0], call.aux(run.outputs)) if has_aux else run.outputs[0], found

    return value_and_gradient


@restoring_scope
def vjp(f: Callable[..., Any], /, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`(f(*primals), pullback)`, and with `has_aux` the aux after them.

    `pullback(cotangent)` takes a tree like the result, and gives a tuple with the cotangent of each
    primal. It can be called any number of times.
    """
    call = _Call(f, primals, {}, range(len(primals)), has_aux)
    run = call.linearize()
    outputs = run.outputs[: call.count]

    @restoring_scope
    def pullback(cotangent: Any) -> Any:
        subject = f"vjp of {call.name}: the cotangents"
        given = shaped_like(subject, call.results.tensors_in(subject, cotangent), outputs)
        return call.gradients(run, given)

    result = call.results.filled([wrap(stored_handle(y)) for y in outputs])
    return (result, pullback, call.aux(run.outputs)) if has_aux else (result, pullback)


@restoring_scope
def jvp(
    f: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False
) -> tuple[Any, ...]:
    """`f(*primals)` and its derivative along `tangents`, and with `has_aux` the aux after them.

    `tangents` has the structure, shapes and dtypes of `primals`.
    """
    subject = f"jvp of {function_name(f)}: the tangents"
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise ArgumentError(f"{subject} and the primals must be tuples, with one for each argument")
    call = _Call(f, tuple(primals), {}, range(len(primals)), has_aux)
    given = call.arguments.tensors_in(subject, tuple(tangents))
    call.check_floating([t is not None for t in given])
    given = shaped_like(
        subject, [t if v else None for t, v in zip(given, call.varied, strict=True)], call.inputs
    )
    outputs, found = flat_jvp(call, call.inputs, given, call.device)
    derivatives = list(map(or_zeros, plain(found[: call.count]), outputs))
    results = call.results.filled(outputs), call.results.filled(derivatives)
    return (*results, call.aux(outputs)) if has_aux else results


def jacobian(
    f: Callable[..., Any], argnums: _Numbers = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """The function that gives every first derivative of `f`, in reverse mode.

    It returns a tree like the result of `f`. In place of each tensor `y` stands a tree like what
    `grad` gives, and there for each `x` a tensor of shape `y.shape + x.shape`.
    """
    argnums = _checked_argnums(f, argnums)

    @functools.wraps(f, updated=())
    @restoring_scope
    def derivatives(*args: Any, **kwargs: Any) -> Any:
        call = _Call(f, args, kwargs, argnums, has_aux)
        call.check_floating()
        run = call.linearize()

        def rows(i: int) -> Any:
            y = run.outputs[i]
            if y.dtype not in dt.REAL_FLOATING:
                raise DTypeError(f"jacobian needs {call.name} to return real floats, not {y.dtype}")
            basis = xp.reshape(xp.eye(y.size, dtype=y.dtype, device=y.device), (y.size, *y.shape))
            found = vmap(lambda g: call.gradients(run, [*[None] * i, g]))(basis)
            return tree.map(lambda block: xp.reshape(block, y.shape + block.shape[1:]), found)

        blocks = call.results.filled(list(map(rows, range(call.count))))
        return (blocks, call.aux(run.outputs)) if has_aux else blocks

    return derivatives


def jacfwd(
    f: Callable[..., Any], argnums: _Numbers = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """`jacobian` in forward mode, which is quicker when `f` has fewer inputs than outputs."""
    argnums = _checked_argnums(f, argnums)

    @functools.wraps(f, updated=())
    @restoring_scope
    def derivatives(*args: Any, **kwargs: Any) -> Any:
        call = _Call(f, args, kwargs, argnums, has_aux)
        call.check_floating()
        for x in call.inputs:
            if x.dtype in dt.COMPLEX:
                raise DTypeError(f"jacfwd needs {call.name} to take real floats, not {x.dtype}")
        # The lanes are the elements of all the inputs in a row, so that `f` runs once.
        edges = [0, *itertools.accumulate(x.size for x in call.inputs)]

        def column(lane: Tensor) -> tuple[Tensors, Tensors]:
            tangents = [
                xp.astype(xp.arange(x.size).reshape(x.shape) + start == lane, x.dtype)
                if v
                else None
                for x, start, v in zip(call.inputs, edges, call.varied, strict=False)
            ]
            outputs, found = flat_jvp(call, call.inputs, tangents, call.device)
            return list(map(or_zeros, plain(found[: call.count]), outputs)), outputs

        with Scope(active(), call.device):
            columns, outputs = vmap(column, out_axes=(-1, None))(xp.arange(edges[-1]))

        def blocks(y: Tensor) -> Any:
            parts = zip(call.inputs, itertools.pairwise(edges), strict=True)
            return call.by_argument(
                [y[..., a:b].reshape(y.shape[:-1] + x.shape) for x, (a, b) in parts]
            )

        result = call.results.filled(list(map(blocks, columns)))
        return (result, call.aux(outputs)) if has_aux else result

    return derivatives


@restoring_scope
def linearize(f: Callable[..., Any], /, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`(f(*primals), f_jvp)`, and with `has_aux` the aux after them.

    `f_jvp(*tangents)` gives the derivative that `jvp` would, and does not run `f` again.
    """
    call = _Call(f, primals, {}, range(len(primals)), has_aux)
    run = call.linearize()
    outputs = run.outputs[: call.count]
    floating = [y.dtype in dt.FLOATING for y in outputs]

    def pullback(*cotangents: Tensor) -> Tensors:
        given = [g if flag else None for g, flag in zip(cotangents, floating, strict=True)]
        found = run.vjp([*given, *[None] * (len(run.outputs) - call.count)])
        return list(map(or_zeros, found, call.inputs))

    # The pullback is linear, and its own pullback is the jvp.
    transposed = Linearized(pullback, list(map(xp.zeros_like, outputs)), floating, call.device)

    @restoring_scope
    def f_jvp(*tangents: Any) -> Any:
        subject = f"linearize of {call.name}: the tangents"
        given = shaped_like(subject, call.arguments.tensors_in(subject, tangents), call.inputs)
        return call.results.filled(list(map(or_zeros, transposed.vjp(given, keep=True), outputs)))

    result = call.results.filled([wrap(stored_handle(y)) for y in outputs])
    return (result, f_jvp, call.aux(run.outputs)) if has_aux else (result, f_jvp)


def hessian(
    f: Callable[..., Any], argnums: _Numbers = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """The function that gives every second derivative of `f`: the `jacobian` of its `jacobian`."""
    return jacobian(jacobian(f, argnums, has_aux), argnums, has_aux)


def _checked_argnums(f: object, argnums: Any) -> _Numbers:
    """`argnums` as an int or a tuple. `f` is checked to be a function."""
    function_name(f)
    try:
        numbers: tuple[int, ...] = AXES.convert(argnums)
    except TypeError:
        raise ArgumentError(f"argnums must be an int or a tuple of ints, not {argnums!r}") from None
    several = isinstance(argnums, Sequence) or getattr(argnums, "ndim", 0) == 1
    return numbers if several else numbers[0]


class _Call:
    """One call of `f`, as a function from the tensors at `argnums` to a flat list of tensors.

    The first `count` of those are the result, and the rest are the aux.
    """

    def __init__(
        self,
        f: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        argnums: _Numbers,
        has_aux: bool,
        scalar: bool = False,
    ) -> None:
        self.name = function_name(f)
        self._f, self._args, self._kwargs = f, args, kwargs
        self._has_aux, self._scalar, self._several = has_aux, scalar, isinstance(argnums, Sequence)
        self._positions = positions_of(self.name, "argnums", argnums, len(args))
        leaves, structure = tree.flatten(tuple([args[i] for i in self._positions]))
        self._arrays = {}
        if set(map(type, leaves)) == {Tensor}:
            self.device, self.inputs = leaves[0].device, leaves
        else:
            self._arrays = {i: x for i, x in enumerate(leaves) if not isinstance(x, Tensor)}
            leaves = [leaf if (array := as_array(leaf)) is None else array for leaf in leaves]
            on_host = not any(isinstance(leaf, Tensor) for leaf in leaves)
            self.device = device_of(tree.leaves((args, kwargs)) if on_host else leaves)
            self.inputs = [_variable(leaf, self.device) for leaf in leaves]
        self.arguments = TreeTemplate(structure, self.inputs)
        self._frozen = pytrees.frozen_flags(structure)
        pairs = zip(self.inputs, self._frozen, strict=True)
        self.varied = [x.dtype in dt.FLOATING and not frozen for x, frozen in pairs]

    def check_floating(self, asked: Sequence[bool] | None = None) -> None:
        """Raise for an input that has no derivative. A module may hold such, like a mask."""
        for i, x in enumerate(self.inputs):
            if not self.varied[i] and self._frozen[i] is None and (asked is None or asked[i]):
                raise DTypeError(
                    f"cannot differentiate by a {x.spec}: only floating tensors have "
                    "gradients. Cast it, or leave it out of what is differentiated."
                )

    def __call__(self, *inputs: Tensor) -> Tensors:
        given = dict(zip(self._positions, self.arguments.filled(inputs), strict=True))
        with assignments(self.name, [*self._arrays.values()], [inputs[i] for i in self._arrays]):
            result = self._f(*map(given.get, itertools.count(), self._args), **self._kwargs)
        if self._has_aux and not _is_pair(result):
            raise ArgumentError(f"with has_aux=True, {self.name} must return a pair (value, aux)")
        value, aux = result if self._has_aux else (result, None)
        if self._scalar:
            _check_scalar(self.name, value)
        self.results, outputs = TreeTemplate.of(value, self.device, numbers=True)
        leaves, structure = tree.flatten(aux)
        self._aux, self.count = TreeTemplate(structure, leaves), len(outputs)
        return [*outputs, *(leaf for leaf in leaves if isinstance(leaf, Tensor))]

    def aux(self, outputs: Tensors) -> Any:
        return self._aux.filled(outputs[self.count :])

    def linearize(self) -> Linearized:
        return Linearized(self, self.inputs, self.varied, self.device)

    def gradients(self, run: Linearized, cotangents: Derivatives, keep: bool = True) -> Any:
        """What `grad` gives, for these cotangents of the first outputs."""
        found = run.vjp([*cotangents, *[None] * (len(run.outputs) - len(cotangents))], keep=keep)
        with Scope(active(), self.device):
            pairs = zip(found, self.inputs, strict=True)
            fresh = wrap_all([(repeated_zero(x) if g is None else g).handle for g, x in pairs])
        return self.by_argument(fresh)

    def by_argument(self, tensors: Tensors) -> Any:
        """A tensor for each input, in a tree like the argument at `argnums`, or a tuple of such."""
        trees = self.arguments.filled(tensors)
        return trees if self._several else trees[0]


def _variable(leaf: Any, device: AbstractContext) -> Tensor:
    if not isinstance(leaf, SCALAR_TYPES) and not hasattr(leaf, "__array__"):
        raise DTypeError(
            f"cannot differentiate by a {type(leaf).__name__}. If it holds tensors, make it a "
            "tree with ab.tree.register."
        )
    return on_device(leaf, device)


def _is_pair(result: object) -> bool:
    return isinstance(result, tuple | list) and len(result) == 2


def _check_scalar(name: str, value: Any) -> None:
    if not isinstance(value, Tensor):
        pair = _is_pair(value)
        remedy = "Pass has_aux=True to return more." if pair else "Numbers have no gradient."
        raise DTypeError(
            f"grad needs {name} to return a tensor, not a {type(value).__name__}. {remedy}"
        )
    if value.shape:
        raise ShapeError(
            f"grad needs {name} to return a scalar, not a {value.spec}. "
            "Reduce it with ab.sum or ab.mean, or use ab.jacobian."
        )
    if value.dtype not in dt.REAL_FLOATING:
        raise DTypeError(f"grad needs {name} to return a real float, not {value.dtype}")
