"""The JAX primitive that calls a `Procedure`, for `ab.interop.native`.

JAX never differentiates or batches our kernels. Each rule binds the primitive again, for a
procedure that our own transforms have made. Under `jax.jit` it lowers to the kernels' XLA ops.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

import abstract_api as ab
from abstract_api.backend import DType, dtypes as dt
from abstract_api.backend.tracing import Procedure
from abstract_jax._computation import our_settings
from abstract_jax._context import JaxContext, context_of
from abstract_jax._faults import Faults
from abstract_jax._inlined import inlined

NATIVE = Primitive("abstract_api_native")
NATIVE.multiple_results = True


def _run(*arrays: Any, procedure: Procedure) -> list[Any]:
    device = procedure.device
    assert isinstance(device, JaxContext)
    pairs = zip(arrays, procedure.inputs, strict=True)
    inputs = [ab.asarray(x, dtype=spec.dtype, device=device) for x, spec in pairs]
    results = [ab.to_native(y) for y in procedure(*inputs)]
    # A tracer did not show its device, so the procedure is on the default one.
    for x in arrays:
        if isinstance(x, jax.Array) and x.committed and x.devices() != {device.jax_device}:
            return jax.device_put(results, context_of(x).jax_device)  # type: ignore[no-any-return]
    return results


def _infer(*avals: Any, procedure: Procedure) -> tuple[list[Any], Any]:
    outputs = [jax.core.ShapedArray(spec.shape, spec.dtype.numpy) for spec in procedure.outputs]
    for aval in avals:  # Under shard_map, the results vary over the mesh as the inputs do.
        if (axes := aval.manual_axis_type).varying:
            sharding = jax.NamedSharding(aval.sharding.mesh, jax.P())
            outputs = [y.update(sharding=sharding, manual_axis_type=axes) for y in outputs]
            break
    return outputs, _debug_effects() if procedure.has_effects else frozenset()


@functools.cache
def _debug_effects() -> Any:
    """The effects of `jax.debug.print`, which every transform of JAX's accepts."""
    return frozenset(jax.make_jaxpr(lambda: jax.debug.callback(print))().effects)


def _lower(ctx: Any, *values: Any, procedure: Procedure) -> Any:
    def traced(*arrays: Any) -> Sequence[Any]:
        # A weakly typed float32, as from a Python number, would become float64 under x64.
        arrays = tuple(jax.lax.convert_element_type(x, x.dtype) for x in arrays)
        faults = Faults()
        with faults.collecting(()):
            results, status = run(*arrays), faults.final_status()
        if status is None or not procedure.may_raise:
            return list(results)
        return _checked(results, status, faults)

    # Our loops do not mark which of their values vary over the mesh of a shard_map.
    ctx = ctx.replace(avals_in=_unmarked(ctx.avals_in), avals_out=_unmarked(ctx.avals_out))
    with our_settings():
        run = procedure.compile(inlined(procedure.device))
        return mlir.lower_fun(traced, multiple_results=True)(ctx, *values)


def _unmarked(avals: Sequence[Any]) -> list[Any]:
    return [aval.update(manual_axis_type=jax.sharding.ManualAxisType()) for aval in avals]


def _checked(results: Sequence[Any], status: Any, faults: Faults) -> list[Any]:
    """`results`, if there has been no fault. The host is called only to raise one."""

    def raiser(packed: Any) -> Any:
        faults.check_status(np.asarray(packed).view(np.int64))
        return np.False_

    # A callback runs in a thread of XLA's, where JAX would narrow 64 bits.
    packed = status.view(np.uint8)
    is_clear = jax.lax.cond(
        status[0] == 0, lambda: np.True_, lambda: jax.pure_callback(raiser, np.False_, packed)
    )
    # XLA would drop a check that no result depends on.
    return [jnp.where(is_clear, y, jnp.zeros_like(y)) for y in results]


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, procedure: Procedure) -> Any:
    given = [type(t) is not ad.Zero and jax.typeof(t).dtype != jax.dtypes.float0 for t in tangents]
    forward = procedure.under_derivative(given, residual_dtypes=_dtypes_of_the_mode())
    results = NATIVE.bind(*primals, procedure=forward)
    floating = [flag and any(given) for flag in procedure.floating]
    outputs, residuals = results[: len(floating)], results[len(floating) :]
    found: Any = iter(())
    if any(floating):
        # A separate op, which JAX can put off and transpose if it is in reverse mode.
        linear = procedure.pushforward(given, forward)
        arrays = *primals, *residuals, *compress(tangents, given)
        found = iter(NATIVE.bind(*arrays, procedure=linear))
    return outputs, [
        next(found) if flag else ad.Zero(jax.typeof(y).to_tangent_aval())
        for y, flag in zip(outputs, floating, strict=True)
    ]


def _dtypes_of_the_mode() -> frozenset[DType]:
    """Without x64, JAX would narrow the others between two ops."""
    return frozenset(d for d in dt.ALL_DTYPES if jax.dtypes.canonicalize_dtype(d.numpy) == d.numpy)


def _transpose(cotangents: Sequence[Any], *inputs: Any, procedure: Procedure) -> list[Any]:
    linear = list(map(ad.is_undefined_primal, inputs))
    given = [type(g) is not ad.Zero for g in cotangents]
    if not any(given):
        return [None] * len(inputs)
    known = [x for x, flag in zip(inputs, linear, strict=True) if not flag]
    transposed = procedure.transposed(linear, given)
    found = iter(NATIVE.bind(*known, *compress(cotangents, given), procedure=transposed))
    return [next(found) if flag else None for flag in linear]


def _batch(arrays: Sequence[Any], axes: Sequence[int | None], *, procedure: Procedure) -> Any:
    flags = [axis is not None for axis in axes]
    pairs = zip(arrays, axes, strict=True)
    arrays = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs]
    batched, has_lanes = procedure.batched(flags, arrays[flags.index(True)].shape[0])
    results = NATIVE.bind(*arrays, procedure=batched)
    return results, [0 if flag else None for flag in has_lanes]


NATIVE.def_impl(_run)
NATIVE.def_effectful_abstract_eval(_infer)
mlir.register_lowering(NATIVE, _lower)
ad.primitive_jvps[NATIVE] = _jvp
ad.primitive_transposes[NATIVE] = _transpose
batching.primitive_batchers[NATIVE] = _batch
