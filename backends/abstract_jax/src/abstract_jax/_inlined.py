"""The context whose kernels become a part of a user's own `jax.jit`.

There JAX's options hold, and the user expects JAX's speed. So the ops below round as JAX's own do,
where the backend's kernels take up to twice as long for their last digits.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from abstract_api.backend import Kernel, KernelTable, Signature, dtypes as dt
from abstract_jax._context import JaxContext
from abstract_jax._narrowing import NARROW

_AS_IN_JAX = KernelTable()
_AS_IN_JAX.add(
    {
        "multiply": jnp.multiply,
        "sigmoid": jax.nn.sigmoid,
        "softmax": jax.nn.softmax,
        "log_softmax": jax.nn.log_softmax,
        "logsumexp": jax.nn.logsumexp,
        "sum": lambda x, axis, keepdims, **_: jnp.sum(x, axis, keepdims=keepdims),
        "var": jnp.var,
        "std": jnp.std,
    },
    dt.WIDE_REAL_FLOATING,
)


_transposes: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
"""The traced matrices that are transposes, by id."""


@_AS_IN_JAX.register("permute_dims", dtypes=dt.WIDE_REAL_FLOATING)
def _permute_dims(x: Any, *, axes: tuple[int, ...]) -> Any:
    result = jax.lax.transpose(x, axes)
    if axes == (1, 0):
        _transposes[id(result)] = result
    return result


@_AS_IN_JAX.register("matmul", dtypes=dt.WIDE_REAL_FLOATING)
def _matmul(a: Any, b: Any) -> Any:
    # XLA would copy a transposed matrix to multiply it by a vector, as the gradient of a product
    # does. It cancels two transposes.
    if id(a) in _transposes and b.shape[1:] in ((), (1,)):
        return jnp.matmul(b.T, a.T).T
    return jnp.matmul(a, b)


@functools.cache
def _drops_nan() -> bool:
    """Whether XLA has YNNPACK run maxima with JAX's options, as in JAX 0.10, and that drops NaN."""
    x = np.ones((512, 512), np.float32)
    x[3, 500] = np.nan
    with jax.core.eval_context():
        return not all(
            np.isnan(jax.jit(f)(x)) for f in (jnp.max, lambda x: jnp.maximum(x, 0).sum())
        )


@_AS_IN_JAX.specialize("max", "min", dtypes=dt.WIDE_REAL_FLOATING)
def _extreme(signature: Signature, context: object) -> Kernel:
    reduce, params = getattr(jnp, signature.op.name), signature.params
    if not _drops_nan():
        return functools.partial(reduce, **params)

    def kernel(x: Any) -> Any:
        return jnp.where(jnp.isnan(jnp.sum(jnp.abs(x), **params)), jnp.nan, reduce(x, **params))

    return kernel


@_AS_IN_JAX.specialize("maximum", "minimum", dtypes=dt.WIDE_REAL_FLOATING)
def _extreme_of_two(signature: Signature, context: object) -> Kernel:
    choose = getattr(jnp, signature.op.name)
    if not _drops_nan():
        return choose  # type: ignore[no-any-return]
    return lambda a, b: jnp.where(jnp.isnan(a) | jnp.isnan(b), jnp.nan, choose(a, b))


@_AS_IN_JAX.register("finite_peak", dtypes=dt.WIDE_REAL_FLOATING)
def _finite_peak(x: Any, **params: Any) -> Any:
    peak = jnp.max(x, **params)  # It is only a constant to scale by, so any will do beside a NaN.
    return jnp.where(jnp.isfinite(peak), peak, 0)


_GIVE_POSITIONS = frozenset(["argmax", "argmin", "argsort", "searchsorted"])
_positions: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
"""The traced results of those ops, by id. They fit 32 bits, and so are spared a check."""


def _noting_positions(kernel: Kernel, *arrays: Any) -> Any:
    result = kernel(*arrays)
    if all(x.size < 2**31 for x in arrays):
        _positions[id(result)] = result
    return result


class _InlinedContext(JaxContext):
    def kernel(self, signature: Signature) -> Kernel | None:
        kernel = self._kernel(signature)
        if kernel and signature.op.name in _GIVE_POSITIONS:
            return functools.partial(_noting_positions, kernel)
        if kernel and signature.op.name == NARROW:
            dtype = signature.outputs[0].dtype.numpy
            return lambda x: x.astype(dtype) if id(x) in _positions else kernel(x)
        return kernel

    def _kernel(self, signature: Signature) -> Kernel | None:
        kernel = _AS_IN_JAX.find(signature, self)
        is_empty = any(0 in spec.shape for spec in signature.inputs)
        if kernel is None or is_empty or self.is_overridden(signature):
            return super().kernel(signature)
        return self._ops.get(signature, kernel, False)


@functools.cache
def inlined(context: Any) -> JaxContext:
    """The one for the device of `context`."""
    return _InlinedContext(context.name.removeprefix("jax:"), context.jax_device)
