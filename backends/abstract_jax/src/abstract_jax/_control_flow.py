"""The kernels for ops that hold functions or have effects. They pass the status along."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any, NoReturn

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import io_callback

import abstract_api as ab
from abstract_api.backend import ImmediateContext, Kernel, Signature, TensorSpec
from abstract_api.errors import Error
from abstract_api.rtti import cast
from abstract_jax._faults import Status, current
from abstract_jax._kernels import KERNELS

Arrays = tuple[Array, ...]


def _subgraph(signature: Signature, name: str, context: ImmediateContext) -> Kernel:
    """The op's function `name`, from a status and arrays to a status and a tuple of arrays.

    It is lowered here, before any trace. If it does not fit these shapes, that is a fault only of
    the runs that reach it.
    """
    run: Kernel
    try:
        run = signature.compile_region(name, context)
    except Error as error:
        run = _failing(error, _results_of(signature, name))

    def with_status(status: Status, *arrays: Array) -> tuple[Status, Arrays]:
        faults = current.get()
        outer, faults.status = faults.status, status
        results = tuple(run(*arrays))
        status, faults.status = faults.status, outer
        return status, results

    return with_status


def _results_of(signature: Signature, name: str) -> Sequence[TensorSpec]:
    if name == "condition":
        return signature.params[name].output_specs  # type: ignore[no-any-return]
    count = signature.params.get("carries", len(signature.outputs))  # A scan stacks the others.
    rows = [TensorSpec(spec.shape[1:], spec.dtype) for spec in signature.outputs[count:]]
    return [*signature.outputs[:count], *rows]


def _failing(error: Error, outputs: Sequence[TensorSpec]) -> Kernel:
    def raiser(detail: int) -> NoReturn:
        raise copy.copy(error)

    def run(*arrays: Array) -> list[Array]:
        current.get().report(True, raiser)
        return [jnp.zeros(spec.shape, spec.dtype.numpy) for spec in outputs]

    return run


@KERNELS.specialize("cond")
def _cond(signature: Signature, context: ImmediateContext) -> Kernel:
    branches = [_subgraph(signature, name, context) for name in ("if_true", "if_false")]

    def kernel(pred: Array, *operands: Array) -> Any:
        faults = current.get()
        faults.status, results = lax.cond(pred, *map(_fresh, branches), faults.status, *operands)
        return results

    return kernel


def _fresh(function: Kernel) -> Kernel:
    """JAX remembers the trace of a function, whose faults would then go unreported in the next."""
    return lambda *args: function(*args)


@KERNELS.specialize("while_loop")
def _while_loop(signature: Signature, context: ImmediateContext) -> Kernel:
    count = len(signature.outputs)
    condition, body = (_subgraph(signature, name, context) for name in ("condition", "body"))

    def kernel(*arrays: Array) -> Any:
        # The condition may fail or print, so it runs where it can change the status.
        def tested(status: Status, carry: Arrays) -> tuple[Array, Status, Arrays]:
            status, (going,) = condition(status, *carry, *arrays[count:])
            return going & (status.fault == 0), status, carry

        def step(state: tuple[Array, Status, Arrays]) -> tuple[Array, Status, Arrays]:
            return tested(*body(state[1], *state[2], *arrays[count:]))

        faults = current.get()
        start = tested(faults.status, arrays[:count])
        _, faults.status, carry = lax.while_loop(lambda state: state[0], step, start)
        return carry

    return kernel


@KERNELS.specialize("scan")
def _scan(signature: Signature, context: ImmediateContext) -> Kernel:
    params, outputs = signature.params, signature.outputs
    count, length = params["carries"], int(params["length"])
    end = count + params["sequences"]
    if not length:
        empty = [np.zeros(spec.shape, spec.dtype.numpy) for spec in outputs[count:]]
        return lambda *arrays: (*arrays[:count], *empty)
    body = _subgraph(signature, "body", context)

    def kernel(*arrays: Array) -> Any:
        def step(state: tuple[Status, Arrays], xs: Arrays) -> tuple[Any, Arrays]:
            status, results = body(state[0], *state[1], *xs, *arrays[end:])
            return (status, results[:count]), results[count:]

        faults = current.get()
        (faults.status, carry), ys = lax.scan(
            step, (faults.status, arrays[:count]), arrays[count:end], length, params["reverse"]
        )
        return *carry, *ys

    return kernel


@KERNELS.specialize("callback", "debug_print")
def _on_host(signature: Signature, context: ImmediateContext) -> Kernel:
    assert signature.op.driver is not None
    host = cast(ab.context("numpy"), ImmediateContext)
    effect, specs = signature.op.driver(signature, host), signature.outputs
    blanks = [_packed(np.zeros(spec.shape, spec.dtype.numpy)) for spec in specs]

    def kernel(*arrays: Array) -> Arrays:
        raised: list[Exception] = []

        def callback(is_clear: Array, *packed: Array) -> Any:
            try:
                found = effect(*map(_unpacked, packed, signature.inputs)) if is_clear else None
            except Exception as error:  # XLA would turn it into text.
                raised.append(error)
                return np.True_, blanks
            return np.False_, blanks if found is None else list(map(_packed, found))

        def raiser(detail: int) -> NoReturn:
            raise raised.pop()

        # Each callback reads the status and changes it, which orders it among the others.
        faults, like = current.get(), (np.False_, blanks)
        failed, found = io_callback(callback, like, faults.status.fault == 0, *map(_packed, arrays))
        faults.report(failed, raiser)
        return tuple(
            x.view(spec.dtype.numpy).reshape(spec.shape)
            for x, spec in zip(found, specs, strict=True)
        )

    return kernel


def _packed(x: Any) -> Any:
    """The bytes of `x`. A callback runs in a thread of XLA's, where JAX would narrow 64 bits."""
    return x.ravel().view(np.uint8)


def _unpacked(packed: Array, spec: TensorSpec) -> Any:
    return np.asarray(packed).view(spec.dtype.numpy).reshape(spec.shape)
