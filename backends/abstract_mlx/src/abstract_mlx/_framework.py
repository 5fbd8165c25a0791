"""MLX as the caller of `ab.interop.native`.

MLX does not say which arrays it is differentiating, and left alone would differentiate our kernels
and miss our rules. So every call is a custom function.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NoReturn

import mlx.core as mx

import abstract_api as ab
from abstract_api.backend import Converted, Framework, TensorSpec
from abstract_api.backend.tracing import Procedure
from abstract_api.errors import TracingError, UnsupportedError
from abstract_mlx._arrays import FROM_MLX, TO_MLX
from abstract_mlx._context import CONTEXT

_Function = Callable[..., Sequence[Any]]


def _refuse(*_: Any) -> NoReturn:
    raise UnsupportedError(
        "MLX cannot differentiate a native function by an array that its callback closes over. "
        "Pass the array as an argument."
    )


_tripwire: Any = mx.custom_function(lambda *arrays: mx.ones(()))
"""It gives 1, and raises if a derivative passes through it."""
_tripwire.vjp(_refuse)
_tripwire.jvp(_refuse)


class MlxFramework(Framework):
    """MLX, for one call."""

    def __init__(self) -> None:
        super().__init__(CONTEXT)
        self._from_callbacks: Any = None
        """A 1 that depends on all that the callbacks have closed over."""

    def tensor(self, array: Any) -> ab.Tensor:
        try:
            return ab.Tensor(CONTEXT.adopt(mx.stop_gradient(array)))
        except ValueError as error:
            raise TracingError(
                "a native function cannot run under mx.vmap or mx.compile. Use ab.vmap or ab.jit "
                "inside it."
            ) from error

    def is_followed(self, array: Any) -> bool:
        return isinstance(array, mx.array)

    def spec(self, array: Any) -> TensorSpec:
        return TensorSpec(array.shape, FROM_MLX[array.dtype])

    def call(self, procedure: Procedure, arrays: Sequence[Any]) -> Sequence[Any]:
        results = super().call(procedure, arrays)
        if not any(procedure.floating):
            return results
        wanted = [mx.issubdtype(x.dtype, mx.inexact) for x in arrays]
        found = list(map(mx.stop_gradient, compress(results, procedure.floating)))
        function: Any = mx.custom_function(lambda *primals: found)

        def vjp(primals: Any, cotangents: Any, outputs: Any) -> Any:
            pullback = procedure.pullback(wanted, procedure.floating)
            return tuple(self.call(pullback, [*with_others(primals), *_listed(cotangents)]))

        def jvp(primals: Any, tangents: Any) -> Any:
            pairs = zip(_listed(tangents), _listed(primals), strict=True)
            given = [mx.zeros_like(x) if t is None else t for t, x in pairs]
            return list(self.call(procedure.pushforward(wanted), [*with_others(primals), *given]))

        def with_others(primals: Any) -> list[Any]:
            return _merged(_listed(primals), arrays, wanted)

        function.vjp(vjp)
        function.jvp(jvp)
        floats = function(*compress(arrays, wanted)) if any(wanted) else found
        if self._from_callbacks is not None:
            floats = [y * self._from_callbacks.astype(y.dtype) for y in floats]
        return _merged(floats, results, procedure.floating)

    def convert(
        self, function: _Function, specs: Sequence[TensorSpec], values: Sequence[Any] | None
    ) -> Converted:
        made_up = [mx.ones(spec.shape, TO_MLX[spec.dtype]) for spec in specs]

        def on_arrays(*arrays: Any) -> list[Any]:
            return list(map(mx.array, function(*arrays)))

        results = list(map(mx.array, function(*(made_up if values is None else values))))
        if results:
            earlier = [] if self._from_callbacks is None else [self._from_callbacks]
            self._from_callbacks = _tripwire(*results, *earlier)
            mx.eval(self._from_callbacks)
        return Converted(on_arrays, list(map(self.spec, results)), [], is_general=bool(results))

    def vjp(
        self, function: _Function, arrays: Sequence[Any], cotangents: Sequence[Any]
    ) -> Sequence[Any]:
        return list(mx.vjp(function, list(arrays), list(cotangents))[1])

    def vmap(self, function: _Function, batched: Sequence[bool]) -> _Function:
        return mx.vmap(function, tuple(0 if flag else None for flag in batched))  # type: ignore[no-any-return]


def _listed(value: Any) -> list[Any]:
    """MLX hands a rule one array as it is, and several in a tuple."""
    return list(value) if isinstance(value, tuple | list) else [value]


def _merged(values: Sequence[Any], others: Sequence[Any], flags: Sequence[bool]) -> list[Any]:
    """`others`, with the next of `values` in the place of each flagged one."""
    remaining = iter(values)
    return [next(remaining) if flag else x for x, flag in zip(others, flags, strict=True)]
