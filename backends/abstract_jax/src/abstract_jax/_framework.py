"""JAX as the caller of `ab.interop.native`: its tracers, and the callbacks written in it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun

import abstract_api as ab
from abstract_api.backend import Converted, DType, Framework, TensorSpec, dtypes as dt
from abstract_api.backend.tracing import Procedure
from abstract_api.errors import DTypeError
from abstract_jax._context import context_for, context_of
from abstract_jax._faults import current
from abstract_jax._primitive import NATIVE

_IN_CALLBACK = ContextVar("abstract_jax.in_callback", default=False)


def framework_of(array: Any) -> JaxFramework:
    """The framework of a JAX array. A tracer has no device, so it takes the default one."""
    return JaxFramework(context_for(None) if _is_tracer(array) else context_of(array))


def _is_tracer(array: Any) -> bool:
    return isinstance(array, jax.core.Tracer)


class JaxFramework(Framework):
    """JAX, in the 64-bit mode that it had at the call."""

    prefers_graphs = True  # A rule may be asked for after the trace that made the call has ended.

    def __init__(self, device: ab.AbstractContext) -> None:
        super().__init__(device)
        self._x64 = jax.enable_x64.value

    def array(self, x: ab.Tensor) -> Any:
        return ab.to_native(x)  # No one can write to it.

    def dtype(self, dtype: DType) -> DType:
        with jax.enable_x64(self._x64):
            return dt.as_dtype(jax.dtypes.canonicalize_dtype(dtype.numpy))

    def is_followed(self, array: Any) -> bool:
        return _is_tracer(array)

    def spec(self, array: Any) -> TensorSpec:
        if _is_key(array):
            raise DTypeError(f"cannot make a tensor from a JAX array of {array.dtype}")
        return TensorSpec(array.shape, dt.as_dtype(array.dtype))

    def call(self, procedure: Procedure, arrays: Sequence[Any]) -> Any:
        return NATIVE.bind(*arrays, procedure=procedure)

    def convert(
        self,
        function: Callable[..., Sequence[Any]],
        specs: Sequence[TensorSpec],
        values: Sequence[Any] | None,
    ) -> Converted:
        like = [jax.ShapeDtypeStruct(spec.shape, spec.dtype.numpy) for spec in specs]
        with jax.enable_x64(self._x64):
            closed, captured = _without_tracers(jax.make_jaxpr(function)(*like), like)
        outputs = list(map(self.spec, closed.out_avals))

        def converted(*arrays: Any) -> list[Any]:
            with self._as_the_caller():
                pairs = zip(jaxpr_as_fun(closed)(*arrays), outputs, strict=True)
                return [jnp.asarray(y, spec.dtype.numpy) for y, spec in pairs]  # No weak types.

        return Converted(converted, outputs, captured)

    @contextlib.contextmanager
    def _as_the_caller(self) -> Iterator[None]:
        """Outside our own trace a kernel must give values, even if the caller is in `jax.jit`."""
        is_outermost = current.get(None) is None and not _IN_CALLBACK.get()
        token = _IN_CALLBACK.set(True)
        try:
            with (
                jax.enable_x64(self._x64),
                jax.core.eval_context() if is_outermost else contextlib.nullcontext(),
            ):
                yield
        finally:
            _IN_CALLBACK.reset(token)

    def vjp(
        self,
        function: Callable[..., Sequence[Any]],
        arrays: Sequence[Any],
        wanted: Sequence[bool],
        cotangents: Sequence[Any],
    ) -> Sequence[Any]:
        given = [g is not None for g in cotangents]

        def of_wanted(*varied: Any) -> list[Any]:
            remaining = iter(varied)
            pairs = zip(arrays, wanted, strict=True)
            return list(compress(function(*[next(remaining) if w else x for x, w in pairs]), given))

        with self._as_the_caller():
            # JAX's cotangents are the conjugates of ours.
            pullback = jax.vjp(of_wanted, *compress(arrays, wanted))[1]
            return list(map(jnp.conj, pullback(list(map(jnp.conj, compress(cotangents, given))))))

    def vmap(
        self, function: Callable[..., Sequence[Any]], batched: Sequence[bool]
    ) -> Callable[..., Sequence[Any]]:
        mapped = jax.vmap(function, tuple(0 if flag else None for flag in batched))

        def run(*arrays: Any) -> Sequence[Any]:
            with self._as_the_caller():
                return list(mapped(*arrays))

        return run


def _is_key(array: Any) -> bool:
    return bool(jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key))


def _without_tracers(closed: Any, like: Sequence[Any]) -> tuple[Any, list[Any]]:
    """A jaxpr that takes the tracers among the constants of `closed` as arguments, and those."""
    captured = [jax.random.key_data(x) if _is_key(x) else x for x in closed.consts if _is_tracer(x)]

    def run(*arrays: Any) -> Any:
        remaining = iter(arrays[len(like) :])

        def constant(x: Any) -> Any:
            if _is_tracer(x) and _is_key(x):
                return jax.random.wrap_key_data(next(remaining), impl=jax.random.key_impl(x))
            return next(remaining) if _is_tracer(x) else x

        constants = list(map(constant, closed.consts))
        return jax.core.eval_jaxpr(closed.jaxpr, constants, *arrays[: len(like)])

    return (jax.make_jaxpr(run)(*like, *captured) if captured else closed), captured
