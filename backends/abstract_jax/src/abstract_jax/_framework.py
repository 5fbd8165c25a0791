"""JAX as the caller of `ab.interop.native`: its tracers, and the callbacks written in it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun

import abstract_api as ab
from abstract_api.backend import Converted, DType, Framework, TensorSpec, dtypes as dt
from abstract_api.backend.tracing import Procedure
from abstract_api.errors import DTypeError, UnsupportedError
from abstract_jax._context import context_for, context_of
from abstract_jax._faults import current
from abstract_jax._primitive import NATIVE

_Function = Callable[..., Sequence[Any]]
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

    def tensor(self, array: Any) -> ab.Tensor:
        return super().tensor(_key_as_words(array))

    def array(self, x: ab.Tensor) -> Any:
        return ab.to_native(x)  # No one can write to it.

    def dtype(self, dtype: DType) -> DType:
        with jax.enable_x64(self._x64):
            return dt.as_dtype(jax.dtypes.canonicalize_dtype(dtype.numpy))

    def is_followed(self, array: Any) -> bool:
        return _is_tracer(array)

    def spec(self, array: Any) -> TensorSpec:
        if _is_key(array):
            array = jax.eval_shape(_key_as_words, array)
        if not all(isinstance(size, int) for size in array.shape):
            raise UnsupportedError(
                f"a native function cannot take JAX's symbolic sizes, as in {array.shape}. Export "
                "it with fixed sizes, or use ab.trace."
            )
        return TensorSpec(array.shape, dt.as_dtype(array.dtype))

    def call(self, procedure: Procedure, arrays: Sequence[Any]) -> Any:
        return NATIVE.bind(*_varying_alike(list(map(_key_as_words, arrays))), procedure=procedure)

    def convert(
        self, function: _Function, specs: Sequence[TensorSpec], values: Sequence[Any] | None
    ) -> Converted:
        like = [jax.ShapeDtypeStruct(spec.shape, spec.dtype.numpy) for spec in specs]
        with jax.enable_x64(self._x64):
            traced = jax.make_jaxpr(lambda *xs: list(map(_key_as_words, function(*xs))))(*like)
            closed, captured = _without_tracers(traced, like)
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
        self, function: _Function, arrays: Sequence[Any], cotangents: Sequence[Any]
    ) -> Sequence[Any]:
        with self._as_the_caller():
            # JAX's cotangents are the conjugates of ours.
            pullback = jax.vjp(function, *arrays)[1]
            return list(map(jnp.conj, pullback(list(map(jnp.conj, cotangents)))))

    def vmap(self, function: _Function, batched: Sequence[bool]) -> _Function:
        mapped = jax.vmap(function, tuple(0 if flag else None for flag in batched))

        def run(*arrays: Any) -> Sequence[Any]:
            with self._as_the_caller():
                return list(mapped(*arrays))

        return run


def _is_key(array: Any) -> bool:
    return isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def _key_as_words(array: Any) -> Any:
    """`array`, or if it is a typed key, its two words. Those are a key here and in JAX alike."""
    if not _is_key(array):
        return array
    if (kind := str(jax.random.key_impl(array))) != "threefry2x32":
        raise DTypeError(f"a native function takes JAX's default keys, and not one of {kind}")
    return jax.random.key_data(array)


def _varying_alike(arrays: Sequence[Any]) -> list[Any]:
    """Under `shard_map`, all inputs of an op must be marked as varying over the same mesh axes."""
    own = [jax.typeof(x).manual_axis_type.varying for x in arrays]
    every = frozenset[Any]().union(*own)
    pairs = zip(arrays, own, strict=True)
    return [x if a == every else jax.lax.pcast(x, (*every - a,), to="varying") for x, a in pairs]


def _without_tracers(closed: Any, like: Sequence[Any]) -> tuple[Any, list[Any]]:
    """A jaxpr that takes the tracers among the constants of `closed` as arguments, and those."""
    captured = list(filter(_is_tracer, closed.consts))

    def run(*arrays: Any) -> Any:
        remaining = iter(arrays[len(like) :])

        def constant(x: Any) -> Any:
            if _is_tracer(x) and _is_key(x):
                return jax.random.wrap_key_data(next(remaining), impl=jax.random.key_impl(x))
            return next(remaining) if _is_tracer(x) else x

        constants = list(map(constant, closed.consts))
        return jax.core.eval_jaxpr(closed.jaxpr, constants, *arrays[: len(like)])

    words = map(_key_as_words, captured)
    return (jax.make_jaxpr(run)(*like, *words) if captured else closed), captured
